"""Which pairs of a collection to match."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.formats.pair_lists import read_pairs
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.retrieval import global_descriptors, most_similar

METHODS = ("auto", "exhaustive", "sequential", "retrieval")
EXHAUSTIVE_UP_TO = 25
SEQUENTIAL_NEIGHBOURS = 8
RETRIEVED = 10
# Retrieval spends a fifth of all pairs, within these bounds for each photo.
SHARE, FEWEST_PER_PHOTO = 1 / 5, 4


class PairChooser:
    """`method` is one of `METHODS`, or a file that lists the pairs. Retrieved pairs come likeliest first."""

    def __init__(self, method: PathLike, names: list[str]) -> None:
        if method not in METHODS and not Path(method).is_file():
            raise InputError(f"Cannot choose pairs by {str(method)!r}: give a file of pairs, or {', '.join(METHODS)}")
        self.method = method
        self.listed = None if method in METHODS else read_pairs(Path(method), names)
        self.vectors: np.ndarray | None = None  # After retrieval, the photos' global descriptors.

    def choose(self, collection: Collection) -> list[Pair]:
        count = len(collection.photos)
        if self.listed is not None:
            index = {photo.name: i for i, photo in enumerate(collection.photos)}
            return [(index[a], index[b]) for a, b in self.listed if a in index and b in index]
        if self.method == "sequential":
            return sequential(count, SEQUENTIAL_NEIGHBOURS)
        if self.method == "exhaustive" or (self.method == "auto" and count <= EXHAUSTIVE_UP_TO):
            return list(combinations(range(count), 2))
        photos, turns, everyone = collection.photos, collection.turns, np.arange(count)
        self.vectors = global_descriptors(count, lambda i: collection.features(photos[i], turns[i]))
        # Many photos choose each other, so this leaves about half of retrieval's pairs for `further`.
        each = RETRIEVED if self.method == "auto" else round(0.8 * budget(count) / count)
        pairs = most_similar(self.vectors, self.vectors, everyone, lambda i: everyone != i, each)
        return list(dict.fromkeys([*pairs, *sequential(count, 2 if self.method == "auto" else 0)]))

    def bridges(self, parts: np.ndarray, tried: Iterable[Pair]) -> list[Pair]:
        """After retrieval: the likeliest untried pairs between photos that `parts` labels differently."""
        if self.vectors is None:
            return []
        met = neighbours(dict.fromkeys(tried, 1))

        def allowed(photo: int) -> np.ndarray:
            others = parts != parts[photo]
            others[list(met[photo])] = False
            return others

        outside = np.flatnonzero(parts != np.bincount(parts).argmax())  # Only the smaller parts go looking.
        pairs = most_similar(self.vectors, self.vectors[outside], outside, allowed, RETRIEVED)
        return pairs if self.method == "auto" else pairs[: len(parts)]

    def further(self, inliers: Mapping[Pair, int], tried: Mapping[Pair, int]) -> list[Pair]:
        """While retrieval has pairs to spend: each photo with the one that its verified neighbours match best.

        Those overlap far more often than the next ones that look alike. Photos with the fewest inliers go first.
        """
        if self.vectors is None or self.method == "auto":
            return []
        linked, pairs = neighbours(inliers), []
        for photo in sorted(linked, key=lambda photo: sum(linked[photo].values())):
            votes = Counter[Pair]()
            for between, weight in linked[photo].items():
                votes.update(
                    {(min(photo, n), max(photo, n)): weight * w for n, w in linked[between].items() if n != photo}
                )
            pairs += [pair for pair, _ in votes.most_common() if pair not in tried][:1]
        return list(dict.fromkeys(pairs))[: max(0, budget(len(self.vectors)) - len(tried))]


class NewcomerPairs(PairChooser):
    """Pairs for adding photos to a model that has the `old` ones. The new ones come first in the collection."""

    def __init__(self, method: PathLike, names: list[str], old: Container[str]) -> None:
        super().__init__(method, names)
        self.old = old

    def choose(self, collection: Collection) -> list[Pair]:
        pairs = [(min(pair), max(pair)) for pair in super().choose(collection)]
        is_old = np.array([photo.name in self.old for photo in collection.photos])
        new = np.flatnonzero(~is_old)
        if self.listed is not None:
            return pairs
        if self.vectors is not None:  # New photos that resemble each other most would never meet the model.
            pairs += most_similar(self.vectors, self.vectors[new], new, lambda _: is_old, RETRIEVED)
        near = {i for pair in pairs if not is_old[pair[0]] for i in pair}
        return [pair for pair in dict.fromkeys(pairs) if near.issuperset(pair)]

    def bridges(self, parts: np.ndarray, tried: Iterable[Pair]) -> list[Pair]:
        return []

    def further(self, inliers: Mapping[Pair, int], tried: Mapping[Pair, int]) -> list[Pair]:
        return []


def budget(count: int) -> int:
    return int(count * min(max(SHARE * (count - 1) / 2, FEWEST_PER_PHOTO), RETRIEVED))


def neighbours(weights: Mapping[Pair, int]) -> defaultdict[int, dict[int, int]]:
    linked = defaultdict[int, dict[int, int]](dict)
    for (first, second), weight in weights.items():
        linked[first][second] = linked[second][first] = weight
    return linked


def sequential(count: int, reach: int) -> list[Pair]:
    return [(i, j) for i in range(count) for j in range(i + 1, min(i + 1 + reach, count))]
