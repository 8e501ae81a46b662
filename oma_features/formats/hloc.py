"""hloc's feature and match files. Their keypoints lie in the stored pixel grid, ignoring EXIF orientation."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.files import atomic, read_text
from oma_features.core.orientation import STORED_AXES, to_stored, to_upright
from oma_features.core.photos import Photo
from oma_features.core.types import Features, Keypoints, Matches
from oma_features.formats.hdf5 import FORMAT_VERSION, content_of, open_to_write

FEATURES, MATCHES = "hloc features", "hloc matches"
SCORES = ("scores", "keypoint_scores", "score")  # By extractor; the last is the dense matchers'.


def flat(name: str) -> str:
    return name.replace("/", "-")


def by_flat_name(names: Iterable[str]) -> dict[str, str]:
    """The names by how a match file writes them."""
    found: dict[str, str] = {}
    for name in names:
        if found.setdefault(flat(name), name) != name:
            raise InputError(f"hloc's match files cannot tell {name} from {found[flat(name)]}: rename one")
    return found


def check_names(names: Iterable[str]) -> None:
    for name in by_flat_name(names).values():
        if name.split() != [name]:
            raise InputError(f"hloc's pair lists cannot hold the space in {name!r}: rename it")


def read_image_list(path: Path) -> list[str]:
    """A name a line. Lists of queries have intrinsics after it. As in hloc, wildcards name several lists."""
    lists = [path] if path.exists() else sorted(path.parent.glob(path.name)) or [path]
    lines = [line for each in lists for line in read_text(each).splitlines()]
    return [words[0] for words in map(str.split, lines) if words and words[0][0] != "#"]


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    try:
        file = h5py.File(path)
    except OSError as error:
        cause = "it is no HDF5 file, or its writer was killed" if path.is_file() else "there is no such file"
        raise InputError(f"Cannot read {path}: {cause}") from error
    with file:
        if file.attrs.get("oma_features") in ("Features", "Matches"):
            raise InputError(f"{path} is in oma_features' own format, not hloc's: `oma export hloc` writes hloc's")
        if file.attrs.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer oma_features: upgrade to read it")
        yield file


def notes_of(path: Path, kind: str) -> dict[str, Any]:
    """The root attributes of a file that is about to be written, which must be ours if it exists."""
    if not path.exists():
        return {}
    if content_of(path) != kind:
        raise InputError(f"{path} exists and is not a file of {kind} from oma_features: give another")
    with reading(path) as file:
        return dict(file.attrs)


@contextmanager
def writing(path: Path, kind: str, keep: bool = False) -> Iterator[h5py.File]:
    """With `keep`, add to what the file holds. That happens in a copy, since a killed HDF5 writer loses it all."""
    with atomic(path) as scratch:
        if keep and path.exists():
            shutil.copyfile(path, scratch)
        with open_to_write(scratch, keep=scratch.exists()) as file:
            file.attrs.update(oma_features=kind, format_version=FORMAT_VERSION)
            yield file


def image_names(file: h5py.File) -> list[str]:
    keys: list[str] = []
    file.visit(keys.append)
    return [key.removesuffix("/keypoints") for key in keys if key.endswith("/keypoints")]


def write_features(file: h5py.File, photo: Photo, features: Features, uncertainty_px: float) -> None:
    file.pop(photo.name, None)
    group, arrays = file.create_group(photo.name), {k: v.cpu().numpy() for k, v in features.tensors().items()}
    group["keypoints"] = to_stored(arrays["keypoints"], photo.size, photo.orientation).astype(np.float32)
    group["keypoints"].attrs["uncertainty"] = uncertainty_px
    group["descriptors"] = arrays["descriptors"].T.astype(np.float16)
    group["scores"], group["image_size"] = arrays["scores"], photo.stored_size
    if "scales" in arrays:
        group["scales"] = arrays["scales"]
    if "orientations" in arrays:
        group["oris"] = np.degrees(turned(arrays["orientations"], np.array(STORED_AXES[photo.orientation])))
    folder = photo.path.absolute().parents[photo.name.count("/")]
    group.attrs.update(checkpoint=features.checkpoint, weights_hash=features.weights_hash, image_dir=str(folder))


def read_features(file: h5py.File, photo: Photo, checkpoint: str = "hloc") -> Keypoints | None:
    """In the file's order; `Features` if there are descriptors. `checkpoint` is for those that name none."""
    if f"{photo.name}/keypoints" not in file:
        return None
    group, place = file[photo.name], f"{photo.name} in {file.filename}"
    arrays = {key: np.asarray(data, np.float32) for key, data in group.items()}
    xy = arrays["keypoints"] if arrays["keypoints"].size else np.empty((0, 2))
    if xy.shape[1:] != (2,) or not np.isfinite(xy).all():
        raise InputError(f"The keypoints of {place} are not finite rows (x, y)")
    if (size := tuple(arrays.get("image_size", photo.stored_size))) != photo.stored_size:
        raise InputError(f"{place} was {size[0]:.0f}×{size[1]:.0f}, and {photo.path} is not: give the same images")
    fields = {"keypoints": to_upright(xy, photo.size, photo.orientation)}
    fields["scores"] = next((arrays[key] for key in SCORES if key in arrays), np.ones(len(xy)))
    if "scales" in arrays:
        fields["scales"] = arrays["scales"]
    if "oris" in arrays:
        fields["orientations"] = turned(np.radians(arrays["oris"]), np.transpose(STORED_AXES[photo.orientation]))
    if "descriptors" in arrays:
        fields["descriptors"] = np.ascontiguousarray(arrays["descriptors"].T)
    if wrong := [key for key, array in fields.items() if array.shape[:1] != xy.shape[:1]]:
        raise InputError(f"The {wrong[0]} of {place} do not fit its {len(xy)} keypoints")
    tensors: dict[str, Any] = {key: torch.from_numpy(array).float() for key, array in fields.items()}
    if "descriptors" not in tensors:
        return Keypoints(**tensors, image_size=photo.size)
    tensors["descriptors"] = F.normalize(tensors["descriptors"])
    name, weights_hash = group.attrs.get("checkpoint", checkpoint), group.attrs.get("weights_hash", "")
    return Features(**tensors, image_size=photo.size, checkpoint=name, weights_hash=weights_hash)


def turned(angles: np.ndarray, axes: np.ndarray) -> np.ndarray:
    x, y = axes @ [np.cos(angles), np.sin(angles)]
    return np.arctan2(y, x).astype(np.float32)


def pair_key(names: Iterable[str], separator: str = "/") -> str:
    return separator.join(map(flat, names))


def write_matches(
    file: h5py.File, names: tuple[str, str], count0: int, indices: np.ndarray, scores: np.ndarray
) -> h5py.Group:
    """`count0` is the number of keypoints in the first image. hloc reads 32 bits as well as its own 16."""
    for pair in (names, names[::-1]):  # hloc would find a stale group in either order.
        file.pop(pair_key(pair), None)
    partners, weights = np.full(count0, -1, np.int32), np.zeros(count0, np.float16)
    partners[indices[:, 0]], weights[indices[:, 0]] = indices[:, 1], scores
    group = file.create_group(pair_key(names))
    group["matches0"], group["matching_scores0"] = partners, weights
    return group


def listed_pairs(file: h5py.File, names: Iterable[str]) -> list[tuple[str, str]]:
    """The pairs of these images that a match file holds, each once."""
    known, written = by_flat_name(names), list[tuple[str, str]]()
    for key, group in file.items():
        if isinstance(group, h5py.Group) and "matches0" in group:  # Older files join the names with "_".
            written += [(key[:at], key[at + 1 :]) for at, letter in enumerate(key) if letter == "_"]
        elif isinstance(group, h5py.Group):
            written += [(key, other) for other in group]
    pairs = [(known[a], known[b]) for a, b in written if a != b and a in known and b in known]
    return list({frozenset(pair): pair for pair in pairs}.values())


def read_matches(file: h5py.File, names: tuple[str, str], keypoints0: Keypoints, keypoints1: Keypoints) -> Matches:
    ways = [(pair_key(names[::step], separator), step) for separator in "/_" for step in (1, -1)]
    key, step = next(((key, step) for key, step in ways if f"{key}/matches0" in file), (None, 1))
    if key is None:
        raise InputError(f"{file.filename} has no matches of {names[0]} and {names[1]}: give the pairs it was made for")
    partners = np.asarray(file[key]["matches0"], np.int64)
    rows = np.flatnonzero(partners != -1)
    indices = np.column_stack([rows, partners[rows]][::step])
    if ((indices < 0) | (indices >= [len(keypoints0), len(keypoints1)])).any():
        raise InputError(
            f"The matches of {names[0]} and {names[1]} in {file.filename} point outside their keypoints: "
            "give the feature file that they were made from"
        )
    scores = np.asarray(file[key].get("matching_scores0", np.ones(len(partners))), np.float32)[rows]
    ends = keypoints0.keypoints[indices[:, 0]], keypoints1.keypoints[indices[:, 1]]
    sizes = keypoints0.image_size, keypoints1.image_size
    return Matches(*ends, torch.from_numpy(scores), *sizes, torch.from_numpy(indices))
