"""Keypoints as kornia's local affine frames, and back. A frame of zeros is an unused slot."""

import torch
from kornia import feature
from torch import Tensor

from oma_features.core.types import Keypoints
from oma_features.detectors.sift import DEFAULT_SCALE
from oma_features.zoo.extractors import Points

REACH = 3  # A frame's radius in keypoint diameters: SIFT's 6 sigma.


def to_frames(xy: Tensor, scales: Tensor | None, orientations: Tensor | None) -> Tensor:
    """Frames (..., 2, 3) for points (..., 2). The first column is the keypoint's direction."""
    sizes = torch.full_like(xy[..., 0], DEFAULT_SCALE)
    sizes = REACH * (sizes if scales is None else scales.where(scales > 0, sizes))
    angles = torch.zeros_like(sizes) if orientations is None else orientations
    x, y = sizes * angles.cos(), sizes * angles.sin()
    return torch.stack([torch.stack([x, y], -1), torch.stack([-y, x], -1), xy], -1)


def to_points(frames: Tensor, scores: Tensor | None = None) -> Points:
    """What is left of frames (B, N, 2, 3) without their affine shape. kornia's angles run the other way round."""
    scales, angles = feature.get_laf_scale(frames)[..., 0, 0] / REACH, -feature.get_laf_orientation(frames)[..., 0]
    return Points(frames[..., 2], scores, scales, angles.deg2rad())


def to_keypoints(frames: Tensor, size: tuple[int, int]) -> Keypoints:
    """Frames (N, 2, 3) of one image, in their order."""
    xy, _, scales, orientations = (None if each is None else each[0] for each in to_points(frames[None]))
    assert xy is not None
    return Keypoints(xy, xy.new_ones(len(xy)), size, scales, orientations)
