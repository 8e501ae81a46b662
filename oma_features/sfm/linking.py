"""Starting models from the pairs' own poses, where COLMAP's mappers find too few points in three images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.colmap.building import posed_model
from oma_features.colmap.cameras import View
from oma_features.colmap.database import VerifiedPair
from oma_features.colmap.mapping import Reconstruction, agreement
from oma_features.geometry.pose_graph import Link, solve_pose_graph
from oma_features.geometry.two_view import estimate
from oma_features.sfm.tracks import Tracks

THRESHOLD_PX = 2.0
LINKS_AN_IMAGE = 10
ROUGHNESS, FITTING_SHARE = 5, 0.8


class Linked(NamedTuple):
    models: list[Reconstruction]  # With rough poses, and no points.
    pairs: list[VerifiedPair]  # Those that agree with them.
    hinges: list[int]  # As in `Part`.


def link_pairs(tracks: Tracks, views: Sequence[View], seed: int) -> Linked:
    pairs = {link: pair for pair in strongest(tracks.pairs, len(views)) if (link := link_of(pair, tracks, views, seed))}
    parts = solve_pose_graph(list(pairs))
    models = [posed_model(views, part.poses, tracks.keypoints) for part in parts]
    linked = {pairs[link] for part in parts for link in part.links}
    # A pair that shows little may have got a wrong pose of its own, and still fit that of the others.
    fitting = agreement(models, tracks.pairs, ROUGHNESS * tracks.zoom) > FITTING_SHARE
    kept = [pair for pair, fits in zip(tracks.pairs, fitting, strict=True) if fits or pair in linked]
    return Linked(models, kept, [image for part in parts for image in part.hinges])


def strongest(pairs: Sequence[VerifiedPair], images: int) -> Iterator[VerifiedPair]:
    """Each image's best few, and those that connect parts."""
    parts, counts = DisjointSet(range(images)), np.zeros(images)
    for pair in sorted(pairs, key=lambda pair: -len(pair.indices)):
        ends = [pair.image0, pair.image1]
        if parts.merge(*ends) or counts[ends].min() < LINKS_AN_IMAGE:
            counts[ends] += 1
            yield pair


def link_of(pair: VerifiedPair, tracks: Tracks, views: Sequence[View], seed: int) -> Link | None:
    images = pair.image0, pair.image1
    rays = np.array([views[i].rays(tracks.keypoints[i][rows]) for i, rows in zip(images, pair.indices.T, strict=True)])
    rays = rays[:, np.isfinite(rays).all((0, 2))]
    threshold = THRESHOLD_PX * tracks.zoom / views[pair.image0].K[0, 0]
    found = estimate(
        "essential", rays[0], rays[1], (np.eye(3), np.eye(3)), threshold, seed=seed, rounds=100, min_rounds=20
    )
    return None if found.cam1_from_cam0 is None else Link(images, found.cam1_from_cam0, rays[:, found.inliers.numpy()])
