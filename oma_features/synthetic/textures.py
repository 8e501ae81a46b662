"""Many textures in one array, each at every halved size, so that a far surface shows no aliasing."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numba
import numpy as np

LEVELS = 7


class Atlas(NamedTuple):
    texels: np.ndarray  # (N, 3) uint8
    layout: np.ndarray  # (textures, LEVELS, 3): the first row in `texels`, the width and the height

    @classmethod
    def of(cls, textures: Sequence[np.ndarray]) -> "Atlas":
        """`textures` are (H, W, 3) floats in [0, 1]."""
        levels = []
        for texture in textures:
            levels.append(cv2.convertScaleAbs(texture, alpha=255))
            for _ in range(LEVELS - 1):
                size = [(side + 1) // 2 for side in levels[-1].shape[1::-1]]
                levels.append(cv2.resize(levels[-1], size, interpolation=cv2.INTER_AREA))
        sizes = np.array([level.shape[1::-1] for level in levels])
        layout = np.column_stack([np.cumsum(sizes.prod(1)) - sizes.prod(1), sizes])
        return cls(np.concatenate([level.reshape(-1, 3) for level in levels]), layout.reshape(-1, LEVELS, 3))


@numba.njit(cache=True, nogil=True, fastmath=True, inline="always")
def read_atlas(atlas: Atlas, texture: int, u: float, v: float, footprint: float) -> tuple[float, float, float]:
    """The colour at (u, v) for a ray that covers `footprint` texels each way. The texture repeats."""
    level = 0
    while footprint > 2 and level < LEVELS - 1:
        level, footprint = level + 1, footprint / 2
    start, width, height = (
        atlas.layout[texture, level, 0],
        atlas.layout[texture, level, 1],
        atlas.layout[texture, level, 2],
    )
    x, y = (u - np.floor(u)) * width + 0.5, (v - np.floor(v)) * height + 0.5
    right, below = int(x), int(y)
    red = green = blue = 0.0
    for row, down in (below - 1, below + 1 - y), (below, y - below):
        for column, across in (right - 1, right + 1 - x), (right, x - right):
            at = start + wrapped(row, height) * width + wrapped(column, width)
            red += down * across * atlas.texels[at, 0]
            green += down * across * atlas.texels[at, 1]
            blue += down * across * atlas.texels[at, 2]
    return red / 255, green / 255, blue / 255


@numba.njit(cache=True, nogil=True, inline="always")
def wrapped(index: int, count: int) -> int:
    return count - 1 if index < 0 else 0 if index >= count else index
