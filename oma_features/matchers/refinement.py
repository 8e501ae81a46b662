"""Refining any matcher's matches, without weights: filter them, align them, and grow more from them."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Keypoints, Matches
from oma_features.geometry.alignment import align
from oma_features.geometry.local_affine import filter_matches

MIN_CORRELATION = 0.8
MIN_GROWN_CORRELATION = 0.88  # Higher, since no descriptor vouches for a grown match.
MAX_ERROR_PX = 0.7
GROWTH_REACH_PX = 60.0


class Aligned(NamedTuple):
    """Matches in working pixels."""

    xy0: np.ndarray
    xy1: np.ndarray
    affines: np.ndarray
    correlations: np.ndarray


def refine(
    matches: Matches,
    image0: ImageLike,
    image1: ImageLike,
    keypoints0: Keypoints | None = None,
    *,
    mask0: MaskLike | None = None,
    mask1: MaskLike | None = None,
    rounds: int = 4,
    max_size: int | None = MAX_SIZE,
) -> Matches:
    """Keep the matches that agree with their neighbours and whose patches align, with sub-pixel ends in image 1.

    For `rounds` rounds, the unmatched `keypoints0` are then predicted from the nearest match and aligned too.
    The result has `affines`, no `indices`, and the patches' correlations as its scores.
    """
    picture0, picture1 = load_picture(image0, mask0, max_size), load_picture(image1, mask1, max_size)
    if (matches.image_size0, matches.image_size1) != (picture0.size, picture1.size):
        sizes = f"{matches.image_size0} and {matches.image_size1}, not {picture0.size} and {picture1.size}"
        raise InputError(f"The matches are between images of the sizes {sizes}")
    xy0, xy1 = working(matches.keypoints0, picture0), working(matches.keypoints1, picture1)
    rows, affines = filter_matches(xy0, xy1)
    found = [aligned(picture0, picture1, xy0[rows], xy1[rows], affines, MIN_CORRELATION)]

    if keypoints0 is not None:
        spare = working(keypoints0.keypoints, picture0)
        distances = np.full(len(spare), GROWTH_REACH_PX**2, np.float32)
        for _ in range(rounds):
            newest = found[-1]
            rows, guides = closer_guides(spare, distances, newest.xy0)
            affines = newest.affines[guides]
            predicted = newest.xy1[guides] + np.einsum("nij,nj->ni", affines, spare[rows] - newest.xy0[guides])
            found.append(aligned(picture0, picture1, spare[rows], predicted, affines, MIN_GROWN_CORRELATION))

    xy0, xy1, affines, scores = (np.concatenate(column) for column in zip(*found, strict=True))
    ends = torch.from_numpy(picture0.to_image(xy0)), torch.from_numpy(picture1.to_image(xy1))
    maps = torch.from_numpy(affines * picture1.zoom[:, None] / picture0.zoom)
    refined = Matches(*ends, torch.from_numpy(scores), picture0.size, picture1.size, affines=maps)
    return refined.to(matches.scores.device)


def working(xy: torch.Tensor, picture: Picture) -> np.ndarray:
    return picture.to_working(xy.detach().float().cpu().numpy())


def aligned(
    picture0: Picture, picture1: Picture, xy0: np.ndarray, xy1: np.ndarray, affines: np.ndarray, least: float
) -> Aligned:
    xy1, affines, correlations, errors = align(picture0.grey, picture1.grey, xy0, xy1, affines)
    kept = np.flatnonzero((correlations > least) & (errors < MAX_ERROR_PX))
    kept = kept[picture0.allows(picture0.to_image(xy0[kept])) & picture1.allows(picture1.to_image(xy1[kept]))]
    return Aligned(xy0[kept], xy1[kept], affines[kept], correlations[kept])


@numba.njit(cache=True, nogil=True, fastmath=True)
def closer_guides(points: np.ndarray, distances: np.ndarray, matched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The unmatched points that a new match is closer to than any before, and that match's row for each.

    `distances` holds each point's squared distance to its nearest match so far, and is updated.
    """
    x, y = points[:, 0].copy(), points[:, 1].copy()
    guides = np.full(len(points), -1, np.int32)
    for j in range(len(matched)):
        mx, my = matched[j, 0], matched[j, 1]
        for i in range(len(points)):
            distance = (x[i] - mx) ** 2 + (y[i] - my) ** 2
            guides[i] = j if distance < distances[i] else guides[i]
            distances[i] = min(distance, distances[i])
    rows = np.flatnonzero((guides >= 0) & (distances > 1))
    return rows, guides[rows]
