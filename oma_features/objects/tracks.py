"""A scan's sightings as tracks: each a star of one anchor, and the places where other frames see it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.colmap.cameras import View
from oma_features.colmap.database import VerifiedPair
from oma_features.geometry.two_view import estimate
from oma_features.objects.cutouts import Cutout
from oma_features.objects.keyframes import Sighting
from oma_features.sfm.tracks import Tracks

MAPPED_ANCHORS = 100  # Of each link. COLMAP only has to get the poses roughly right.


def part_of(seen: Sighting, rows: np.ndarray) -> Sighting:
    return replace(seen, rows=seen.rows[rows], xy=seen.xy[rows], errors=seen.errors[rows], aligned=seen.aligned[rows])


def trusted(links: Sequence[Sighting]) -> list[Sighting]:
    """Those found by following the video and, where it breaks off, the loop closures that join the pieces."""
    pieces = DisjointSet({frame for link in links for frame in (link.host, link.frame)})
    ranked = sorted(links, key=lambda link: (link.loop, -link.aligned.sum(), -len(link.rows)))
    kept = {frozenset([a.host, a.frame]) for a in ranked if pieces.merge(a.host, a.frame) or not a.loop}
    return [link for link in links if frozenset([link.host, link.frame]) in kept]


def thinned(links: Sequence[Sighting]) -> list[Sighting]:
    """Only each host's anchors that are seen most often and most exactly."""
    merits: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(1 + max(link.rows.max() for link in links)))
    for link in links:
        merits[link.host][link.rows] += 1 / (0.5 + link.errors)
    ranks = {host: (-merit).argsort().argsort() for host, merit in merits.items()}
    return [part_of(link, ranks[link.host][link.rows].argsort()[:MAPPED_ANCHORS]) for link in links]


def star_tracks(
    keyframes: Mapping[int, Cutout], links: Sequence[Sighting], views: Mapping[int, View], zoom: float, seed: int
) -> Tracks:
    keypoints, matches = numbered(keyframes, links, list(keyframes))
    pairs, ordered = [], [views[frame] for frame in keyframes]
    for (i, j), indices in matches.items():
        ends = ordered[i].undistorted(keypoints[i][indices[:, 0]]), ordered[j].undistorted(keypoints[j][indices[:, 1]])
        found = estimate(
            "essential", *ends, (ordered[i].K, ordered[j].K), 2 * zoom, seed=seed, rounds=100, min_rounds=20
        )
        if found.F is not None:
            pairs.append(VerifiedPair(i, j, indices[found.inliers.numpy()], found.F))
    return Tracks(keypoints, [], pairs, zoom)


def numbered(
    keyframes: Mapping[int, Cutout], sightings: Sequence[Sighting], frames: Sequence[int]
) -> tuple[list[np.ndarray], dict[tuple[int, int], np.ndarray]]:
    """Keypoints for `frames`, a keyframe's own anchors first, and the matches by positions in `frames`."""
    index, nothing = {frame: i for i, frame in enumerate(frames)}, np.empty((0, 2), np.float32)
    keypoints = [keyframes[f].crop.to_image(keyframes[f].anchors) if f in keyframes else nothing for f in frames]
    matches = defaultdict(list)
    for seen in sightings:
        i, j = index[seen.host], index[seen.frame]
        rows = np.column_stack([seen.rows, len(keypoints[j]) + np.arange(len(seen.rows))])
        matches[min(i, j), max(i, j)].append(rows if i < j else rows[:, ::-1])
        keypoints[j] = np.vstack([keypoints[j], seen.xy])
    return keypoints, {pair: np.vstack(rows) for pair, rows in matches.items()}
