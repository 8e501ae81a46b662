"""Answering one group of an entry's rows: F for a batch of pairs, or clusters and poses for a folder."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from oma_features.colmap.cameras import make_views
from oma_features.colmap.mapping import Mapper
from oma_features.colmap.native import quiet_colmap
from oma_features.core.devices import using_threads
from oma_features.core.errors import ImageError, OmaError
from oma_features.core.orientation import to_stored
from oma_features.core.parallel import run_all
from oma_features.core.photos import read_photo
from oma_features.core.shortages import USE_LESS, lacks_memory
from oma_features.geometry.two_view import SAMPLE_SIZES, estimate
from oma_features.matchers.chain import MatchingChain
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm.clusters import map_clusters
from oma_features.sfm.collection import Records
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.tracks import build_tracks
from oma_features.sfm.view_graph import build_view_graph

MATCHING_SHARE = 0.6  # Of a folder's time. The rest is the mapper's.


@dataclass
class Solution:
    """Everything is by row of the entry."""

    answers: dict[int, np.ndarray] = field(default_factory=dict)  # F or a pose, in the files' stored pixel grid.
    clusters: dict[int, int] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    unfinished: list[int] = field(default_factory=list)  # Worth solving again with more time.


def solve_pairs(images: dict[int, Sequence[Path]], settings: Settings, deadline: float) -> Solution:
    chain, solution = settings.chain(), Solution()

    def solve(row: int) -> None:
        try:
            if time.monotonic() > deadline:
                solution.unfinished.append(row)
            elif (F := fundamental_matrix(images[row], chain, settings)) is not None:
                solution.answers[row] = F
        except Exception as error:  # One pair must not cost the others their answers.
            solution.errors[row] = reason(error)

    with using_threads(settings.threads):
        run_all(solve, list(images), "Matching", settings.progress)
    return solution


def fundamental_matrix(paths: Sequence[Path], chain: MatchingChain, settings: Settings) -> np.ndarray | None:
    photos = [read_photo(path.parent, path.name) for path in paths]
    first, second = (photo.picture(chain.max_size) for photo in photos)
    matches = chain.match_in_any_turn(first, second, chain.extract(first), chain.extract(second)).to("cpu")
    xy0, xy1 = (
        to_stored(xy.numpy(), photo.size, photo.orientation)
        for xy, photo in zip((matches.keypoints0, matches.keypoints1), photos, strict=True)
    )
    threshold = settings.threshold_px or float(max(*first.zoom, *second.zoom))
    # A doubtful answer costs no more than none.
    return estimate("fundamental", xy0, xy1, None, threshold, SAMPLE_SIZES["fundamental"], settings.seed).F


def solve_folder(
    images: dict[int, Sequence[Path]],
    settings: Settings,
    deadline: float,
    *,
    pairs: str,
    mapper: str,
    store: Path | Records | None,
) -> Solution:
    start, solution = time.monotonic(), Solution()
    rows, photos = {str(path): row for row, (path,) in images.items()}, []
    for name in sorted(rows):
        try:
            photos.append(read_photo(Path(), name))
        except ImageError as error:
            solution.errors[rows[name]] = str(error)
    if len(photos) < 2:
        return solution
    with quiet_colmap(), collected(photos, {}, settings, store) as collection:
        solution.errors |= {rows[name]: cause for name, cause in collection.unreadable.items()}
        photos, matched_by = collection.photos, start + MATCHING_SHARE * (deadline - start)
        # Trying turns cannot be cut short, and costs up to twice what extraction has just taken.
        find_turns = start + 4 * (time.monotonic() - start) < matched_by
        views, chooser = make_views(photos), PairChooser(pairs, [])
        graph = build_view_graph(collection, views, chooser, settings.seed, matched_by, find_turns)
        hurried = not find_turns or time.monotonic() > matched_by
        tracks = build_tracks(collection, graph)
        how = Mapper(mapper, False, tracks.zoom, torch.get_num_threads(), settings.seed, deadline=deadline)
        clusters = map_clusters(photos, graph.inlier_counts, tracks, how, settings.progress)
    for number, cluster in enumerate(clusters):
        solution.clusters |= {rows[photos[i].name]: number for i in cluster}
        solution.answers |= {rows[photos[i].name]: pose for i, pose in cluster.items() if pose is not None}
    if hurried or time.monotonic() > deadline:
        solution.unfinished = list(images)
    return solution


def reason(error: BaseException) -> str:
    if lacks_memory(error):
        return f"Out of memory: {USE_LESS}"
    text = " ".join(str(error).split())
    return text if isinstance(error, OmaError) else f"{type(error).__name__}: {text}"
