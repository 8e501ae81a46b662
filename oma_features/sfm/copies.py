"""Exact copies of a photo. They look most like each other, which gives no depth, so they borrow each other's pairs."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence

from oma_features.core.photos import Photo
from oma_features.sfm.collection import Pair

BORROWED = 5


def borrowed_pairs(photos: Sequence[Photo], inliers: Mapping[Pair, int], tried: Container[Pair]) -> list[Pair]:
    """Each copy with the photos that any of its kind matches best."""
    counts, partners = Counter(photo.digest for photo in photos), defaultdict[str, dict[str, int]](dict)
    for pair in sorted(inliers, key=lambda pair: -inliers[pair]):
        for own, other in (pair, pair[::-1]):
            if counts[digest := photos[own].digest] > 1 and len(partners[digest]) < BORROWED:
                partners[digest].setdefault(photos[other].digest, other)
    pairs = {(min(i, j), max(i, j)) for i, photo in enumerate(photos) for j in partners[photo.digest].values()}
    return sorted(pair for pair in pairs if pair not in tried and pair[::-1] not in tried)
