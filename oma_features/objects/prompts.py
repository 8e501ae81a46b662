"""How a user points out the object."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.images import MaskLike, load_mask
from oma_features.core.types import Size

OFF, ON, TOP_LEFT, BOTTOM_RIGHT = range(4)  # SAM's labels.

Clicks = Sequence[Sequence[float]] | Sequence[float] | np.ndarray


@dataclass(frozen=True, eq=False)
class Prompt:
    """The object in one frame, in image pixels: a mask, or else a box, clicks, or both.

    >>> Prompt(box=(120, 80, 400, 360), negative_clicks=[(390, 200)]).points((640, 480))[1].tolist()
    [2, 3, 0]
    """

    mask: MaskLike | None = None
    box: Sequence[float] | np.ndarray | None = None  # x0, y0, x1, y1
    clicks: Clicks = ()  # x, y on the object
    negative_clicks: Clicks = ()  # x, y on what is not the object, such as a finger

    def __post_init__(self) -> None:
        points, _ = self.points()
        if self.mask is None and not len(points):
            raise InputError("The prompt is empty: give a mask, a box or clicks")
        if self.mask is not None and len(points):
            raise InputError("The prompt has a mask and also a box or clicks: give one or the other")

    def read_mask(self, size: Size) -> np.ndarray | None:
        """The mask as (H, W) bool for a frame of this size, or None if the prompt has none."""
        if self.mask is None:
            return None
        mask = load_mask(self.mask, size)
        name = f"The mask {self.mask}" if isinstance(self.mask, str | os.PathLike) else "The mask"
        if not mask.any():
            raise InputError(f"{name} is empty: paint the object white, on black")
        if mask.all():
            raise InputError(f"{name} covers the whole frame: paint only the object white, on black")
        return mask

    def points(self, size: Size | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The box's corners and the clicks (N, 2), and their labels. With a `size`, they must lie in such a frame."""
        corners = as_points(() if self.box is None else self.box, "box", "four numbers x0, y0, x1, y1")
        if self.box is not None and (len(corners) != 2 or (corners[1] <= corners[0]).any()):
            raise InputError(f"The box {self.box} has no area: give x0, y0, x1, y1, with x0 < x1 and y0 < y1")
        on, off = (as_points(clicks, "clicks", "pairs x, y") for clicks in (self.clicks, self.negative_clicks))
        points = np.concatenate([corners, on, off])
        labels = np.repeat([TOP_LEFT, BOTTOM_RIGHT, ON, OFF], [len(corners) // 2] * 2 + [len(on), len(off)])
        for (x, y), label in zip(points, labels, strict=True):
            # Many tools end a box one past its last pixel.
            beyond = 0 if label == BOTTOM_RIGHT else 0.5
            if size and not (-0.5 <= x <= size[0] - beyond and -0.5 <= y <= size[1] - beyond):
                raise InputError(
                    f"The {'click' if label <= ON else 'box corner'} ({x:g}, {y:g}) is outside the "
                    f"{size[0]}×{size[1]} frame: give x and y in pixels, from its top left"
                )
        return points, labels


def as_points(numbers: Clicks, name: str, form: str) -> np.ndarray:
    try:
        values = np.asarray(numbers, float)
        if np.isfinite(values).all() and (values.ndim < 2 or values.shape[1:] == (2,)):
            return values.reshape(-1, 2)
    except (TypeError, ValueError):
        pass
    raise InputError(f"Cannot use {numbers!r} as the prompt's {name}: give {form}")
