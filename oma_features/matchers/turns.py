"""Pictures that are turned against each other by quarter turns, which learned descriptors do not survive.

A pair whose best keypoints already match is upright. For the others, small copies are tried in all four turns.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from oma_features.core.images import Picture, shrunk
from oma_features.core.orientation import STORED_AXES, stored_size, to_stored, turn_upright
from oma_features.core.types import Features, Matches
from oma_features.geometry.local_affine import filter_matches
from oma_features.matchers.nearest import mutual_neighbours
from oma_features.zoo.extractors import Extractor

TURNS = range(4)  # Anticlockwise quarter turns.
TAGS = (1, 8, 3, 6)  # The same, as EXIF orientations.
KEYPOINTS = 768
SCOUT_SIZE = 512
STILL_PX = 1.5
SURE_SUPPORT = 120  # Less is reached in a wrong turn too, by symmetric façades and by floors.
UPRIGHT_FAVOUR = np.array([2.0, 1, 1, 1])


def turned(picture: Picture, turn: int) -> Picture:
    if not turn:
        return picture
    mask = None if picture.mask is None else turn_upright(picture.mask, TAGS[turn])
    pixels = turn_upright(picture.pixels, TAGS[turn]).copy()
    return Picture(pixels, stored_size(picture.size, TAGS[turn]), mask)


def turned_back(matches: Matches, turn0: int, turn1: int) -> Matches:
    """Matches between turned pictures, in the pictures as they were. They index no keypoints of those."""
    if not (turn0 or turn1):
        return matches
    tags, sizes, like = (TAGS[turn0], TAGS[turn1]), (matches.image_size0, matches.image_size1), matches.keypoints0
    xy0, xy1 = (
        torch.from_numpy(to_stored(xy.cpu().numpy(), size, tag)).to(like)
        for xy, size, tag in zip((matches.keypoints0, matches.keypoints1), sizes, tags, strict=True)
    )
    axes0, axes1 = (like.new_tensor(STORED_AXES[tag]) for tag in tags)
    affines = None if matches.affines is None else axes1 @ matches.affines @ axes0.T
    return Matches(
        xy0, xy1, matches.scores, stored_size(sizes[0], tags[0]), stored_size(sizes[1], tags[1]), None, affines
    )


def scout(extractor: Extractor, picture: Picture, turn: int) -> Features:
    """The features of a small, turned copy."""
    height, width = picture.pixels.shape[:2]
    small = replace(picture, pixels=shrunk(picture.pixels, (width, height), SCOUT_SIZE))
    return extractor.extract(turned(small, turn), max_keypoints=KEYPOINTS)


class Support(NamedTuple):
    """How many of two pictures' best keypoints are mutual neighbours that the matches around them agree with."""

    total: int
    moved: int  # Without those that stay in their place.


def support(features0: Features, features1: Features, max_size: int, exact: bool) -> Support:
    best = features0[:KEYPOINTS], features1[:KEYPOINTS]
    if not all(best):
        return Support(0, 0)
    rows = mutual_neighbours(best[0].descriptors, best[1].descriptors, 1.0, exact)
    xy0, xy1 = (
        (f.keypoints[row] * min(1, max_size / max(f.image_size))).cpu().numpy()
        for f, row in zip(best, rows, strict=True)
    )
    kept = filter_matches(xy0, xy1)[0]
    return Support(len(kept), int((np.linalg.norm(xy0[kept] - xy1[kept], axis=1) > STILL_PX).sum()))


def evidence(scout0: Features, scouts1: Sequence[Features], exact: bool) -> np.ndarray:
    """For each turn of the second picture. Squared, so that one clear pair outweighs many doubtful ones."""
    return np.array([support(scout0, scout1, SCOUT_SIZE, exact).total + 3.0 for scout1 in scouts1]) ** 2
