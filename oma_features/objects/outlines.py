"""Masks as levels: maps that are positive on the object, and can be warped and moved onto the picture's edges.

All work is done on a square that a window of the frame is resized to, so its cost does not grow with the frame.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from oma_features.core.images import Picture
from oma_features.core.types import Size

SURE = 8.0  # The level well inside the object. Its negative is the level well outside.
MARGIN = 0.15
MAX_STRETCH = 2.0  # SAM 2 learned from wide frames squeezed into squares.
MIN_WINDOW_PX = 96
SPECK = 0.002  # Islands and holes under this share of the object's area are noise.


class Window(NamedTuple):
    """A part of a picture's working pixels. `right` and `bottom` are one past its end."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def whole(cls, picture: Picture) -> Self:
        return cls(0, 0, *picture.pixels.shape[1::-1])

    @classmethod
    def around(cls, xy: np.ndarray, picture: Picture, margin: float = MARGIN) -> Self:
        """The points with a margin, as a share of their extent, moved to lie inside the picture."""
        extent, limit = np.ptp(xy, axis=0), np.array(cls.whole(picture).size)
        sides = extent + 2 * margin * extent.max()
        sides = np.minimum(np.ceil(sides.clip(max(MIN_WINDOW_PX, sides.max() / MAX_STRETCH))), limit)
        start = np.rint(xy.min(0) + 0.5 + (extent - sides) / 2).clip(0, limit - sides)
        return cls(*map(int, (*start, *start + sides)))

    @property
    def size(self) -> Size:
        return self.right - self.left, self.bottom - self.top

    @property
    def area(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.bottom, self.left : self.right]

    def square(self, values: np.ndarray, side: int) -> np.ndarray:
        return resized(values[self.area], (side, side))

    def to_square(self, xy: np.ndarray, side: int) -> np.ndarray:
        return (xy - self[:2] + 0.5) * side / self.size - 0.5

    def from_square(self, xy: np.ndarray, side: int) -> np.ndarray:
        return (xy + 0.5) * self.size / side - 0.5 + self[:2]


class Outline(NamedTuple):
    """The object in one frame, as seen through a window."""

    window: Window
    pixels: np.ndarray  # (S, S, 3) uint8
    levels: np.ndarray  # (S, S) float32

    @classmethod
    def of(cls, mask: np.ndarray, picture: Picture, window: Window, side: int) -> Self:
        """From a mask at the image's full size."""
        shares = window.square(resized(mask.astype(np.float32), Window.whole(picture).size), side).clip(0, 1)
        return cls(window, window.square(picture.bytes, side), SURE * (2 * shares - 1))

    def mask(self, picture: Picture) -> np.ndarray:
        """(H, W) bool, at the image's full size."""
        corners = np.rint(np.reshape(self.window, (2, 2)) * picture.zoom)
        window, mask = Window(*map(int, corners.flat)), np.zeros(picture.size[::-1], bool)
        mask[window.area] = resized(self.levels, window.size) > 0
        return mask

    @property
    def corners(self) -> np.ndarray:
        """Of the object's bounding box, in working pixels."""
        return self.window.from_square(corners_of(self.levels > 0), len(self.levels))

    def is_cut(self, picture: Picture) -> bool:
        """Whether the object reaches a side of the window that is not the picture's own."""
        sides = self.levels[:, 0], self.levels[0], self.levels[:, -1], self.levels[-1]
        inner = np.not_equal(self.window, Window.whole(picture))
        return bool((inner & (np.max(sides, axis=1) > 0)).any())

    def levels_in(self, window: Window, side: int) -> np.ndarray:
        """The levels as another window shows them."""
        origin, step = self.window.to_square(window.from_square(np.array([[0, 0], [1, 1]]), side), len(self.levels))
        to_own, flags = np.column_stack([np.diag(step - origin), origin]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(self.levels, to_own, (side, side), flags=flags, borderValue=(-SURE,))


def corners_of(mask: np.ndarray) -> np.ndarray:
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return np.array([[left, top], [left + width - 1, top + height - 1]])


def resized(values: np.ndarray, size: Size) -> np.ndarray:
    shrinks = size[0] * size[1] < values.shape[0] * values.shape[1] / 2
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


def carried(old: Outline, pixels: np.ndarray) -> tuple[Outline, float]:
    """The outline in a later frame's `pixels`, through the same window, and its doubtful area over the object's.

    Optical flow decides where it explains the new frame, and colour elsewhere.
    """
    solver: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    solver.setFinestScale(1)
    solver.setPatchSize(6)  # Small patches drag less of the background along.
    solver.setPatchStride(2)
    solver.setVariationalRefinementIterations(3)
    flow = solver.calc(*(cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (pixels, old.pixels)), None)
    expected, moved = (
        cv2.remap(each, flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, borderMode=cv2.BORDER_REPLICATE)
        for each in (old.pixels, old.levels.clip(-4, 4))
    )
    explained = np.maximum.reduce(cv2.split(cv2.blur(cv2.absdiff(expected, pixels), (3, 3)))) < 18
    by_colour = cv2.GaussianBlur(colour_odds(old.pixels, old.levels, pixels), (0, 0), 1.2)
    levels = cv2.GaussianBlur(np.where(explained, moved, 0.15 * moved), (0, 0), 1.5) + 0.9 * by_colour
    doubtful = (np.abs(levels) < 1.5) | ((levels > 0) != (moved > 0))
    new = Outline(old.window, pixels, snapped(pixels, levels))
    area = min(np.count_nonzero(new.levels > 0), levels.size / 4)  # A bulky object's outline matters no less.
    return new, doubtful.sum() / area if area else np.inf


def sharpened(pixels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """SAM's coarse logits as levels. Colours settle what they leave in doubt, such as the gaps between fingers."""
    levels = resized(logits, (len(pixels), len(pixels))) + 0.2  # SAM's outlines lie a little inside the true ones.
    return snapped(pixels, levels + 0.5 * colour_odds(pixels, levels, pixels).clip(-3, 3))


def colour_odds(known: np.ndarray, levels: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """How much more often each pixel's colour is on the object than off it in the `known` picture, as a logarithm."""
    colours = colour_numbers(known)
    on, off = (np.bincount(colours[side], minlength=32**3) + 2 for side in (levels > 2, levels < -2))
    return np.log(on / off, dtype=np.float32).clip(-5, 5)[colour_numbers(pixels)]


def colour_numbers(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split((pixels >> 3).astype(np.uint16))
    return red << 10 | green << 5 | blue


def snapped(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Push each pixel beside the outline to the side whose colour, close by, it is more like."""
    colours, means = pixels.astype(np.float32), []
    for side in (levels > 0, levels <= 0):
        weights = cv2.erode(side.view(np.uint8), np.ones((3, 3))) + np.float32(1e-3) * side + np.float32(1e-6)
        means.append(cv2.blur(colours * weights[..., None], (5, 5)) / cv2.blur(weights, (5, 5))[..., None])
    step, dot = means[0] - means[1], partial(np.einsum, "ijk,ijk->ij")
    along = dot(colours - (means[0] + means[1]) / 2, step) / (dot(step, step) + 300)  # Faint steps count for little.
    return without_specks(levels.clip(-SURE, SURE) + 4 * along.clip(-0.5, 0.5))


def without_specks(levels: np.ndarray) -> np.ndarray:
    smallest = SPECK * np.count_nonzero(levels > 0)
    for sign in (1, -1):
        _, labels, facts, _ = cv2.connectedComponentsWithStats((sign * levels > 0).view(np.uint8))
        levels = np.where((facts[:, cv2.CC_STAT_AREA] < smallest)[labels] & (labels > 0), -levels, levels)
    return levels
