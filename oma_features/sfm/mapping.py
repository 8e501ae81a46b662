"""From tracks to models: running a mapper, and trying other ways where its result looks wrong."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.colmap.cameras import View, separate_cameras
from oma_features.colmap.database import VerifiedPair, write_database
from oma_features.colmap.mapping import Mapper, Reconstruction, focal_spread
from oma_features.core.progress import progress_bar
from oma_features.sfm.tracks import Tracks

log = logging.getLogger(__name__)

MAPPERS = ("auto", "incremental", "global")
TRUSTED_MATCHES, TRUSTED_SHARE = 100, 0.25
MAX_FOCAL_SPREAD = 0.005


@dataclass(frozen=True)
class Attempt:
    mapper: Mapper
    views: Sequence[View]
    models: list[Reconstruction]
    database: Path

    @property
    def posed(self) -> int:
        """The images in the largest model."""
        return self.models[0].num_reg_images() if self.models else 0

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
    """The best attempt, whose database is left at `database`.

    `linked` is how many images the largest model could hold. With `guessed_sharing`, images without EXIF that were
    given one camera get one each if that fits clearly better.
    """

    def attempt(views: Sequence[View], mapper: Mapper, label: str) -> Attempt:
        pairs = tracks.pairs if mapper.lenient else trusted(tracks.pairs, len(views))
        write_database(database.with_stem(label), views, tracks.keypoints, pairs)
        with progress_bar("Mapping", len(views), progress) as advance:
            return Attempt(mapper, views, mapper.run(database.with_stem(label), advance), database.with_stem(label))

    best = attempt(views, mapper, "first")
    if best.posed < linked and time.monotonic() < mapper.deadline:
        log.info("%d of %d connected images are in one model. Mapping again, with weak pairs too", best.posed, linked)
        other = attempt(views, replace(mapper, lenient=True), "lenient")
        best = other if other.posed > best.posed and other.explained > 0.95 * best.explained else best
    apart = separate_cameras(views) if guessed_sharing and linked > 2 and time.monotonic() < mapper.deadline else None
    if apart and (best.posed < 0.9 * linked or focal_spread(best.models[0]) > MAX_FOCAL_SPREAD):
        log.info("The images may not share one camera. Mapping again, with a camera each")
        other = attempt(apart, best.mapper, "apart")
        best = other if other.explained > 1.08 * best.explained else best
    best.database.rename(database)
    return best


def trusted(pairs: Sequence[VerifiedPair], images: int) -> list[VerifiedPair]:
    """Look-alike windows and columns make small, self-consistent, false pairs.

    A small pair is left out if both of its images have far larger ones, unless it is the best link between two parts.
    """
    largest = np.zeros(images)
    for pair in pairs:
        np.maximum.at(largest, [pair.image0, pair.image1], len(pair.indices))
    parts = DisjointSet(range(images))
    return [
        pair
        for pair in sorted(pairs, key=lambda pair: -len(pair.indices))
        if parts.merge(pair.image0, pair.image1)
        or len(pair.indices) >= min(TRUSTED_MATCHES, TRUSTED_SHARE * largest[[pair.image0, pair.image1]].min())
    ]
