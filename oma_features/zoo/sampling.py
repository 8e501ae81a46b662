"""From a dense matcher's two warps to matches that are certain, spread evenly and sub-pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.ndimage import map_coordinates

from oma_features.core.images import Picture
from oma_features.core.types import Matches
from oma_features.geometry.alignment import align
from oma_features.zoo.crops import Crop

# In pixels of the crops.
SPACING_PX = 7
EDGE_PX = 2  # Anchors keep this far from the mask's edge, where an outline would pass for a corner.
ROUND_TRIP_PX = 1.5
MAX_CORRECTION_PX = 1.5
MIN_CORRELATION = 0.85
MAX_ERROR_PX = 0.5
ENOUGH_ALIGNED = 10**6
MIN_MATCHES = 8


class Field(NamedTuple):
    """One direction's warp."""

    picture: Picture
    crop: Crop
    partner: Crop
    maps: np.ndarray  # (h, w, 3) for each pixel of `crop`: its place in `partner`, and the certainty

    def at(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For points (N, 2) of the image: their places in the other image, and the certainties."""
        where = self.crop.from_image(xy).T[::-1]
        read = np.stack([map_coordinates(self.maps[..., i], where, order=1, mode="nearest") for i in range(3)], 1)
        return self.partner.to_image(read[:, :2]), read[:, 2]

    def affines(self, xy: np.ndarray) -> np.ndarray:
        steps = np.diag(3 * self.crop.zoom)
        return np.stack([(self.at(xy + step)[0] - self.at(xy - step)[0]) / (2 * step.sum()) for step in steps], 2)

    def whole(self) -> np.ndarray:
        """(H, W, 3): the image's flow and certainty."""
        places = np.moveaxis(np.indices(self.maps.shape[:2], np.float32)[::-1], 0, 2)
        flow = self.partner.to_image(self.maps[..., :2]) - self.crop.to_image(places)
        return self.crop.pasted(np.dstack([flow, self.maps[..., 2]]), self.picture)


def anchors_of(picture: Picture, crop: Crop) -> np.ndarray:
    """Points (N, 2) of the image all over its mask: the best corners, however faint, that keep their distance."""
    zoom = crop.zoom / picture.zoom
    start = np.maximum(0, picture.to_working(crop.origin) - (zoom - 1) / 2).round().astype(int)
    size = np.rint(zoom * crop.mask.shape[::-1]).astype(int)
    grey = picture.grey[start[1] : start[1] + size[1], start[0] : start[0] + size[0]]
    mask = cv2.erode(crop.mask.view(np.uint8), np.ones((2 * EDGE_PX + 1,) * 2, np.uint8))
    mask = cv2.resize(mask, grey.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    corners = cv2.goodFeaturesToTrack(grey, 0, 1e-6, SPACING_PX * float(zoom.mean()), mask=mask, blockSize=5)
    return picture.to_image(np.empty((0, 2)) if corners is None else corners[:, 0] + start).astype(np.float32)


def sample_matches(fields: Sequence[Field], anchors: Sequence[np.ndarray], threshold: float) -> Matches:
    """Each image's anchors, carried to the other. The most precise come first."""
    xy0, xy1, affines, scores = follow(fields[0], fields[1], anchors[0], threshold)
    starts, ends, inverses, others = follow(fields[1], fields[0], anchors[1], threshold)
    columns = (xy0, ends), (xy1, starts), (scores, others), (affines, np.linalg.inv(inverses))
    xy0, xy1, scores, affines = (np.concatenate(column, dtype=np.float32) for column in columns)
    rows = np.argsort(-scores, kind="stable")
    if (scores > 1).sum() >= ENOUGH_ALIGNED:
        rows = rows[scores[rows] > 1]
    rows = rows[: 0 if len(rows) < MIN_MATCHES else None]
    tensors = [torch.from_numpy(column[rows]) for column in (xy0, xy1, scores, affines)]
    return Matches(*tensors[:3], fields[0].picture.size, fields[1].picture.size, affines=tensors[3])


def follow(field: Field, back: Field, starts: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
    """The points whose warp is certain and leads back, with their ends, affine maps and scores."""
    own, other = field.picture, back.picture
    ends, certainty = field.at(starts)
    returned, certainty_back = back.at(ends)
    certainty, affines = np.minimum(certainty, certainty_back), field.affines(starts)
    closed = np.linalg.norm((returned - starts) / field.crop.zoom, axis=1) < ROUND_TRIP_PX
    kept = closed & (certainty > threshold) & (np.linalg.det(affines) > 0)
    starts, ends, affines, certainty = starts[kept], ends[kept], affines[kept], certainty[kept]

    scaling = other.zoom[:, None] / own.zoom
    found, maps, correlations, errors = align(
        own.grey, other.grey, own.to_working(starts), other.to_working(ends), affines / scaling
    )
    found = other.to_image(found)
    near = np.linalg.norm((found - ends) / back.crop.zoom, axis=1) < MAX_CORRECTION_PX
    aligned = near & (correlations > MIN_CORRELATION) & (errors < MAX_ERROR_PX)
    ends[aligned], affines[aligned] = found[aligned], maps[aligned] * scaling
    kept = own.allows(starts) & other.allows(ends)
    return starts[kept], ends[kept], affines[kept], (certainty + aligned)[kept]
