"""Refining any matcher's matches, without weights: filter them, align them, and grow more from them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numba
import numpy as np
import torch
from scipy.spatial import cKDTree

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Keypoints, Matches
from oma_features.geometry.alignment import align
from oma_features.geometry.grouping import group_points
from oma_features.geometry.local_affine import filter_matches
from oma_features.geometry.two_view import transformed

MIN_CORRELATION = 0.8
MIN_GROWN_CORRELATION = 0.88  # Higher, since no descriptor vouches for a grown match.
MAX_ERROR_PX = 0.7
GROWTH_REACH_PX = 60.0
SAME_POINT_PX = 2.5
# Planes are sought for pairs with fewer matches than this, or where a larger share of them contradict each other.
FEW_MATCHES, CONTRADICTING_SHARE = 200, 0.05
PLANES, PLANE_MATCHES, PLANE_PX, PLANE_REACH_PX = 4, 10, 3.0, 150.0
MIN_PLANE_CORRELATION = 0.85


class Aligned(NamedTuple):
    """Matches in working pixels."""

    xy0: np.ndarray
    xy1: np.ndarray
    affines: np.ndarray
    correlations: np.ndarray

    def only(self, rows: np.ndarray) -> "Aligned":
        return Aligned(*(column[rows] for column in self))

    def best_first(self) -> "Aligned":
        return self.only(np.argsort(-self.correlations, kind="stable"))

    def one_to_one(self) -> "Aligned":
        """Of the matches that share a point, the first stays."""
        kept = self
        for side in (0, 1):
            kept = kept.only(group_points(kept[side], SAME_POINT_PX) == np.arange(len(kept.xy0)))
        return kept


def joined(parts: Iterable[Aligned]) -> Aligned:
    return Aligned(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def refine(
    matches: Matches | Sequence[Matches],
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
    Several sets of matches are filtered one by one, and then joined. The result is one to one.
    It has `affines`, no `indices`, and the patches' correlations as its scores.
    """
    picture0, picture1 = load_picture(image0, mask0, max_size), load_picture(image1, mask1, max_size)
    sets, found = [matches] if isinstance(matches, Matches) else matches, []
    for each in sets:
        if (each.image_size0, each.image_size1) != (picture0.size, picture1.size):
            sizes = f"{each.image_size0} and {each.image_size1}, not {picture0.size} and {picture1.size}"
            raise InputError(f"The matches are between images of the sizes {sizes}")
        xy0, xy1 = working(each.keypoints0, picture0), working(each.keypoints1, picture1)
        rows, affines = filter_matches(xy0, xy1)
        found.append(aligned(picture0, picture1, xy0[rows], xy1[rows], affines, MIN_CORRELATION))

    growing = keypoints0 is not None and rounds > 0
    spare = working(keypoints0.keypoints, picture0) if keypoints0 is not None else np.empty((0, 2), np.float32)
    every = grown(joined(found), spare, picture0, picture1, rounds).best_first()
    kept, contested = every.one_to_one(), len(every.xy0) * (1 - CONTRADICTING_SHARE)
    if growing and len(kept.xy0) < max(FEW_MATCHES, contested):
        kept = along_planes(kept if sets[1:] else every, spare, picture0, picture1).one_to_one()

    xy0, xy1, affines, scores = kept
    ends = torch.from_numpy(picture0.to_image(xy0)), torch.from_numpy(picture1.to_image(xy1))
    maps = torch.from_numpy(affines * picture1.zoom[:, None] / picture0.zoom)
    refined = Matches(*ends, torch.from_numpy(scores), picture0.size, picture1.size, affines=maps)
    return refined.to(sets[0].scores.device)


def grown(seeds: Aligned, spare: np.ndarray, picture0: Picture, picture1: Picture, rounds: int) -> Aligned:
    found, distances = [seeds], np.full(len(spare), GROWTH_REACH_PX**2, np.float32)
    for _ in range(rounds):
        newest = found[-1]
        rows, guides = closer_guides(spare, distances, newest.xy0)
        affines = newest.affines[guides]
        predicted = newest.xy1[guides] + np.einsum("nij,nj->ni", affines, spare[rows] - newest.xy0[guides])
        found.append(aligned(picture0, picture1, spare[rows], predicted, affines, MIN_GROWN_CORRELATION))
    return joined(found)


def along_planes(matches: Aligned, spare: np.ndarray, picture0: Picture, picture1: Picture) -> Aligned:
    """Let each of the main planes predict the points around it, and put the plane that gains most in front.

    A façade's windows fit several shifted planes, but only the true one fits its doors and lamps as well.
    """
    rest, planes = matches, list[Aligned]()
    while len(planes) < PLANES and (plane := main_plane(rest)) is not None:
        H, own, rest, free = plane[0], rest.only(plane[1]), rest.only(~plane[1]), spare
        for last in (False, True):
            distances = cKDTree(own.xy0).query(free, distance_upper_bound=PLANE_REACH_PX)[0]
            xy0, free = free[(distances > 1) & np.isfinite(distances)], free[np.isinf(distances)]
            xy1 = transformed(xy0, H)
            affines = (H[:2, :2] - xy1[..., None] * H[2, :2]) / (xy0 @ H[2, :2] + H[2, 2])[:, None, None]
            xy1, affines = (np.nan_to_num(each).clip(-1e5, 1e5).astype(np.float32) for each in (xy1, affines))
            own = joined([own, aligned(picture0, picture1, xy0, xy1, affines, MIN_PLANE_CORRELATION)])
            H = H if last or (plane := main_plane(own)) is None else plane[0]
        planes.append(own)
    return joined([*sorted(planes, key=lambda plane: -len(plane.xy0)), rest])


def main_plane(matches: Aligned) -> tuple[np.ndarray, np.ndarray] | None:
    """A homography, and a flag for each match that fits it."""
    if len(matches.xy0) < PLANE_MATCHES:
        return None
    H, fits = cv2.findHomography(matches.xy0, matches.xy1, cv2.USAC_FAST, PLANE_PX, maxIters=300)
    return None if H is None or fits.sum() < PLANE_MATCHES else (H, fits.ravel() > 0)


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
