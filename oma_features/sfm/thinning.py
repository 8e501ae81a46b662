"""Fewer, better points for the mapper, whose time grows with their number long after its accuracy has stopped."""

from collections.abc import Sequence
from dataclasses import replace

import numba
import numpy as np

from oma_features.colmap.database import VerifiedPair
from oma_features.sfm.tracks import track_labels

GRID, PER_CELL = 6, 3
PER_PAIR = 60


def thinned(keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]) -> list[VerifiedPair]:
    """The matches of the longest tracks: a few in each cell of each image, and enough of each pair to keep it."""
    if not pairs:
        return []
    starts, labels = track_labels(keypoints, pairs)
    lengths, images = np.bincount(labels), np.repeat(np.arange(len(keypoints)), np.diff(starts))
    # A track that meets one image twice has joined different points.
    repeats = lengths - np.bincount(np.unique(labels * np.int64(len(keypoints)) + images) // len(keypoints))
    worth = lengths - 4 * repeats
    cells = np.concatenate([*map(cells_of, keypoints)]) + GRID**2 * images
    kept = fill(np.argsort(-worth, kind="stable"), np.cumsum([0, *lengths]), cells[np.argsort(labels, kind="stable")])
    tracks = [labels[starts[pair.image0] + pair.indices[:, 0]] for pair in pairs]
    for own in sorted(tracks, key=len):
        if (lacking := PER_PAIR - kept[own].sum()) > 0:
            spare = own[~kept[own]]
            kept[spare[np.argsort(-worth[spare], kind="stable")[:lacking]]] = True
    return [replace(pair, indices=pair.indices[kept[own]]) for pair, own in zip(pairs, tracks, strict=True)]


def cells_of(xy: np.ndarray) -> np.ndarray:
    """The grid spans the points, which may cover a small object only."""
    if not len(xy):
        return np.empty(0, int)
    return (GRID * (xy - xy.min(0)) / (np.ptp(xy, axis=0) + 1)).astype(int) @ [1, GRID]


@numba.njit(cache=True, nogil=True)
def fill(order: np.ndarray, starts: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Keep each track, in this order, that passes through a cell with room. `cells` lists them track by track."""
    counts, kept = np.zeros(cells.max() + 1, np.int32), np.zeros(len(order), np.bool_)
    for track in order:
        own = cells[starts[track] : starts[track + 1]]
        if len(own) > 1 and counts[own].min() < PER_CELL:
            kept[track] = True
            counts[own] += 1
    return kept
