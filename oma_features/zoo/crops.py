"""The part of a picture that a dense matcher looks at."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from oma_features.core.images import Picture

MARGIN = 0.04  # Around the mask's box, as a share of its mean side.


class Foreground(Picture):
    """A picture whose background has no say in the alignment of patches."""

    @cached_property
    def grey(self) -> np.ndarray:
        """The object's shades go on smoothly past its edge: black would add an outline, which slides as it turns."""
        grey = super().grey
        if self.mask is None:
            return grey
        inside = cv2.erode(working_mask(self) // 255, np.ones((3, 3), np.uint8)).astype(np.float32)
        layers, total = np.dstack([grey * inside, inside]), np.zeros((*grey.shape, 2), np.float32)
        for weight, reach in ((1, 5), (1e-2, 11), (1e-4, 31)):
            total += weight * (layers := cv2.blur(layers, (reach, reach)))
        return np.where(inside > 0, grey, total[..., 0] / (total[..., 1] + 1e-9))


def working_mask(picture: Picture) -> np.ndarray:
    """How much of each working pixel the mask covers, of 255."""
    size = np.array(picture.pixels.shape[1::-1])
    return np.full(size[::-1], 255, np.uint8) if picture.mask is None else resized(picture.mask * np.uint8(255), size)


@dataclass(frozen=True, eq=False)
class Crop:
    pixels: np.ndarray  # (h, w, 3), as a `Picture`'s
    mask: np.ndarray  # (h, w) bool
    zoom: np.ndarray  # Image pixels to one of the crop's, along x and y.
    origin: np.ndarray  # Where in the image the crop's first pixel lies.

    def to_image(self, xy: np.ndarray) -> np.ndarray:
        return xy * self.zoom + self.origin

    def from_image(self, xy: np.ndarray) -> np.ndarray:
        return (xy - self.origin) / self.zoom

    def pasted(self, maps: np.ndarray, picture: Picture) -> np.ndarray:
        """Maps (h, w, C) at the image's own size, and zero off its mask."""
        placing = np.column_stack([np.diag(self.zoom), self.origin])
        whole = cv2.warpAffine(maps, placing, picture.size, borderMode=cv2.BORDER_REPLICATE)
        return whole if picture.mask is None else whole * picture.mask[..., None]


def crop_to_mask(picture: Picture, sides: tuple[int, int], stride: int, scale: float = 1.0) -> Crop:
    """The mask's box in whole strides, resized by `scale` as far as the root of its area stays within `sides`."""
    size, mask = np.array(picture.pixels.shape[1::-1]), working_mask(picture)
    box = np.array(cv2.boundingRect(mask) if mask.any() else (0, 0, *size))
    margin = int(MARGIN * box[2:].prod() ** 0.5) + 1
    start, end = np.maximum(box[:2] - margin, 0), np.minimum(box[:2] + box[2:] + margin, size)
    side = (end - start).prod() ** 0.5
    strides = np.rint((end - start) * (scale * side).clip(*sides) / side / stride).astype(int)
    target = stride * strides.clip(4, 4 * sides[1] // stride)
    window, zoom = (slice(start[1], end[1]), slice(start[0], end[0])), (end - start) / target
    pixels, mask = (resized(each[window], target) for each in (picture.pixels, mask))
    origin = picture.to_image(start + (zoom - 1) / 2)
    return Crop(pixels, mask > 127, (zoom * picture.zoom).astype(np.float32), origin.astype(np.float32))


def resized(pixels: np.ndarray, size: np.ndarray) -> np.ndarray:
    shrinks = (size <= pixels.shape[1::-1]).all()
    return cv2.resize(pixels, size.tolist(), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
