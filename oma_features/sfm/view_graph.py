"""The view graph: the pairs of photos whose matches agree with a two-view geometry."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from oma_features.colmap.cameras import View
from oma_features.core.limits import MAX_PAIRS
from oma_features.core.types import Matches
from oma_features.geometry.alignment import correlations_in_place
from oma_features.geometry.poses import turn_misfit_px
from oma_features.geometry.two_view import Kind, estimate
from oma_features.matchers.turns import STILL_PX
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.copies import borrowed_pairs
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import Arrays, key_of
from oma_features.sfm.turns import plan_pairs

log = logging.getLogger(__name__)

REVISION = 3  # As in `collection.py`.
THRESHOLDS_PX = {"essential": 1.0, "fundamental": 3.0}  # The second leaves room for unknown lens distortion.
STILL_CORRELATION = 0.75
STRONG_INLIERS = 50
FURTHER_ROUNDS = 3
SOLID_INLIERS, AMPLE_SHARE = 60, 0.15  # The share is of `max_keypoints`.
WIDENED = 6  # Pairs for each weak photo, and twice as many for a part.


@dataclass(frozen=True, eq=False)
class Edge:
    inliers: Matches
    F: np.ndarray  # Between undistorted pixels of COLMAP's frame.
    matched: int = 0  # How many matches the inliers are of. A pair that failed has no inliers.


@dataclass(frozen=True, eq=False)
class ViewGraph:
    """Only counts are held. The matches stay in the store."""

    size: int
    edge: Callable[[Pair], Edge]
    inlier_counts: dict[Pair, int] = field(default_factory=dict)  # For every pair that was verified.
    match_counts: dict[Pair, int] = field(default_factory=dict)  # For every pair that was tried.

    def parts(self, min_inliers: int = 0) -> np.ndarray:
        """A label for each photo; connected photos share theirs."""
        pairs = np.array([pair for pair, count in self.inlier_counts.items() if count >= min_inliers], int)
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

        strong = [pair for pair, count in self.inlier_counts.items() if count >= STRONG_INLIERS]
        return bool(strong) and all(turns(pair, self.edge(pair).inliers) for pair in strong)


def neighbours(weights: Mapping[Pair, int]) -> defaultdict[int, dict[int, int]]:
    linked = defaultdict[int, dict[int, int]](dict)
    for (first, second), weight in weights.items():
        linked[first][second] = linked[second][first] = weight
    return linked


def build_view_graph(
    collection: Collection,
    views: Sequence[View],
    chooser: PairChooser,
    seed: int,
    deadline: float = math.inf,
    find_turns: bool = True,
) -> ViewGraph:
    """Past the `deadline`, on the clock of `time.monotonic`, only the likeliest pairs are still matched."""
    efforts: dict[Pair, int] = {}
    graph = ViewGraph(len(views), lambda pair: verify_pair(collection, views, pair, seed, efforts.get(pair, 0)))

    def batches() -> Iterator[tuple[list[Pair], int]]:
        pairs = plan_pairs(collection, chooser) if find_turns else chooser.choose(collection)
        log.info("Matching %d pairs of %d images", len(pairs), len(views))
        yield pairs, 0
        for _ in range(FURTHER_ROUNDS):
            yield chooser.further(collection, graph.parts(STRONG_INLIERS), graph.inlier_counts, graph.match_counts), 0
        if chooser.listed is None:
            yield borrowed_pairs(collection.photos, graph.inlier_counts, graph.match_counts), 0
        if collection.chain.can_widen:
            yield (
                weak_links(graph, rigid_parts(graph, AMPLE_SHARE * collection.chain.max_keypoints)),
                min(2, collection.chain.effort + 1),
            )

    def count(here: Collection, pair: Pair, effort: int) -> tuple[int, int]:
        edge = verify_pair(here, views, pair, seed, effort)
        return edge.matched, len(edge.inliers)

    step = MAX_PAIRS if deadline == math.inf else 2 * len(views)
    for pairs, effort in ((each[i : i + step], how) for each, how in batches() for i in range(0, len(each), step)):
        for pair, (matched, inliers) in collection.for_pairs(partial(count, effort=effort), pairs).items():
            tried = pair[::-1] if pair[::-1] in graph.match_counts else pair
            if tried not in graph.match_counts or inliers > graph.inlier_counts.get(tried, 0):
                graph.match_counts.pop(tried, None)
                graph.inlier_counts.pop(tried, None)
                graph.match_counts[pair], efforts[pair] = matched, effort
                graph.inlier_counts.update({pair: inliers} if inliers else {})
        if time.monotonic() > deadline:
            break
    return graph


def rigid_parts(graph: ViewGraph, ample: float) -> np.ndarray:
    """A label for each photo. Photos share one if their pairs hold them in place, scale included.

    Two pairs with a photo in common fix each other's scale if both have `ample` inliers, or a third closes a triangle.
    """
    counts = {pair: count for pair, count in graph.inlier_counts.items() if count >= SOLID_INLIERS}
    solid, joined = neighbours(counts), DisjointSet(map(frozenset, counts))
    for photo, partners in solid.items():
        for first, second in combinations(partners, 2):
            if second in solid[first] or min(partners[first], partners[second]) >= ample:
                joined.merge(frozenset((photo, first)), frozenset((photo, second)))
    labels = np.arange(graph.size)
    for number, part in enumerate(sorted((sorted(set[int]().union(*each)) for each in joined.subsets()), key=len)):
        if len(part) > 2 or solid[part[0]][part[1]] >= ample:
            labels[part] = graph.size + number  # A photo in two parts goes with the larger.
    return labels


def weak_links(graph: ViewGraph, parts: np.ndarray) -> list[Pair]:
    """The likeliest pairs that lead out of each part but the largest. Its own photo comes second, to be rotated."""
    sizes, chosen = np.bincount(parts), []
    wanted = WIDENED * sizes.clip(max=2)
    wanted[sizes.argmax()] = 0
    for pair in sorted(graph.match_counts, key=lambda p: (-graph.inlier_counts.get(p, 0), -graph.match_counts[p])):
        first, second = parts[[*pair]]
        if first != second and max(wanted[first], wanted[second]) > 0:
            chosen.append(pair if wanted[second] > 0 else pair[::-1])
            wanted[[first, second]] -= 1
    return chosen


def verify_pair(collection: Collection, views: Sequence[View], pair: Pair, seed: int, effort: int) -> Edge:
    matches, (view0, view1) = collection.matches(pair, effort), (views[i] for i in pair)
    calibrated = view0.source == view1.source == "given"

    def verify() -> Arrays:
        xy0, xy1 = view0.undistorted(matches.keypoints0.numpy()), view1.undistorted(matches.keypoints1.numpy())
        zoom = max(1, max(*view0.photo.size, *view1.photo.size) / collection.chain.max_size)
        moved = moving(collection, pair, matches, zoom)
        rows = np.flatnonzero(moved & np.isfinite(xy0 + xy1).all(1))  # A fisheye's corners have no pinhole image.
        kind: Kind = "essential" if calibrated else "fundamental"
        # Refined matches are mostly right, unless the pair is false.
        rounds = 300 if collection.chain.refine else 3000
        cameras, threshold = (view0.K, view1.K), THRESHOLDS_PX[kind] * zoom
        found = estimate(kind, xy0[rows], xy1[rows], cameras, threshold, seed=seed, rounds=rounds, min_rounds=10)
        return {"inliers": rows[found.inliers.numpy()]} | ({} if found.F is None else {"F": found.F})

    cameras = [(view.camera.model_name, view.camera.params.tolist()) for view in (view0, view1)]
    key = key_of("geometry", REVISION, collection.match_key(pair), cameras, calibrated, seed, effort)
    record = collection.store.remember(key, verify)
    return Edge(matches[record["inliers"]], record.get("F", np.zeros((3, 3))), len(matches))


def moving(collection: Collection, pair: Pair, matches: Matches, zoom: float) -> np.ndarray:
    """What stays put says nothing of the motion: a watermark, or the room behind a turntable.

    Matches that slide along something that stays, such as the table's rim, are dropped too.
    """
    ends = matches.keypoints0.numpy(), matches.keypoints1.numpy()
    moved = np.linalg.norm(ends[0] - ends[1], axis=1) > STILL_PX * zoom
    if matches.image_size0 == matches.image_size1:
        first, second = (collection.picture(collection.photos[i], 0) for i in pair)
        for xy in ends:
            moved &= correlations_in_place(first.grey, second.grey, first.to_working(xy)) < STILL_CORRELATION
    return moved
