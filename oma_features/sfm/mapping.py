"""From tracks to models: running a mapper, checking its result against the matches, and trying other ways."""

import logging
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.colmap.cameras import View, separate_cameras
from oma_features.colmap.database import VerifiedPair, write_database
from oma_features.colmap.mapping import MAPPER_ERRORS, Mapper, Reconstruction, agreement, focal_spread
from oma_features.core.progress import progress_bar
from oma_features.core.shortages import lack_of_room, lacks_memory
from oma_features.sfm.linking import link_pairs
from oma_features.sfm.thinning import thinned
from oma_features.sfm.tracks import Tracks

log = logging.getLogger(__name__)

MAPPERS = ("auto", "incremental", "global")
POSE_GRAPH = "pose-graph"
TRUSTED_MATCHES, TRUSTED_SHARE = 100, 0.25
GOOD_SHARE = 0.97  # Of the trusted matches. A model that agrees with fewer has a part missing or misplaced.
FALSE_BELOW = 0.3  # A pair is false if no more of its matches agree with the model.
MAX_FOCAL_SPREAD = 0.005


@dataclass(frozen=True, eq=False)
class Attempt:
    mapper: Mapper
    views: Sequence[View]
    models: list[Reconstruction]
    shares: np.ndarray  # For each pair, how much of it agrees with the poses, as from `agreement`.
    hinges: Sequence[int] = ()  # The images at which the scale rests on no shared points.

    @property
    def posed(self) -> int:
        """The images in the largest model."""
        return self.models[0].num_reg_images() if self.models else 0

    @property
    def calibrated(self) -> list[View]:
        """The views, with the cameras that the largest model has found."""
        found = dict(self.models[0].cameras.items()) if self.posed > 2 else {}
        return [replace(view, camera=copy(found.get(view.camera.camera_id, view.camera))) for view in self.views]

    @property
    def explained(self) -> float:
        """The keypoints that the largest model accounts for, each counted less the worse its point fits."""
        points = self.models[0].points3D.values() if self.models else []
        return sum(point.track.length() / (1 + (2 * point.error / self.mapper.zoom) ** 2) for point in points)


def map_tracks(
    tracks: Tracks,
    views: Sequence[View],
    mapper: Mapper,
    database: Path,
    *,
    linked: int,
    guessed_sharing: bool,
    progress: bool,
) -> Attempt:
    """The best attempt, with all its points. Its database is left at `database`.

    `linked` is how many images the largest model could hold. With `guessed_sharing`, images without EXIF that were
    given one camera get one each if that fits clearly better.
    """
    sizes, sure = np.array([len(pair.indices) for pair in tracks.pairs]), trusted(tracks.pairs, len(views))

    def attempt(views: Sequence[View], mapper: Mapper) -> Attempt:
        starts, hinges = None, list[int]()
        if mapper.method == POSE_GRAPH:
            starts, pairs, hinges = link_pairs(tracks, views, mapper.seed)
        else:
            pairs = [pair for pair, kept in zip(tracks.pairs, sure | mapper.lenient, strict=True) if kept]
        write_database(database, views, tracks.keypoints, thinned(tracks.keypoints, pairs))
        try:
            with progress_bar("Mapping", len(views), progress) as advance:
                models = mapper.run(database, advance) if starts is None else mapper.tighten(starts, database)
        finally:
            database.unlink()
        return Attempt(mapper, views, models, agreement(models, tracks.pairs, tracks.zoom), hinges)

    def again(views: Sequence[View], mapper: Mapper) -> Attempt:
        """A failure must not cost the model that there is."""
        try:
            return attempt(views, mapper)
        except MAPPER_ERRORS as error:
            if lacks_memory(error) or lack_of_room(error):
                raise
            log.warning("The %s mapper failed: %s", mapper.method, error)
            return Attempt(mapper, views, [], np.full(len(sizes), np.nan))

    def agreed(attempt: Attempt, rows: np.ndarray | slice = slice(None)) -> float:
        return float(np.nansum((attempt.shares * sizes)[rows]))

    (first, *others), start = ways(mapper), time.monotonic()
    best = attempt(views, first)
    latest = mapper.deadline - 3 * (time.monotonic() - start)  # The global mapper cannot be stopped on time.
    for way in others:
        share = agreed(best, sure) / max(1, sizes[sure].sum())
        if (share < GOOD_SHARE or best.posed < GOOD_SHARE * linked) and time.monotonic() < latest:
            counts = best.posed, linked, 100 * share
            log.info(
                "%d of %d connected images are in one model, and %.0f%% of the matches fit. Mapping again", *counts
            )
            other = again(best.calibrated if way.method == POSE_GRAPH else views, way)
            best = other if agreed(other) > 1.005 * agreed(best) else best
    apart = separate_cameras(views) if guessed_sharing and linked > 2 and time.monotonic() < mapper.deadline else None
    if apart and (best.posed < 0.9 * linked or focal_spread(best.models[0]) > MAX_FOCAL_SPREAD):
        log.info("The images may not share one camera. Mapping again, with a camera each")
        other = again(apart, best.mapper)
        best = other if other.explained > 1.08 * best.explained else best

    kept = np.where(np.isnan(best.shares), sure | best.mapper.lenient, best.shares > FALSE_BELOW)
    write_database(database, best.views, tracks.keypoints, [tracks.pairs[row] for row in np.flatnonzero(kept)])
    return replace(best, models=best.mapper.complete(best.models, database))


def ways(mapper: Mapper) -> list[Mapper]:
    """What to try, in order."""
    ways = [(mapper.method, False), (mapper.method, True)]
    if mapper.method == "auto":  # The lenient global mapper would join parts by any false pair.
        ways = [("incremental", False), ("global", False), (POSE_GRAPH, True), ("incremental", True)]
    return [replace(mapper, method=method, lenient=lenient) for method, lenient in ways]


def trusted(pairs: Sequence[VerifiedPair], images: int) -> np.ndarray:
    """A flag for each pair. Look-alike windows and columns make small, self-consistent, false pairs.

    A small pair is left out if both of its images have far larger ones, unless it is the best link between two parts.
    """
    largest, parts, flags = np.zeros(images), DisjointSet(range(images)), np.zeros(len(pairs), bool)
    for pair in pairs:
        np.maximum.at(largest, [pair.image0, pair.image1], len(pair.indices))
    for row, pair in sorted(enumerate(pairs), key=lambda item: -len(item[1].indices)):
        least = min(TRUSTED_MATCHES, TRUSTED_SHARE * largest[[pair.image0, pair.image1]].min())
        flags[row] = parts.merge(pair.image0, pair.image1) or len(pair.indices) >= least
    return flags
