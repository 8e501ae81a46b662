"""Telling apart the scenes of a mixed folder, and mapping each on its own."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.colmap.cameras import make_views
from oma_features.colmap.mapping import MAPPER_ERRORS, Mapper
from oma_features.core.files import scratch_folder
from oma_features.core.photos import Photo
from oma_features.sfm.collection import Pair
from oma_features.sfm.mapping import map_tracks
from oma_features.sfm.tracks import Tracks
from oma_features.sfm.view_graph import STRONG_INLIERS, neighbours

log = logging.getLogger(__name__)

# By position in the photos: COLMAP's `cam_from_world` (3, 4), or None for a member that has no pose.
Cluster = dict[int, np.ndarray | None]


def connected_groups(inliers: dict[Pair, int], count: int) -> list[list[int]]:
    """Groups of two or more photos. Two join if their pairs have enough inliers in all, which one false pair lacks."""
    groups = DisjointSet(range(count))
    while True:
        between = Counter[frozenset[int]]()
        for pair, weight in inliers.items():
            between[frozenset(groups[photo] for photo in pair)] += weight
        links = [ends for ends, weight in between.items() if len(ends) == 2 and weight >= STRONG_INLIERS]
        if not links:
            return [sorted(group) for group in groups.subsets() if len(group) > 1]
        for ends in links:
            groups.merge(*ends)


def map_clusters(
    photos: Sequence[Photo], inliers: dict[Pair, int], tracks: Tracks, mapper: Mapper, progress: bool
) -> list[Cluster]:
    """A cluster for each model, largest first. Photos in none are outliers.

    Each group gets cameras of its own: equal sizes suggest one camera within a scene, and say nothing across scenes.
    """
    clusters: list[Cluster] = []
    linked = neighbours(inliers)
    for group in sorted(connected_groups(inliers, len(photos)), key=len, reverse=True):
        try:
            models = map_group(photos, group, tracks, mapper, progress)
        except MAPPER_ERRORS as error:
            log.warning("The scene of %s could not be mapped: %s", photos[group[0]].name, error)
            models = []
        for photo in group:
            ties = [sum(weight for other, weight in linked[photo].items() if other in model) for model in models]
            if max(ties, default=0) >= STRONG_INLIERS and not any(photo in model for model in models):
                models[int(np.argmax(ties))][photo] = None
        clusters += models or [dict.fromkeys(group)]
    return sorted(clusters, key=len, reverse=True)


def map_group(
    photos: Sequence[Photo], group: list[int], tracks: Tracks, mapper: Mapper, progress: bool
) -> list[Cluster]:
    views = make_views([photos[i] for i in group])
    with scratch_folder() as scratch:
        database = Path(scratch, "database.db")
        attempt = map_tracks(
            tracks.among(group), views, mapper, database, linked=len(group), guessed_sharing=True, progress=progress
        )
    clusters: list[Cluster] = []
    for model in attempt.models:
        poses = {group[n - 1]: model.image(n).cam_from_world().matrix() for n in model.reg_image_ids()}
        clusters.append({i: pose for i, pose in poses.items() if not any(i in larger for larger in clusters)})
    return [cluster for cluster in clusters if len(cluster) > 1]
