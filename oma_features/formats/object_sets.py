"""What a scan may know of a BOP onboarding sequence or a NAVI set: frames, masks and intrinsics, but no pose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from oma_features.core.errors import InputError
from oma_features.formats import bop, navi


@dataclass(frozen=True, eq=False)
class SetFrame:
    image: Path
    number: int  # BOP's frame number, which may skip; for NAVI the place in the order, from 0.
    K: np.ndarray  # For the upright image, with the top-left pixel's centre at (0, 0).
    mask: Path | None


@dataclass(frozen=True, eq=False)
class ObjectSet:
    layout: Literal["bop", "navi"]
    images: Path  # The folder of the frames.
    frames: list[SetFrame]  # In order; at least one.

    @property
    def K(self) -> np.ndarray | None:
        """The intrinsics, if all frames share them."""
        first = self.frames[0].K
        return first if all(np.allclose(frame.K, first, rtol=1e-4) for frame in self.frames) else None


def read_object_set(folder: Path) -> ObjectSet | None:
    """None for a folder in neither layout."""
    if bop.is_scene(folder):
        scene = bop.BOPScene(folder)
        if any(scene.mask_file(number, 1).exists() for number in scene.images):
            raise InputError(f"{folder} is a BOP scene of several objects: give an onboarding sequence, which has one")
        frames = [SetFrame(path, n, scene.camera(n).K, present(scene.mask_file(n))) for n, path in scene.images.items()]
        return ObjectSet("bop", scene.image_folder, frames)
    if navi.is_set(folder):
        photos = navi.NAVISet(folder)
        frames = [
            SetFrame(photos.image_folder / name, number, photos.K(name), present(photos.mask_file(name)))
            for number, name in enumerate(photos.entries)
        ]
        return ObjectSet("navi", photos.image_folder, frames)
    return None


def present(path: Path) -> Path | None:
    return path if path.is_file() else None
