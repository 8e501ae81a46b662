"""The base class of dense matchers."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from oma_features.zoo.fast import Accelerated
from oma_features.zoo.matchers import ImageMatcher


class Warp(NamedTuple):
    xy: Tensor
    logits: Tensor


class DenseMatcher(ImageMatcher, Accelerated):
    stride: ClassVar[int] = 1


def read_at(maps: Tensor, xy: Tensor, size: Sequence[int], outside: str = "border") -> Tensor:
    """Read maps that tile an image of this height and width at its pixels `xy` (B, 2, h, w)."""
    grid = (2 * xy.permute(0, 2, 3, 1) + 1) / xy.new_tensor([size[1], size[0]]) - 1
    return F.grid_sample(maps, grid, padding_mode=outside, align_corners=False)


def resampled(maps: Tensor, size: Sequence[int], *, extend: bool = False) -> Tensor:
    """Bilinearly. To `extend`, enlarge by a whole factor, and carry slopes on past the outer cells' middles."""
    if not extend:
        return F.interpolate(maps, list(size), mode="bilinear")
    factor = size[0] // maps.shape[2]
    maps = 2 * F.pad(maps, (1,) * 4, mode="replicate") - F.pad(maps, (1,) * 4, mode="reflect")
    return F.interpolate(maps, scale_factor=float(factor), mode="bilinear")[..., factor:-factor, factor:-factor]
