"""Copies of a picture as if from further round, for pairs that are too far apart to match as they are.

A wall seen from the side looks squeezed along x. A floor seen from two sides looks the same in both pictures once
each is squeezed along x, which undoes its foreshortening, and one is rotated.
"""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch

from oma_features.core.images import Picture
from oma_features.core.types import Matches, Size

SQUEEZE = 0.57


class Tilt(NamedTuple):
    squeeze: float = 1.0
    rotation_deg: float = 0.0

    def frame(self, picture: Picture) -> tuple[np.ndarray, Size]:
        """The map (2, 3) from the picture's working pixels to those of its tilted copy, and that copy's size."""
        height, width = picture.pixels.shape[:2]
        ratio = max(1, round(width * self.squeeze)) / width
        linear = cv2.getRotationMatrix2D((0, 0), self.rotation_deg, 1)[:, :2] * [ratio, 1]
        corners = (np.array([[0, 0], [width, 0], [0, height], [width, height]]) - 0.5) @ linear.T
        sides = np.ceil(np.ptp(corners, axis=0) - 1e-6).astype(int).tolist()
        return np.column_stack([linear, -corners.min(0) - 0.5]), (sides[0], sides[1])

    def of(self, picture: Picture) -> Picture:
        """The tilted copy, masked to what the picture shows."""
        (matrix, size), working = self.frame(picture), picture.pixels.shape[1::-1]
        mask: np.ndarray = np.ones(working[::-1], np.uint8) if picture.mask is None else picture.mask.astype(np.uint8)
        mask = cv2.resize(mask, working, interpolation=cv2.INTER_NEAREST_EXACT)
        smooth = cv2.GaussianBlur(picture.pixels, (5, 1), 0.45 / self.squeeze)  # Against aliasing.
        pixels = cv2.warpAffine(smooth, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        return Picture(pixels, size, cv2.warpAffine(mask, matrix, size, flags=cv2.INTER_NEAREST) > 0)

    def back(self, xy: torch.Tensor, picture: Picture) -> torch.Tensor:
        """Points of the tilted copy in the picture's own pixels. Without a tilt, they are there already."""
        if self == UPRIGHT:
            return xy
        inverse = cv2.invertAffineTransform(self.frame(picture)[0])
        return torch.from_numpy(picture.to_image(xy.cpu().numpy() @ inverse[:, :2].T + inverse[:, 2])).to(xy)


UPRIGHT, SQUEEZED = Tilt(), Tilt(SQUEEZE)
WALLS = [(UPRIGHT, SQUEEZED), (SQUEEZED, UPRIGHT)]
FLOORS = [(SQUEEZED, Tilt(SQUEEZE, float(degrees))) for degrees in range(0, 360, 45)]


def tilted_back(matches: Matches, tilts: tuple[Tilt, Tilt], picture0: Picture, picture1: Picture) -> Matches:
    xy0, xy1 = tilts[0].back(matches.keypoints0, picture0), tilts[1].back(matches.keypoints1, picture1)
    return replace(
        matches, keypoints0=xy0, keypoints1=xy1, image_size0=picture0.size, image_size1=picture1.size, indices=None
    )
