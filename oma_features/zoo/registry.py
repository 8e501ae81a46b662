"""Models by name. Families are held as import strings, so that using one does not import the others."""

import pkgutil
import re
from collections.abc import Callable
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import cache, lru_cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import torch

from oma_features.core.devices import find_device
from oma_features.core.errors import InputError, WeightsError
from oma_features.core.files import PathLike
from oma_features.zoo.checkpoints import Checkpoint, copy_to
from oma_features.zoo.extractors import Compose
from oma_features.zoo.merging import Merged
from oma_features.zoo.model import Model
from oma_features.zoo.serialization import find_file, read_weights

ENTRY_POINT = "oma_features.models"
BUILT_IN = {
    "lanet": "oma_features.detectors.lanet:LANet",
    "superpoint": "oma_features.detectors.superpoint:SuperPoint",
    "kp2d": "oma_features.detectors.kp2d:KP2D",
    "unsuperpoint": "oma_features.detectors.unsuperpoint:UnsuperPoint",
    "sift": "oma_features.detectors.sift:SIFT",
    "aliked": "oma_features.detectors.aliked:ALIKED",
    "disk": "oma_features.detectors.disk:DISK",
    "xfeat": "oma_features.detectors.xfeat:XFeat",
    "dedode": "oma_features.detectors.dedode:DeDoDe",
    "dinov2": "oma_features.descriptors.dinov2:DINOv2",
    "nearest": "oma_features.matchers.nearest:NearestMatcher",
    "glue": "oma_features.matchers.glue:GlueMatcher",
    "dense": "oma_features.matchers.dense.model:MaskedDenseMatcher",
    "ufm": "oma_features.matchers.ufm:UFM",
    "adalam": "oma_features.matchers.adalam:AdaLAM",
    "lightglue": "oma_features.matchers.lightglue:LightGlue",
    "loftr": "oma_features.matchers.loftr:LoFTR",
    "efficientloftr": "oma_features.matchers.efficientloftr:EfficientLoFTR",
    "sam2": "oma_features.objects.sam2:SAM2",
}

ModelClass = TypeVar("ModelClass", bound=type[Model])


@cache
def families() -> dict[str, str | type[Model]]:
    outside = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT) if entry.name not in BUILT_IN}
    return {**BUILT_IN, **outside}


def register(cls: ModelClass) -> ModelClass:
    """Class decorator: make a model loadable by its `family` and the names of its `checkpoints`."""
    taken = families().get(cls.family)
    owner = taken if taken is None or isinstance(taken, str) else f"{taken.__module__}:{taken.__name__}"
    # A plug-in may be both decorated and declared as an entry point, and a notebook cell may run twice.
    if owner not in (None, f"{cls.__module__}:{cls.__name__}"):
        raise WeightsError(f"The family name {cls.family!r} belongs to {owner}: give {cls.__name__} another")
    families()[cls.family] = cls
    return cls


def model_class(family: str) -> type[Model]:
    if family not in families():
        raise unknown(family)
    found = families()[family]
    return pkgutil.resolve_name(found) if isinstance(found, str) else found


def unknown(name: str) -> WeightsError:
    guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, [*families(), *list_models()], 1))
    return WeightsError(f"Unknown model {name!r}.{guess} Give a name from `oma models`, a folder or a Hub id")


def list_models(pattern: str = "*") -> list[str]:
    """The names of all checkpoints, each family's default first. `pattern` is a family, or takes wildcards."""
    names = (checkpoint.name for family in list(families()) for checkpoint in model_class(family).checkpoints)
    return [name for name in names if fnmatch(name, pattern) or name.partition(".")[0] == pattern]


def describe_models(pattern: str = "*") -> list[dict[str, Any]]:
    """The record of each checkpoint of `list_models`, with its kind and whether it is its family's default."""
    rows = []
    for name in list_models(pattern):
        cls, checkpoint = model_class(name.partition(".")[0]), find_checkpoint(name)
        facts = {"kind": cls.kind, "default": checkpoint is cls.checkpoints[0], "offline": checkpoint.offline}
        facts["borrows"] = checkpoint.offline and not all(file.offline for file in cls.files(name))
        rows.append(vars(checkpoint) | facts | {"sources": checkpoint.locations})
    return rows


def find_checkpoint(name: str) -> Checkpoint:
    checkpoint = model_class(name.partition(".")[0]).find_checkpoint(name)
    if checkpoint is None:
        raise unknown(name)
    return checkpoint


def load(name: PathLike, device: str | torch.device = "cpu", *, weights: PathLike | None = None, **options: Any) -> Any:
    """A model in eval mode, by `family`, `family.checkpoint`, `detector+descriptor`, saved folder, URL or Hub id.

    Extractors joined by commas are merged. `weights` is a folder from `oma fetch`; `options` go to the constructor.
    """
    target, source = find_device(device), str(name)
    family = source.partition(".")[0]
    if re.search("[+,]", source) and "://" not in source and not Path(source).exists():
        if options:
            raise InputError(
                f"Options cannot be given for {source}: load each part, then use oma.Compose or oma.Merged"
            )
        join, parts = (Merged, source.split(",")) if "," in source else (Compose, source.split("+", 1))
        return join(*(load(part.strip(), target, weights=weights) for part in parts)).to(target)
    if isinstance(name, str) and family in families():
        return model_class(family).from_pretrained(name, weights=weights, **options).to(target)
    path = find_file(source) if source else None
    if path is None:
        raise unknown(source)
    file = read_weights(path)
    if file.family is None:
        raise WeightsError(f"{source} does not say which model it holds: load it as in `LANet.from_pretrained(path)`")
    return model_class(file.family).from_file(file, weights=weights, **options).to(target)


load_once: Callable[..., Any] = lru_cache(maxsize=8)(load)


def shared(name: PathLike, device: str | torch.device, **options: Any) -> Any:
    """`load` for jobs, which leave a model as it is, and so can keep it for the next call.

    A name always means the same weights; what is in a folder may have changed since.
    """
    named = isinstance(name, str) and all(
        part.partition(".")[0] in families() and not Path(part).exists() for part in re.split("[+,]", name)
    )
    return (load_once if named else load)(name, device, **options)


def fetch(*names: str, to: PathLike) -> list[Path]:
    """Put the files of these models into a folder that works offline, as `weights=`, `--weights` or `OMA_WEIGHTS`."""
    parts = [part for name in names for part in re.split(r"\s*[+,]\s*", name)]
    beside = [find_checkpoint(part).name for part in parts]
    files = [file for part in parts for file in model_class(part.partition(".")[0]).files(part, beside)]
    Path(to).mkdir(parents=True, exist_ok=True)
    return [copy_to(file, Path(to)) for file in files]
