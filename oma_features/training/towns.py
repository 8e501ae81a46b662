"""Training data: views of rendered towns, with real parallax, occlusion, moving shadows and look-alike windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator

from oma_features.core.errors import InputError
from oma_features.synthetic.meshes import read_surface
from oma_features.synthetic.renderer import Renderer, Surface
from oma_features.synthetic.towns import PLOT, looking_at, town
from oma_features.synthetic.warps import ViewPair, relight, rotation, translation, warped_pair
from oma_features.training.data import PairBatch, WarpedPhotos
from oma_features.training.objects import find_objects

SIZE = (640, 480)
SPOTS, VIEWS = 3, 5  # Each town is seen in this many places, from this many sides each.
HELD_BACK_TOWNS = 3
SAME_DEPTH = 0.01


@dataclass(frozen=True, eq=False)
class DepthView:
    image: np.ndarray  # (H, W, 3) uint8
    depth: np.ndarray  # (H, W) float32; 0 for the sky
    projection: np.ndarray  # (4, 4), from the world to (x z, y z, z, 1)

    def transfer(self, xy: np.ndarray, other: "DepthView") -> tuple[np.ndarray, np.ndarray]:
        """Where points (rows, columns, 2) lie in the other view, and whether it shows them."""
        z = self.depth_at(xy)[..., None]
        other_from_own = (other.projection @ np.linalg.inv(self.projection))[:3]
        seen = cv2.transform(np.concatenate([xy * z, z], -1), other_from_own)
        there = seen[..., :2] / seen[..., 2:].clip(1e-3)
        return there, (z[..., 0] > 0) & (np.abs(other.depth_at(there) - seen[..., 2]) < SAME_DEPTH * seen[..., 2])

    def depth_at(self, xy: np.ndarray) -> np.ndarray:
        return cv2.remap(self.depth, xy, None, cv2.INTER_LINEAR)

    def crop(self, crop_from_view: np.ndarray, side: int) -> "DepthView":
        image = cv2.warpAffine(self.image, crop_from_view[:2], (side, side), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
        moved = np.eye(4)
        moved[:3, :3] = crop_from_view
        return DepthView(image, cv2.warpAffine(self.depth, crop_from_view[:2], (side, side)), moved @ self.projection)


class TownPairs(WarpedPhotos):
    """The share `rendered` of the pairs is cut from two views of one of `towns` towns; the others are warped photos.

    The folder's photos paint the towns, and its meshes lie about in them. A town is rendered when it is first drawn,
    and then takes 32 MB. Held-back towns have only held-back photos, and no meshes.
    """

    def __init__(
        self,
        folder: Path,
        crop: int = 128,
        towns: int = 60,
        rendered: float = 0.5,
        photo_size: int = 800,
        **ranges: float,
    ) -> None:
        super().__init__(folder, crop, photo_size, **ranges)
        if rendered > 1:
            raise InputError(f"A recipe's rendered is a share from 0 to 1, not {rendered!r}")
        self.towns, self.rendered, self.meshes = towns, rendered, find_objects(folder)[0]
        self.spots = lru_cache(None)(self.render_town)

    def render_town(self, number: int, held_back: bool) -> list[list[DepthView]]:
        rng = np.random.default_rng([number, held_back])
        meshes: Any = [] if held_back else rng.permutation(np.array(self.meshes))[:5]
        return render_town(self.held_back if held_back else self.training, [read_surface(m) for m in meshes], rng)

    def spot(self, rng: Generator, held_back: bool) -> list[DepthView]:
        """All views of a random place."""
        return self.spots(int(rng.integers(HELD_BACK_TOWNS if held_back else self.towns)), held_back)[
            rng.integers(SPOTS)
        ]

    def batch(self, size: int, rng: Generator, device: torch.device, *, held_back: bool = False) -> PairBatch:
        photos, side = (self.held_back, 2 * self.crop) if held_back else (self.training, self.crop)
        pairs: list[ViewPair] = []
        for rendered in rng.random(size) < self.rendered:
            pair = None
            while pair is None and rendered:
                pair = cut_pair(self.spot(rng, held_back), side, self.ranges.rotation_deg, rng)
            pairs.append(pair or warped_pair(photos, side, self.ranges, rng))
        return PairBatch.stack(pairs, device)


def render_town(photos: Sequence[np.ndarray], objects: list[Surface], rng: Generator) -> list[list[DepthView]]:
    def paint() -> np.ndarray:
        photo = photos[int(rng.integers(len(photos)))].astype(np.float32) / 255
        contrast = min(1.0, rng.uniform(0.2, 2))
        return contrast * photo + (1 - contrast) * photo.mean((0, 1))

    renderer = Renderer(town((2, 2), paint, rng, litter=14, objects=objects))
    return [render_spot(renderer, rng) for _ in range(SPOTS)]


def render_spot(renderer: Renderer, rng: Generator) -> list[DepthView]:
    """Views of one place in the streets, up to 90° apart. Half of the places have a new sun in each view."""
    views: list[DepthView] = []
    while len(views) < VIEWS:
        target = rng.uniform([0.3 * PLOT, 0.3 * PLOT, 0], [1.7 * PLOT, 1.7 * PLOT, 0.9])
        (distance, azimuth, elevation), views = rng.uniform([1.6, 0, 5], [4.5, 360, 45]), []
        suns, focal = rng.normal([0, 0, 0.9], [0.8, 0.8, 0.2], (1 + rng.integers(2) * VIEWS, 3)), rng.uniform(500, 1000)
        K = np.array([[focal, 0, (SIZE[0] - 1) / 2], [0, focal, (SIZE[1] - 1) / 2], [0, 0, 1]])
        angles = np.column_stack([azimuth + np.linspace(-45, 45, VIEWS), rng.normal(elevation, 8, VIEWS).clip(0, 75)])
        poses = [
            looking_at(target + rng.normal(0, 0.15, 3), distance * np.exp(rng.normal(0, 0.22)), *each)
            for each in angles + rng.normal(0, [6, 0], angles.shape)
        ]
        glimpses = [renderer.depth(np.diag([0.05, 0.05, 1]) @ K, pose, (32, 24)) for pose in poses]
        if all(np.quantile(glimpse, 0.3, method="lower") > 1.2 for glimpse in glimpses):  # None is inside a house.
            for number, pose in enumerate(poses):
                renderer.sun = suns[number % len(suns)].tolist()
                depth = np.nan_to_num(renderer.depth(K, pose, SIZE), posinf=0)
                views.append(DepthView(renderer.render(K, pose, SIZE), depth, np.vstack([K @ pose, [0, 0, 0, 1]])))
    return views


def partner_of(view: int, rng: Generator) -> int:
    """Another view of its place, more likely a near one."""
    nearness = np.array([0, 1, 0.6, 0.2, 0.05])[np.abs(np.arange(VIEWS) - view)]
    return int(rng.choice(VIEWS, p=nearness / nearness.sum()))


def cut_pair(views: list[DepthView], side: int, rotation_deg: float, rng: Generator) -> ViewPair | None:
    """Crops around one point in two of the views, or None if they share too little there."""
    pair = views[first := int(rng.integers(VIEWS))], views[partner_of(first, rng)]
    here = rng.uniform(side / 3, np.array(SIZE) - side / 3, (1, 8, 2)).astype(np.float32)
    there, shown = pair[0].transfer(here, pair[1])
    if not shown.any():
        return None
    mirror, crops = rng.choice([-1, 1]), []
    for view, centre in zip(pair, (here[shown][0], there[shown][0]), strict=True):
        scale, turn = 2 ** rng.uniform(-0.35, 0.2), np.radians(rotation_deg) * rng.normal() * rng.choice([0.1, 0.7])
        linear = rotation(turn) @ np.diag([mirror * scale, scale, 1])
        crops.append(view.crop(translation(*side / 2 + rng.uniform(-6, 6, 2)) @ linear @ translation(*-centre), side))
    pixels = np.stack(np.meshgrid(*[np.arange(side, dtype=np.float32)] * 2), -1)
    warps, visible = map(
        np.stack, zip(crops[0].transfer(pixels, crops[1]), crops[1].transfer(pixels, crops[0]), strict=True)
    )
    if visible.mean() < 0.3:
        return None
    channels = rng.permutation(3) if rng.random() < 0.5 else np.arange(3)
    images = np.stack([relight(crop.image.take(channels, 2) / np.float32(255), rng, most=0.7) for crop in crops])
    return ViewPair(images, warps, visible, np.ones_like(visible))
