"""Reading cameras and poses from users' COLMAP models."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np
import pycolmap

from oma_features.core.errors import InputError
from oma_features.core.files import read_text
from oma_features.core.folders import grouped, simplified

Value = TypeVar("Value")


def read_model(folder: Path) -> pycolmap.Reconstruction:
    try:
        return pycolmap.Reconstruction(folder)
    except (ValueError, IndexError, RuntimeError, MemoryError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{folder} is not a COLMAP model (cameras, images and points3D, as .bin or .txt): {cause}"
        ) from error


def find_model(folder: Path) -> Path:
    """The folder itself, or the model below it where COLMAP and `oma reconstruct` put theirs."""
    places = folder, folder / "sparse" / "0", folder / "sparse", folder / "0"
    return next((place for place in places if any(place.glob("cameras.[bt][ix][nt]"))), folder)


def read_cameras(folder: Path, names: Sequence[str]) -> list[pycolmap.Camera]:
    """Each named image's camera. A model with a single camera lends it to all."""
    if (folder / "cameras.txt").exists() and not any(folder.glob("images.*")):
        cameras, by_image = read_camera_list(folder / "cameras.txt"), {}
    else:
        model = read_model(folder)
        cameras = list(model.cameras.values())
        by_image = by_name({image.name: model.cameras[image.camera_id] for image in model.images.values()}, names)
    if not all(c.verify_params() and np.isfinite(c.params).all() and c.mean_focal_length() > 0 for c in cameras):
        raise InputError(f"The model in {folder} has a camera whose parameters do not fit its camera model")
    if len(cameras) != 1 and (missing := [name for name in names if name not in by_image]):
        raise InputError(f"The model in {folder} has {len(cameras)} cameras and does not say which took {missing[0]}")
    return [pycolmap.Camera(by_image.get(name, cameras[0]).todict()) for name in names]


def read_camera_list(path: Path) -> list[pycolmap.Camera]:
    """A `cameras.txt` on its own, which pycolmap does not read."""
    rows = [line.split() for line in read_text(path).splitlines() if line.strip() and not line.startswith("#")]
    try:
        return [
            pycolmap.Camera(model=model, width=int(width), height=int(height), params=[*map(float, params)])
            for _, model, width, height, *params in rows
        ]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path} does not list cameras as 'ID MODEL WIDTH HEIGHT PARAMS...'") from error


def read_poses(folder: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """`cam_from_world` (3, 4) for those of the named images that the model poses."""
    images = read_model(folder).images.values()
    return by_name({image.name: image.cam_from_world().matrix() for image in images if image.has_pose}, names)


def by_name(values: Mapping[str, Value], names: Sequence[str]) -> dict[str, Value]:
    """Look up each name as it is or, where that is unambiguous, in another spelling or without folder and extension."""

    def stem(name: str) -> str:
        return PurePosixPath(simplified(name)).stem

    spellings, stems, wanted = grouped(values), grouped(values, stem), {*map(simplified, names)}
    found = {}
    for name in names:
        keys = [name] if name in values else spellings.get(simplified(name)) or stems.get(stem(name), [])
        if len(keys) == 1 and (simplified(keys[0]) == simplified(name) or simplified(keys[0]) not in wanted):
            found[name] = values[keys[0]]
    return found
