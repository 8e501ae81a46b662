"""Tying matches to keypoints that may not move, such as those that a finished model refers to."""

import numpy as np
from scipy.spatial import KDTree

from oma_features.core.types import Keypoints, Matches


def anchored(
    matches: Matches, keypoints0: Keypoints, keypoints1: Keypoints, radius_px: float
) -> tuple[np.ndarray, np.ndarray]:
    """One-to-one indices (M, 2) and scores of the matches that have a keypoint within the radius at both ends."""
    ends = (keypoints0.keypoints, matches.keypoints0), (keypoints1.keypoints, matches.keypoints1)
    found = [KDTree(xy.cpu().numpy()).query(end.cpu().numpy(), distance_upper_bound=radius_px) for xy, end in ends]
    gaps, indices = found[0][0] + found[1][0], np.column_stack([found[0][1], found[1][1]])
    rows = np.argsort(gaps, kind="stable")[: np.isfinite(gaps).sum()]
    for side in indices.T:  # Of the matches that share a keypoint, the closest stays.
        rows = rows[np.sort(np.unique(side[rows], return_index=True)[1])]
    return indices[rows], matches.scores.cpu().numpy()[rows]
