"""Which pairs of a collection to match."""

from collections.abc import Callable, Container, Iterable, Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.limits import check_pairs
from oma_features.formats.pair_lists import read_pairs
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.retrieval import global_descriptors, most_similar
from oma_features.sfm.screening import CLOSES_LOOP, HOPELESS, Links, screen, worth_matching

METHODS = ("auto", "exhaustive", "sequential", "retrieval")
MATCH_ALL_UP_TO, SCREEN_ALL_UP_TO = 8, 25
SEQUENTIAL_NEIGHBOURS = 8
RETRIEVED = 10
LOOP_ROUNDS, LOOP_CANDIDATES = 2, 2
IN_ORDER_SHARE = 0.8  # Of the neighbours by name. If so many overlap, the photos are a sequence.


class PairChooser:
    """`method` is one of `METHODS`, or a file that lists the pairs. Screened pairs come likeliest first."""

    def __init__(self, method: PathLike, names: list[str]) -> None:
        if method not in METHODS and not Path(method).is_file():
            raise InputError(f"Cannot choose pairs by {str(method)!r}: give a file of pairs, or {', '.join(METHODS)}")
        if method == "exhaustive":
            check_pairs(len(names) * (len(names) - 1) // 2, f"--pairs exhaustive on {len(names):,} images")
        self.method = method
        self.listed = None if method in METHODS else read_pairs(Path(method), names)
        self.vectors: np.ndarray | None = None  # After retrieval, the photos' global descriptors.
        self.supports: dict[Pair, int] = {}  # Of the pairs that were screened.

    def choose(self, collection: Collection) -> list[Pair]:
        count, self.supports = len(collection.photos), {}
        if self.listed is not None:
            index = {photo.name: i for i, photo in enumerate(collection.photos)}
            return [(index[a], index[b]) for a, b in self.listed if a in index and b in index]
        if self.method == "sequential":
            return sequential(count, SEQUENTIAL_NEIGHBOURS)
        if self.method == "exhaustive" or (self.method == "auto" and count <= MATCH_ALL_UP_TO):
            return list(combinations(range(count), 2))
        if self.method == "auto" and count <= SCREEN_ALL_UP_TO:
            self.screen(collection, combinations(range(count), 2))
            return worth_matching(self.supports)

        photos, turns, everyone = collection.photos, collection.turns, np.arange(count)
        self.vectors = global_descriptors(count, lambda i: collection.features(photos[i], turns[i]))
        self.look_for(collection, everyone, lambda _: (), RETRIEVED)
        chain = sequential(count, 1) if self.method == "auto" and self.in_order(collection) else []
        self.screen(collection, sequential(count, 3) if chain else [])
        for _ in range(LOOP_ROUNDS):  # A photo's closest views crowd out those from another visit to its place.
            self.look_for(collection, everyone, Links(worth_matching(self.supports)).within_two, LOOP_CANDIDATES)
        return list(dict.fromkeys(worth_matching(self.supports) + chain))

    def further(self, collection: Collection, parts: np.ndarray, linked: Iterable[Pair], tried: Mapping) -> list[Pair]:
        """More pairs, in place of those that failed and between photos that `parts` labels differently."""
        if self.vectors is not None:
            outside = np.flatnonzero(parts != np.bincount(parts).argmax())  # Only the smaller parts go looking.
            self.look_for(collection, outside, lambda i: np.flatnonzero(parts == parts[i]), RETRIEVED)
        across = {pair: max(n, CLOSES_LOOP) for pair, n in self.supports.items() if parts[pair[0]] != parts[pair[1]]}
        return worth_matching(self.supports | across, linked, tried)

    def screen(self, collection: Collection, pairs: Iterable[Pair]) -> None:
        found = collection.for_pairs(screen, [pair for pair in pairs if pair not in self.supports], "Screening")
        self.supports |= {pair: each.moved for pair, each in found.items()}

    def look_for(
        self, collection: Collection, photos: np.ndarray, barred: Callable[[int], Iterable[int]], count: int
    ) -> None:
        """Screen each of the photos with the `count` that look most like it, of those that it has not met."""
        assert self.vectors is not None
        met = Links(self.supports).partners

        def allowed(photo: int) -> np.ndarray:
            others = np.ones(len(collection.photos), bool)
            others[[photo, *met[photo], *barred(photo)]] = False
            return others

        self.screen(collection, most_similar(self.vectors, photos, photos, allowed, count))

    def in_order(self, collection: Collection) -> bool:
        sample = sequential(len(collection.photos), 1)[:: len(collection.photos) // 50 + 1]
        self.screen(collection, sample)
        return bool(np.mean([self.supports[pair] >= HOPELESS for pair in sample]) >= IN_ORDER_SHARE)


class NewcomerPairs(PairChooser):
    """Pairs for adding photos to a model that has the `old` ones. The new ones come first in the collection."""

    def __init__(self, method: PathLike, names: list[str], old: Container[str]) -> None:
        super().__init__(method, names)
        self.old = old

    def choose(self, collection: Collection) -> list[Pair]:
        pairs = [(min(pair), max(pair)) for pair in super().choose(collection)]
        is_old = np.array([photo.name in self.old for photo in collection.photos])
        if self.listed is not None:
            return pairs
        new = np.flatnonzero(~is_old)
        if self.vectors is not None:  # New photos that resemble each other most would never meet the model.
            self.look_for(collection, new, lambda _: new, RETRIEVED)
        pairs += worth_matching({pair: n for pair, n in self.supports.items() if is_old[pair[0]] != is_old[pair[1]]})
        near = {i for pair in pairs if not is_old[pair[0]] for i in pair}
        return [pair for pair in dict.fromkeys(pairs) if near.issuperset(pair)]

    def further(self, *_: object) -> list[Pair]:
        return []


def sequential(count: int, reach: int) -> list[Pair]:
    return [(i, j) for i in range(count) for j in range(i + 1, min(i + 1 + reach, count))]
