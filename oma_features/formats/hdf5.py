"""The HDF5 files that `oma extract` and `oma match` write. Each tensor of a result is a dataset of its group."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import h5py
import torch

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, atomic
from oma_features.core.types import Features, Matches, Rows

FORMAT_VERSION = 1
Result = TypeVar("Result", Features, Matches)


def check_target(path: Path, kind: type[Rows]) -> None:
    """Refuse, before any work is done, to replace a file that holds something else."""
    if path.exists() and (not path.is_file() or content_of(path) != kind.__name__):
        raise InputError(f"{path} exists and is not a file of {kind.__name__.lower()} from oma_features: give another")


def write_features(path: Path, features: Iterable[tuple[str, Features]]) -> None:
    """One group an image, at its name."""
    write(path, Features, ((name, [name], each) for name, each in features))


def write_matches(path: Path, matches: Iterable[tuple[tuple[str, str], Matches]]) -> None:
    """One group a pair, at NAME0/NAME1, with `%` and `/` in a name written `%25` and `%2F`."""
    groups = (("/".join(n.replace("%", "%25").replace("/", "%2F") for n in pair), [*pair], m) for pair, m in matches)
    write(path, Matches, groups)


def read_features(path: PathLike) -> dict[str, Features]:
    """What `oma extract` wrote, by image name."""
    return {names[0]: features for names, features in read(Path(path), Features)}


def read_matches(path: PathLike) -> dict[tuple[str, str], Matches]:
    """What `oma match --out` wrote, by pair of image names."""
    return {(names[0], names[1]): matches for names, matches in read(Path(path), Matches)}


def write(path: Path, kind: type[Rows], groups: Iterable[tuple[str, list[str], Rows]]) -> None:
    with atomic(path) as scratch, open_to_write(scratch) as file:
        file.attrs.update(oma_features=kind.__name__, format_version=FORMAT_VERSION)
        for key, names, result in groups:
            group = file.create_group(key)
            group.attrs["names"] = names
            for field, value in vars(result).items():
                if isinstance(value, str):
                    group.attrs[field] = value
                elif value is not None:
                    group[field] = value.cpu().numpy() if isinstance(value, torch.Tensor) else value


@contextmanager
def open_to_write(path: Path, keep: bool = False) -> Iterator[h5py.File]:
    """Through a Python file: with HDF5's own, a full disk crashes the process."""
    with path.open("r+b" if keep else "w+b") as stream, h5py.File(stream, "r+" if keep else "w") as file:
        yield file


def content_of(path: Path) -> str | None:
    try:
        with h5py.File(path) as file:
            return file.attrs.get("oma_features")
    except OSError:
        return None


def read(path: Path, kind: type[Result]) -> list[tuple[list[str], Result]]:
    if content_of(path) != kind.__name__:
        raise InputError(f"{path} is missing, or is not a file of {kind.__name__.lower()} from oma_features")
    results = []

    def collect(_: str, group: h5py.Group | h5py.Dataset) -> None:
        if "names" in group.attrs:
            fields: dict[str, Any] = dict(group.attrs)
            for name, data in group.items():
                fields[name] = tuple(data[:].tolist()) if name.startswith("image_size") else torch.from_numpy(data[:])
            results.append((list(fields.pop("names")), kind(**fields)))

    with h5py.File(path) as file:
        if file.attrs["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer oma_features: upgrade to read it")
        file.visititems(collect)
    return results
