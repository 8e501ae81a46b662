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
SPACING_PX = 6
EDGE_PX = 2  # Anchors keep this far from the mask's edge.
ROUND_TRIP_PX = 1.5
MAX_CORRECTION_PX = 1.5
MIN_CORRELATION = 0.85
MAX_ERROR_PX = 0.3  # A patch that promises less is no better than the network.
EVEN_ODDS_PX = 2.2  # The typical error at a certainty of one half. It falls with the root of the odds.
MIN_MATCHES = 8
ENOUGH_MATCHES = 120  # Past these, only matches that promise to be within a working pixel are kept.


class Field(NamedTuple):
    """One direction's warp."""

    picture: Picture
    crop: Crop
    partner: Crop
    maps: np.ndarray  # (3, h, w) for each pixel of `crop`: its place in `partner`, and the certainty

    def at(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For points (N, 2) of the image: their places in the other image, and the certainties."""
        where = self.crop.from_image(xy).T[::-1]
        x, y, certainty = (map_coordinates(each, where, order=1, mode="nearest") for each in self.maps)
        return self.partner.to_image(np.column_stack([x, y])), certainty

    def affines(self, xy: np.ndarray) -> np.ndarray:
        steps = np.diag(3 * self.crop.zoom)
        return np.stack([(self.at(xy + step)[0] - self.at(xy - step)[0]) / (2 * step.sum()) for step in steps], 2)

    def whole(self) -> np.ndarray:
        """(H, W, 3): the image's flow and certainty."""
        places = np.indices(self.crop.mask.shape, np.float32)[::-1].transpose(1, 2, 0)
        flow = self.partner.to_image(self.maps[:2].transpose(1, 2, 0)) - self.crop.to_image(places)
        return self.crop.pasted(np.dstack([flow, self.maps[2]]), self.picture)


class Followed(NamedTuple):
    """Some of an image's points, found in another."""

    rows: np.ndarray
    ends: np.ndarray
    affines: np.ndarray
    errors: np.ndarray  # About how far off each end may be, in its image's pixels.
    aligned: np.ndarray  # Whether its patch confirmed and sharpened it.

    def only(self, kept: np.ndarray) -> "Followed":
        return Followed(*(column[kept] for column in self))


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
    """Each image's anchors, carried to the other. A score is 1 / (1 + the expected error), and the best come first."""
    there, back = (
        follow(fields[0], fields[1], anchors[0], threshold),
        follow(fields[1], fields[0], anchors[1], threshold),
    )
    columns = [
        (anchors[0][there.rows], back.ends),
        (there.ends, anchors[1][back.rows]),
        (there.errors / fields[1].picture.zoom.mean(), back.errors / fields[0].picture.zoom.mean()),
        (there.affines, np.linalg.inv(back.affines)),
    ]
    xy0, xy1, errors, affines = (torch.from_numpy(np.concatenate(column, dtype=np.float32)) for column in columns)
    matches = Matches(xy0, xy1, 1 / (1 + errors), fields[0].picture.size, fields[1].picture.size, affines=affines)
    count = max(ENOUGH_MATCHES, int((errors < 1).sum())) if len(errors) >= MIN_MATCHES else 0
    return matches[errors.argsort(stable=True)[:count]]


def follow(field: Field, back: Field, starts: np.ndarray, threshold: float) -> Followed:
    """The points whose warp is certain and leads back, and ends inside the other mask."""
    own, other = field.picture, back.picture
    ends, certainty = field.at(starts)
    returned, certainty_back = back.at(ends)
    certainty, affines = np.minimum(certainty, certainty_back), field.affines(starts)
    closed = np.linalg.norm((returned - starts) / field.crop.zoom, axis=1) < ROUND_TRIP_PX
    rows = np.flatnonzero(closed & (certainty > threshold) & (np.linalg.det(affines) > 0) & own.allows(starts))
    pixel = back.crop.zoom.mean()
    guess = Followed(
        rows, ends[rows], affines[rows], pixel * expected_error(certainty[rows]), np.zeros(len(rows), bool)
    )
    return sharpened(guess, starts, own, other, MAX_CORRECTION_PX * pixel)


def expected_error(certainty: np.ndarray) -> np.ndarray:
    """In the crops' pixels."""
    return EVEN_ODDS_PX * np.sqrt((1.005 - certainty) / (certainty + 1e-3))


def sharpened(guess: Followed, starts: np.ndarray, own: Picture, other: Picture, reach: float) -> Followed:
    """Move the ends whose patches align within `reach`, and drop those outside the mask."""
    scaling = other.zoom[:, None] / own.zoom
    start, end = own.to_working(starts[guess.rows]), other.to_working(guess.ends)
    ends, affines, correlations, errors = align(own.grey, other.grey, start, end, guess.affines / scaling)
    ends, affines = other.to_image(ends), affines * scaling
    aligned = (np.linalg.norm(ends - guess.ends, axis=1) < reach) & (correlations > MIN_CORRELATION)
    aligned &= errors < MAX_ERROR_PX
    errors = errors * (1 + errors) * other.zoom.mean()
    share = (aligned * guess.errors**2 / (guess.errors**2 + errors**2)).astype(np.float32)
    found = Followed(
        guess.rows,
        guess.ends + share[:, None] * (ends - guess.ends),
        np.where(aligned[:, None, None], affines, guess.affines),
        guess.errors * np.sqrt(1 - share),
        aligned,
    )
    return found.only(other.allows(found.ends))
