"""Finding where in an image a descriptor fits best. The tasks share this, and their choice of model."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import Picture
from oma_features.core.types import Size
from oma_features.matchers.nearest import CHUNK, similarities
from oma_features.zoo.extractors import Descriptor, Field, grid_points
from oma_features.zoo.registry import shared

DescriptorLike = PathLike | Descriptor
AROUND = np.array(
    [(x, y) for y in (0, -1, 1) for x in (0, -1, 1)], np.float32
)  # The middle comes first, and wins ties.


def as_descriptor(model: DescriptorLike, device: str = "auto", **options: Any) -> Descriptor:
    """A model as it is, or else loaded by its name."""
    found = model if isinstance(model, torch.nn.Module) else shared(model, device, **options)
    if not isinstance(found, Descriptor):
        raise InputError(
            f"{model} does not describe points: give a descriptor or an extractor, such as dinov2 or lanet"
        )
    return found


class Search(Field):
    """An image to look for descriptors in: on a grid of `step` working pixels inside its mask, and then more finely."""

    def __init__(self, model: Descriptor, picture: Picture, step: float) -> None:
        super().__init__(model, picture)
        self.step = step * float(picture.zoom.max())
        self.points = points_in(picture, self.step)

    @cached_property
    def descriptors(self) -> Tensor:
        return self.at(self.points)

    def find(self, wanted: Tensor) -> tuple[np.ndarray, Tensor]:
        """The best place (N, 2) for each descriptor (N, D), and the descriptor there."""
        chunks = wanted.split(max(256, CHUNK // len(self.points)))
        nearest = torch.cat([similarities(chunk, self.descriptors)[1] for chunk in chunks])
        xy, found, rows = self.points[nearest.cpu().numpy()], self.descriptors[nearest], np.arange(len(wanted))
        for share in (1 / 2, 1 / 4, 1 / 8):
            tried = xy[:, None] + share * self.step * AROUND
            allowed = self.picture.allows(tried.reshape(-1, 2)).reshape(-1, len(AROUND))
            described = self.at(tried)
            best = np.where(allowed, cosines(described, wanted[:, None]), -np.inf).argmax(1)
            xy, found = tried[rows, best], described[rows, best]
        return xy, found


def points_in(picture: Picture, step: float) -> np.ndarray:
    """The points (N, 2) of a grid that lie inside the picture's mask."""
    xy = grid_points(picture.size, step).reshape(-1, 2)
    return xy[picture.allows(xy)]


def cosines(descriptors0: Tensor, descriptors1: Tensor) -> np.ndarray:
    return (descriptors0 * descriptors1).sum(-1).cpu().numpy()


def as_rows(values: ArrayLike, width: int, name: str) -> np.ndarray:
    """`values` as a checked array (N, width)."""
    try:
        rows = np.array(values.tolist() if isinstance(values, Tensor) else values, float)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be rows of {width} numbers") from error
    if (rows.size and rows.shape[1:] != (width,)) or not np.isfinite(rows).all():
        raise InputError(f"{name} must be rows of {width} finite numbers, not an array of the shape {rows.shape}")
    return rows.reshape(-1, width)


def as_points(values: ArrayLike, size: Size) -> np.ndarray:
    """`values` as points (N, 2), checked to lie in an image of this size."""
    xy = as_rows(values, 2, "The points")
    if len(outside := xy[((xy < -0.5) | (xy > np.array(size) - 0.5)).any(1)]):
        x, y = outside[0]
        raise InputError(f"The point ({x:g}, {y:g}) is outside the {size[0]}×{size[1]} image: give x and y in pixels")
    return xy.astype(np.float32)
