"""Training data: pairs of views of objects."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.synthetic.meshes import read_surface
from oma_features.synthetic.objects import NOWHERE, ObjectPair, ObjectRanges, ObjectView, photographed, rendered_views
from oma_features.synthetic.paints import new_paint, own_paint
from oma_features.synthetic.scenes import random_texture
from oma_features.synthetic.solids import Solid, random_solid
from oma_features.synthetic.warps import ViewPair, WarpRanges, warped_pair
from oma_features.training.data import PairBatch, WarpedPhotos, check_sides

log = logging.getLogger(__name__)

MESHES = {".glb", ".gltf", ".obj", ".ply"}
MADE_UP = 200
BACKDROPS = WarpRanges(scale=1.7, tilt=2.2, foreground=0.5)


@dataclass(frozen=True)
class ObjectBatch(PairBatch):
    points: Tensor  # (2B, 3, H, W), as in `ObjectView`


class ObjectPairs:
    def __init__(
        self,
        folder: Path,
        crops: Sequence[int] = (192,),
        made_up: float = 0.25,
        repainted: float = 0.35,
        whole_photos: float = 0.1,
        unrelated: float = 0.05,
        **ranges: float,
    ) -> None:
        for crop in crops:
            check_sides(crop=crop)
        self.crops, self.ranges = crops, ObjectRanges(**ranges)
        self.made_up, self.repainted, self.whole_photos, self.unrelated = made_up, repainted, whole_photos, unrelated
        meshes = sorted(path for path in folder.rglob("*") if path.suffix.lower() in MESHES)
        if not meshes:
            raise InputError(f"{folder} holds no mesh")
        self.meshes = {True: meshes[::10], False: [path for i, path in enumerate(meshes) if i % 10] or meshes}
        self.photos: dict[bool, Sequence[np.ndarray]]
        if (folder / "photos").is_dir():
            photos = WarpedPhotos(folder / "photos")
            self.photos = {True: photos.held_back, False: photos.training}
        else:
            textures = [np.uint8(255 * random_texture(256, np.random.default_rng(seed))) for seed in range(12)]
            self.photos = {True: textures[:2], False: textures[2:]}

    def batch(self, size: int, rng: Generator, device: torch.device, *, held_back: bool = False) -> ObjectBatch:
        crop = max(self.crops) if held_back else int(rng.choice(self.crops))
        pairs = [self.pair(crop, rng, held_back) for _ in range(size)]
        for i, pair in enumerate(pairs):
            if not held_back and rng.random() < self.unrelated:
                pairs[i] = mismatched(pair, self.pair(crop, rng, held_back))
        return ObjectBatch.stack(pairs, device)

    def pair(self, crop: int, rng: Generator, held_back: bool) -> ObjectPair:
        photos = self.photos[held_back]
        if not held_back and rng.random() < self.whole_photos:
            flat = warped_pair(photos, crop, BACKDROPS, rng)
            pair = ObjectPair(flat.images, flat.warps, flat.visible, flat.masks, np.full_like(flat.images, NOWHERE))
        else:
            whole = rng.random() < self.ranges.unmasked
            backdrop = warped_pair(photos, crop, BACKDROPS, rng) if whole else plain_backdrop(crop, rng)
            pair = photographed(self.views(crop, rng, held_back), backdrop, replace(self.ranges, unmasked=whole), rng)
        return pair

    def views(self, crop: int, rng: Generator, held_back: bool) -> list[ObjectView]:
        if not held_back and rng.random() < self.made_up:
            solid, texture = made_up_solid(int(rng.integers(MADE_UP))), None
        else:
            # A thin tool costs as much as a box and teaches less.
            offered = [read_solid(path) for path in rng.choice(np.array(self.meshes[held_back]), 2)]
            solid, texture = max(offered, key=lambda each: min(each[0].area, 1.0))
        if texture is None or (not held_back and rng.random() < self.repainted):
            paint = new_paint(self.photos[held_back], rng)
        else:
            paint = own_paint(texture, rng)
        return rendered_views(solid, paint, crop, self.ranges, rng)


def mismatched(first: ObjectPair, second: ObjectPair) -> ObjectPair:
    """A view of each, which therefore share nothing."""
    views = {name: np.stack([value[0], getattr(second, name)[1]]) for name, value in vars(first).items()}
    return replace(ObjectPair(**views), visible=np.zeros_like(first.visible))


def plain_backdrop(crop: int, rng: Generator) -> ViewPair:
    """Enough for the fringe that a mask lets through."""
    images = np.tile(rng.random((2, 1, 1, 3), np.float32) * 0.8, (1, crop, crop, 1))
    nothing = np.zeros((2, crop, crop), bool)
    return ViewPair(images, np.zeros((2, crop, crop, 2), np.float32), nothing, nothing)


@lru_cache(maxsize=256)
def read_solid(path: Path) -> tuple[Solid, np.ndarray]:
    surface = read_surface(path)
    return Solid(surface.mesh, surface.uv), np.rint(255 * surface.texture).astype(np.uint8)


@lru_cache(maxsize=MADE_UP)
def made_up_solid(seed: int) -> Solid:
    return random_solid(np.random.default_rng(seed))
