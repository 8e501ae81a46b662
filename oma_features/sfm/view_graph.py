"""The view graph: the pairs of photos whose matches agree with a two-view geometry."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from oma_features.colmap.cameras import View
from oma_features.core.types import Matches
from oma_features.geometry.poses import turn_misfit_px
from oma_features.geometry.two_view import Kind, estimate
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import Arrays, key_of
from oma_features.sfm.turns import plan_pairs

log = logging.getLogger(__name__)

REVISION = 1  # As in `collection.py`.
THRESHOLDS_PX = {"essential": 1.5, "fundamental": 3.0}  # The second leaves room for unknown lens distortion.
STILL_PX = 1.5
STRONG_INLIERS = 50
BRIDGE_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Edge:
    inliers: Matches
    F: np.ndarray  # Between undistorted pixels of COLMAP's frame.


@dataclass(frozen=True, eq=False)
class ViewGraph:
    size: int
    edges: dict[Pair, Edge]
    match_counts: dict[Pair, int]  # For every pair that was tried.

    def inlier_counts(self) -> dict[Pair, int]:
        return {pair: len(edge.inliers) for pair, edge in self.edges.items()}

    def parts(self, min_inliers: int = 0) -> np.ndarray:
        """A label for each photo; connected photos share theirs."""
        pairs = np.array([pair for pair, edge in self.edges.items() if len(edge.inliers) >= min_inliers], int)
        links = coo_array((np.ones(len(pairs)), pairs.reshape(-1, 2).T), (self.size, self.size))
        return connected_components(links, directed=False)[1]

    def only_turns(self, views: Sequence[View], zoom: float) -> bool:
        """Whether every strong pair is a panorama's. With free intrinsics, a mapper would make up a depth for those."""

        def turns(pair: Pair, inliers: Matches) -> bool:
            (view0, view1), sample = (views[i] for i in pair), inliers[:: len(inliers) // STRONG_INLIERS]
            xy0 = view0.undistorted(sample.keypoints0.numpy()) - view0.K[:2, 2]
            xy1 = view1.undistorted(sample.keypoints1.numpy()) - view1.K[:2, 2]
            # Far longer lenses would pass a camera that slides along a wall for one that turns.
            factors = np.ones(1) if view0.source == "given" else np.geomspace(0.3, 1.3, 100)
            allowed = min(2 * zoom, 0.015 * np.median(np.linalg.norm(xy1 - xy0, axis=1)))
            return turn_misfit_px(xy0, xy1, view0.K[0, 0] * factors) < allowed

        strong = {pair: edge.inliers for pair, edge in self.edges.items() if len(edge.inliers) >= STRONG_INLIERS}
        return bool(strong) and all(turns(*item) for item in strong.items())


def build_view_graph(
    collection: Collection,
    views: Sequence[View],
    chooser: PairChooser,
    seed: int,
    deadline: float = math.inf,
    find_turns: bool = True,
) -> ViewGraph:
    """Past the `deadline`, on the clock of `time.monotonic`, only the likeliest pairs are still matched."""
    graph = ViewGraph(len(views), {}, {})

    def batches() -> Iterator[list[Pair]]:
        pairs = plan_pairs(collection, chooser) if find_turns else chooser.choose(collection)
        log.info("Matching %d pairs of %d images", len(pairs), len(views))
        step = max(1, len(pairs)) if deadline == math.inf else 2 * len(views)
        yield from (pairs[start : start + step] for start in range(0, len(pairs), step))
        for _ in range(BRIDGE_ROUNDS):
            yield chooser.bridges(graph.parts(STRONG_INLIERS), graph.match_counts)
        while pairs := chooser.further(graph.inlier_counts(), graph.match_counts):
            yield pairs

    for pairs in batches():
        verified = collection.for_pairs(lambda here, pair: verify_pair(here, views, pair, seed), sorted(pairs))
        graph.match_counts.update({pair: count for pair, (count, _) in verified.items()})
        graph.edges.update({pair: edge for pair, (_, edge) in verified.items() if edge is not None})
        if time.monotonic() > deadline:
            break
    return graph


def verify_pair(collection: Collection, views: Sequence[View], pair: Pair, seed: int) -> tuple[int, Edge | None]:
    matches, (view0, view1) = collection.matches(pair), (views[i] for i in pair)
    calibrated = view0.source == view1.source == "given"

    def verify() -> Arrays:
        xy0, xy1 = view0.undistorted(matches.keypoints0.numpy()), view1.undistorted(matches.keypoints1.numpy())
        zoom = max(1, max(*view0.photo.size, *view1.photo.size) / collection.chain.max_size)
        # What stays put says nothing of the motion: a watermark, or the room behind a turntable.
        moved = (matches.keypoints0 - matches.keypoints1).norm(dim=1).numpy() > STILL_PX * zoom
        rows = np.flatnonzero(moved & np.isfinite(xy0 + xy1).all(1))  # A fisheye's corners have no pinhole image.
        kind: Kind = "essential" if calibrated else "fundamental"
        # Refined matches are mostly right, unless the pair is false.
        rounds = 300 if collection.chain.refine else 3000
        cameras, threshold = (view0.K, view1.K), THRESHOLDS_PX[kind] * zoom
        found = estimate(kind, xy0[rows], xy1[rows], cameras, threshold, seed=seed, rounds=rounds, min_rounds=10)
        return {"inliers": rows[found.inliers.numpy()]} | ({} if found.F is None else {"F": found.F})

    cameras = [(view.camera.model_name, view.camera.params.tolist()) for view in (view0, view1)]
    key = key_of("geometry", REVISION, collection.match_key(pair), cameras, calibrated, seed)
    record = collection.store.remember(key, verify)
    return len(matches), Edge(matches[record["inliers"]], record["F"]) if "F" in record else None
