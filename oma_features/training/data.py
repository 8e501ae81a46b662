"""Training data: batches of view pairs with exact correspondences."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import ImageError, InputError
from oma_features.core.folders import list_images
from oma_features.core.images import load_picture
from oma_features.synthetic.warps import ViewPair, WarpedPair, WarpRanges, warped_pair

log = logging.getLogger(__name__)


class Source(Protocol):
    def batch(self, size: int, rng: np.random.Generator, device: torch.device, *, held_back: bool = False) -> Any:
        """A random batch. Held-back batches share no photo or object with the others."""


@dataclass(frozen=True)
class PairBatch:
    """B pairs as 2B views: all first views, then all second views."""

    images: Tensor  # (2B, 3, H, W) in [0, 1]
    warps: Tensor  # (2B, 2, H, W): where each pixel lies in the partner view
    visible: Tensor  # (2B, 1, H, W): 1 where the partner shows the pixel
    masks: Tensor  # (2B, 1, H, W): 1 on what is to be matched

    @classmethod
    def stack(cls, pairs: Sequence[ViewPair], device: torch.device) -> Self:
        return cls(*(stacked([getattr(pair, each.name) for pair in pairs], device) for each in fields(cls)))

    def labelled(self) -> Tensor:
        """(2B, 1, H, W): 0 where `visible` says nothing, so that a match there is neither right nor wrong."""
        return torch.ones_like(self.masks)

    @staticmethod
    def partner(per_view: Tensor) -> Tensor:
        """Reorder so that each view gets its partner's entry."""
        return per_view.roll(len(per_view) // 2, 0)

    def transfer(self, xy: Tensor) -> tuple[Tensor, Tensor]:
        """Where points (2B, N, 2) lie in the partner view, differentiably, and whether they show clear of its edge."""
        last = xy.new_tensor([self.images.shape[3] - 1, self.images.shape[2] - 1])
        grid = (2 * xy / last - 1)[:, None]
        warped = F.grid_sample(self.warps, grid, align_corners=True, padding_mode="border")[:, :, 0].mT
        visible = F.grid_sample(self.visible, grid.detach(), align_corners=True)[:, 0, 0] > 0.999
        return warped, visible & ((warped > 6) & (warped < last - 6)).all(-1)


def stacked(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """B arrays (2, H, W[, C]) -> (2B, C, H, W), stored channels last."""
    views = torch.from_numpy(np.stack(arrays, 1)).to(device, torch.float32).flatten(0, 1)
    return views.view(*views.shape[:3], -1).permute(0, 3, 1, 2)


class WarpedPhotos:
    """Pairs made by warping the photos in a folder and below it. Every twentieth photo is held back."""

    def __init__(self, folder: Path, crop: int = 128, photo_size: int = 800, **ranges: float) -> None:
        check_sides(crop=crop, photo_size=photo_size)
        self.crop, self.ranges = crop, WarpRanges(**ranges)
        if min(self.ranges.scale, self.ranges.tilt) < 1:
            raise InputError("A recipe's scale and tilt are the largest ratios between two views, from 1")
        read_photo.cache_clear()
        paths = []
        for name in list_images(folder):
            try:
                if min(read_photo(folder / name, photo_size).shape[:2]) < 32:
                    raise ImageError(f"{folder / name} is under 32 pixels across")
                paths.append(folder / name)
            except ImageError as error:
                log.warning("%s. Training goes on without it", error)
        if len(paths) < 2:
            raise InputError(
                f"{folder} has {len(paths)} usable photos: training needs two or more, as one is held back"
            )
        self.held_back = Photos(paths[::20], photo_size)
        self.training = Photos([path for i, path in enumerate(paths) if i % 20], photo_size)

    def batch(self, size: int, rng: np.random.Generator, device: torch.device, *, held_back: bool = False) -> PairBatch:
        return PairBatch.stack(self.pairs(size, rng, held_back), device)

    def pairs(self, count: int, rng: np.random.Generator, held_back: bool) -> list[WarpedPair]:
        photos, crop = (self.held_back, 2 * self.crop) if held_back else (self.training, self.crop)
        return [warped_pair(photos, crop, self.ranges, rng) for _ in range(count)]


class Photos(Sequence[np.ndarray]):
    """Photos that are decoded when first used, so that a folder need not fit in memory."""

    def __init__(self, paths: list[Path], max_size: int) -> None:
        self.paths, self.max_size = paths, max_size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        return read_photo(self.paths[index], self.max_size)


@lru_cache(maxsize=1024)
def read_photo(path: Path, max_size: int) -> np.ndarray:
    return load_picture(path, max_size=max_size).bytes


def check_sides(**sides: int) -> None:
    for name, side in sides.items():
        if not isinstance(side, int) or side < 32 or side % 8:
            raise InputError(f"A recipe's {name} is a multiple of 8 from 32, not {side!r}")
