"""Finding a quarter turn for each photo of a collection, so that all stand the same way up."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from oma_features.matchers.turns import SURE_SUPPORT, TURNS, UPRIGHT_FAVOUR, evidence
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.pairs import RETRIEVED, PairChooser
from oma_features.sfm.retrieval import global_descriptors, most_similar
from oma_features.sfm.screening import screen

log = logging.getLogger(__name__)


def plan_pairs(collection: Collection, chooser: PairChooser) -> list[Pair]:
    """Set the collection's `turns`, and return the pairs to match."""
    pairs = chooser.choose(collection)
    if collection.chain.extractor.oriented:
        return pairs
    considered = chooser.supports or dict.fromkeys(pairs, 0)
    parts = upright_parts(collection, considered)
    sizes = np.bincount(parts)
    doubtful = considered if chooser.vectors is None else {*pairs, *retrieved_across(collection, parts)}
    # Only the photo of the smaller part is turned, so the largest part is scouted once, not four times.
    by_size = {i: (-sizes[part], part) for i, part in enumerate(parts)}
    across = [(i, j) if by_size[i] < by_size[j] else (j, i) for i, j in sorted(doubtful) if parts[i] != parts[j]]
    if not across:
        return pairs

    needed = sorted({(i, 0) for i, _ in across} | {(j, turn) for _, j in across for turn in TURNS})
    collection.for_each(partial(extract_copy, small=True), needed, "Trying turns")
    found = list(collection.for_pairs(weigh, across, "Comparing turns").values())
    collection.turns = agree(sizes, parts[np.array(across)], found)[parts].tolist()
    if not any(collection.turns):
        return pairs
    log.info("%d of %d images are matched turned", np.count_nonzero(collection.turns), len(collection.photos))
    turned = [(i, turn) for i, turn in enumerate(collection.turns) if turn]
    collection.for_each(partial(extract_copy, small=False), turned, "Extracting")
    return chooser.choose(collection)


def extract_copy(collection: Collection, copy: tuple[int, int], small: bool) -> None:
    (collection.scout if small else collection.features)(collection.photos[copy[0]], copy[1])


def weigh(collection: Collection, pair: Pair) -> np.ndarray:
    first, second = (collection.photos[i] for i in pair)
    return evidence(
        collection.scout(first, 0), [collection.scout(second, turn) for turn in TURNS], collection.chain.exact
    )


def upright_parts(collection: Collection, pairs: Mapping[Pair, int]) -> np.ndarray:
    """A label for each photo. Photos share one if pairs that surely match as they are connect them.

    Pairs with more support, as far as it is known, are asked first, and then neighbours by name.
    """
    parts = DisjointSet(range(len(collection.photos)))
    for pair in sorted(pairs, key=lambda pair: (-pairs[pair], abs(pair[0] - pair[1]))):
        if not parts.connected(*pair) and screen(collection, pair).total >= SURE_SUPPORT:
            parts.merge(*pair)
    return np.unique([parts[i] for i in range(len(collection.photos))], return_inverse=True)[1]


def retrieved_across(collection: Collection, parts: np.ndarray) -> set[Pair]:
    """For each photo outside the largest part, the photos of other parts that it resembles most in any turn."""
    outside, count = np.flatnonzero(parts != np.bincount(parts).argmax()), len(parts)
    if not len(outside):
        return set()
    copies = [(i, 0) for i in range(count)] + [(i, turn) for i in outside.tolist() for turn in TURNS[1:]]
    small = len(outside) > count / 8  # For a few photos, turning those at full size beats scouting all.
    collection.for_each(partial(extract_copy, small=small), copies[0 if small else count :], "Trying turns")
    describe = collection.scout if small else collection.features
    vectors = global_descriptors(len(copies), lambda n: describe(collection.photos[copies[n][0]], copies[n][1]))
    rows = np.r_[outside, count : len(copies)]
    owners = np.array(copies)[rows, 0]
    return set(most_similar(vectors, rows, owners, lambda i: parts != parts[i], RETRIEVED))


def agree(sizes: np.ndarray, links: np.ndarray, found: list[np.ndarray]) -> np.ndarray:
    """Each part's turn. The largest stays; then the part with the strongest evidence so far is settled, and so on."""
    neighbours = defaultdict(list)
    for (first, second), weights in zip(links, found, strict=True):
        neighbours[first].append((second, weights))
        neighbours[second].append((first, weights[[0, 3, 2, 1]]))
    turns, votes = np.full(len(sizes), -1), np.zeros((len(sizes), 4))
    waiting = sorted((0.0, -size, part) for part, size in enumerate(sizes))
    while waiting:
        doubt, _, part = heapq.heappop(waiting)
        if turns[part] < 0 and doubt == -np.ptp(votes[part]):  # Else newer evidence has listed it again.
            turns[part] = (votes[part] * UPRIGHT_FAVOUR).argmax()
            for other, weights in neighbours[part]:
                votes[other] += np.roll(weights, turns[part])
                heapq.heappush(waiting, (-np.ptp(votes[other]), -sizes[other], other))
    return turns
