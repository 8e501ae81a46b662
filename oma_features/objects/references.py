"""`keyframes.safetensors`: what a scan keeps to find its object again, without the video."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors
import safetensors.numpy

from oma_features.core.errors import InputError
from oma_features.geometry.poses import camera_centre
from oma_features.objects.cutouts import Cutout
from oma_features.objects.poses import Solution
from oma_features.zoo.crops import Foreground

REFERENCES = "keyframes.safetensors"


@dataclass(frozen=True, eq=False)
class Reference:
    picture: Foreground  # A keyframe's cutout.
    xy: np.ndarray  # (N, 2) in it,
    xyz: np.ndarray  # (N, 3) and on the object.
    eye: np.ndarray  # Where its camera was.


def write_references(path: Path, keyframes: Mapping[int, Cutout], solution: Solution) -> None:
    arrays: dict[str, np.ndarray] = {}
    for frame, xyz in solution.points.items():
        cutout, pose, placed = keyframes[frame], solution.poses[frame], np.isfinite(xyz[:, 0])
        own = {
            "jpeg": cv2.imencode(".jpg", cutout.picture.bytes[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1],
            "png": cv2.imencode(".png", cutout.crop.mask * np.uint8(255))[1],
            "xy": cutout.anchors[placed],
            "xyz": xyz[placed],
            "eye": camera_centre(pose),
        }
        arrays |= {f"{frame:06}.{name}": np.ascontiguousarray(array) for name, array in own.items()}
    path.write_bytes(safetensors.numpy.save(arrays))


def read_references(path: Path) -> list[Reference]:
    references = []
    try:
        arrays = safetensors.numpy.load_file(path)
        for frame in sorted({name.partition(".")[0] for name in arrays}):
            jpeg, png, *geometry = (arrays[f"{frame}.{name}"] for name in ("jpeg", "png", "xy", "xyz", "eye"))
            pixels, mask = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)), np.asarray(cv2.imdecode(png, 0)) > 0
            references.append(Reference(Foreground(pixels, (mask.shape[1], mask.shape[0]), mask), *geometry))
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}): scan the object again") from error
    return references
