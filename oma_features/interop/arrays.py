"""Results as NumPy arrays, and other programs' arrays as results."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.types import Features, Flow, Keypoints, Matches, Rows, Size
from oma_features.zoo.extractors import with_descriptors


def to_numpy(result: Rows | Flow) -> dict[str, np.ndarray]:
    """Copies of the tensors of `Keypoints`, `Features`, `Matches` or `Flow`, by their names."""
    return {name: t.numpy(force=True).copy() for name, t in vars(result).items() if isinstance(t, Tensor)}


def keypoints_from_numpy(
    xy: ArrayLike,
    image_size: Size,
    scores: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    orientations: ArrayLike | None = None,
) -> Keypoints:
    """Points (N, 2) of an image of this width and height. They keep their order, so that indices stay true."""
    points = as_points(xy, image_size)
    sizes, angles = (
        None if values is None else as_rows(values, name, len(points))
        for name, values in (("scales", scales), ("orientations", orientations))
    )
    weights = torch.ones(len(points)) if scores is None else as_rows(scores, "scores", len(points))
    return Keypoints(points, weights, (int(image_size[0]), int(image_size[1])), sizes, angles)


def features_from_numpy(keypoints: Keypoints, descriptors: ArrayLike, checkpoint: str) -> Features:
    """Descriptors (N, D), scaled to unit length. Only features that name the same `checkpoint` can be matched."""
    return with_descriptors(keypoints, F.normalize(as_rows(descriptors, "descriptors", len(keypoints), 2)), checkpoint)


def matches_from_numpy(
    xy0: ArrayLike, xy1: ArrayLike, image_size0: Size, image_size1: Size, scores: ArrayLike | None = None
) -> Matches:
    """The two ends (M, 2) of each match, and each image's width and height."""
    first, second = keypoints_from_numpy(xy0, image_size0, scores), keypoints_from_numpy(xy1, image_size1)
    if len(first) != len(second):
        raise InputError(
            f"There are {len(first)} points in image 0 and {len(second)} in image 1: give both ends of each"
        )
    return Matches(first.keypoints, second.keypoints, first.scores, first.image_size, second.image_size)


def as_points(xy: ArrayLike, size: Size) -> Tensor:
    points = np.array(xy, np.float32)
    points = points.reshape(-1, 2) if points.size == 0 or points.shape[1:] == (1, 2) else points  # As OpenCV has them.
    if points.shape[1:] != (2,) or len(size) != 2 or not ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all():
        raise InputError(f"Keypoints must be rows (x, y) inside the image, whose width and height are given as {size}")
    return torch.from_numpy(points)


def as_rows(values: ArrayLike, name: str, count: int, axes: int = 1) -> Tensor:
    rows = np.array(values, np.float32)
    if rows.ndim != axes or len(rows) != count or not np.isfinite(rows).all():
        raise InputError(f"The {name} have the shape {rows.shape}: give finite ones, a row for each of {count} points")
    return torch.from_numpy(rows)
