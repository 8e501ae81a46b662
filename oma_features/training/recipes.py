"""Recipes: TOML files that say which model to train, on what, and towards what."""

import inspect
import math
import pkgutil
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, read_text

KINDS = {
    "warped-photos": "oma_features.training.data:WarpedPhotos",
    "shapes": "oma_features.training.labels:Shapes",
    "adapted-photos": "oma_features.training.adaptation:AdaptedPhotos",
    "posed-pairs": "oma_features.training.posed:PosedPairs",
    "object-pairs": "oma_features.training.objects:ObjectPairs",
    "town-pairs": "oma_features.training.towns:TownPairs",
    "cached-features": "oma_features.training.glue:CachedFeatures",
    "assignment": "oma_features.training.glue:AssignmentObjective",
    "masked-flow": "oma_features.training.dense_objectives:MaskedFlowObjective",
    "dense": "oma_features.training.dense_objectives:DenseObjective",
    "smooth-ap": "oma_features.training.smooth_ap:SmoothAPObjective",
    "keypoints": "oma_features.training.objectives:KeypointObjective",
    "taught": "oma_features.training.distillation:TaughtObjective",
    "corners": "oma_features.training.labelled_objectives:CornerObjective",
    "superpoint": "oma_features.training.labelled_objectives:SuperPointObjective",
    "reinforced": "oma_features.training.reinforced:ReinforcedObjective",
    "unsuperpoint": "oma_features.training.cell_objectives:UnsuperPointObjective",
    "kp2d": "oma_features.training.cell_objectives:KP2DObjective",
    "lanet": "oma_features.training.cell_objectives:LANetObjective",
}
WANTED = {
    "folder": "a folder to train on: give --data",
    "start": "trained weights to start from: give --start-from",
    "extractor": "an extractor to train for: give --extractor",
}


@dataclass(frozen=True)
class Recipe:
    """`data` and `objective` hold a `kind`, built in or an import string, and that class's arguments."""

    model: dict[str, Any]  # A `family`, and its constructor's arguments.
    data: dict[str, Any]
    objective: dict[str, Any]
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.05
    warmup_steps: int = 100
    muon: bool = True
    warm_start: str | None = None  # Another family's weights. Tensors of the same name and shape are taken over.
    extractor: str | None = None  # For a matcher: whose features it learns from, and is then bound to.
    frozen: Sequence[str] = ()  # The modules that do not learn, by name.
    validate_every: int = 500
    validation_batches: int = 8

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "warmup_steps", "validate_every", "validation_batches"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise InputError(f"A recipe's {name} is a whole number from 1, not {getattr(self, name)!r}")
        for name in ("learning_rate", "weight_decay"):
            if type(value := getattr(self, name)) not in (int, float) or not 0 <= value < math.inf:
                raise InputError(f"A recipe's {name} is a number from 0, not {value!r}")
        if not self.learning_rate:
            raise InputError("A recipe's learning_rate is a number above 0, not 0")
        kinds: dict[str, Any] = {
            "muon": bool,
            "warm_start": str | None,
            "extractor": str | None,
            "frozen": list | tuple,
        }
        for name, kind in (kinds | dict.fromkeys(["model", "data", "objective"], dict)).items():
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"A recipe's {name} cannot be {getattr(self, name)!r}")

    def learning_rate_at(self, step: int) -> float:
        """Warm up, hold, then fall linearly over the last 70% of the steps."""
        return self.learning_rate * min((step + 1) / self.warmup_steps, 1, (1 - step / self.steps) / 0.7)


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # The wheel carries a copy of the repository's model folders.
    root = package / "cards" if (package / "cards").is_dir() else package.parent
    kinds = "descriptors", "detectors", "matchers"
    return {path.stem: path for kind in kinds for path in sorted(root.glob(f"{kind}/*/*.toml"))}


def read_recipe(source: PathLike) -> Recipe:
    """A recipe by its file, or a shipped one by its checkpoint's name."""
    shipped = shipped_recipes()
    path = shipped.get(str(source)) or shipped.get(f"{source}.oma") or Path(source)
    if not path.is_file():
        raise InputError(f"Unknown recipe {str(source)!r}: give a TOML file or one of {', '.join(shipped)}")
    try:
        return Recipe(**tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise InputError(f"{path} is not a recipe: {error}") from error


def build(section: dict[str, Any], **offered: Any) -> Any:
    """The data source or objective that a section of a recipe describes. It gets those of `offered` that it names."""
    options = dict(section)
    kind = options.pop("kind", None)
    if not isinstance(kind, str) or (kind not in KINDS and ":" not in kind):
        raise InputError(f"A recipe asks for the kind {kind!r}: give one of {', '.join(KINDS)}, or module:Class")
    try:
        cls = pkgutil.resolve_name(KINDS.get(kind, kind))
        parameters = inspect.signature(cls).parameters
        if offered.get("folder") is not None and "folder" not in parameters:
            raise InputError(f"The recipe's {kind!r} reads no folder: leave out --data")
        given = {name: value for name, value in offered.items() if name in parameters and value is not None}
        for name in WANTED:
            if name in parameters and name not in given and parameters[name].default is inspect.Parameter.empty:
                raise InputError(f"The recipe's {kind!r} needs {WANTED[name]}")
        if kind in KINDS:
            for name, value in options.items():
                if parameter := parameters.get(name, parameters.get("ranges")):
                    check_option(name, value, parameter)
        return cls(**given, **options)
    except (TypeError, ImportError, AttributeError) as error:
        raise InputError(f"The recipe's section for {kind!r} cannot be used: {error}") from error


def check_option(name: str, value: Any, parameter: inspect.Parameter) -> None:
    """Our kinds' fractions are weights and distances, and their whole numbers are counts."""
    least = 0 if parameter.default == 0 else 1
    if parameter.annotation is int and not (type(value) is int and value >= least):
        raise InputError(f"A recipe's {name} is a whole number from {least}, not {value!r}")
    if parameter.annotation is float and not (type(value) in (int, float) and 0 <= value < math.inf):
        raise InputError(f"A recipe's {name} is a number from 0, not {value!r}")
