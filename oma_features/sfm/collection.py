"""The features and matches of a folder of photos, each computed once and kept in the store."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch.nn import functional as F

from oma_features.core.errors import ImageError
from oma_features.core.images import Picture
from oma_features.core.orientation import stored_size
from oma_features.core.parallel import Item, Result, run_all
from oma_features.core.photos import Photo
from oma_features.core.types import Features, Matches, Rows, Size
from oma_features.matchers.chain import MatchingChain
from oma_features.matchers.tilts import UPRIGHT, Tilt
from oma_features.matchers.turns import TAGS, scout, turned, turned_back
from oma_features.sfm.store import Arrays, key_of

log = logging.getLogger(__name__)

# Raise one whenever a change to the code changes what its stage gives for the same input, weights and settings.
FEATURES_REVISION, MATCHES_REVISION = 3, 2
BLOCK = 32  # Pairs are worked through block by block, so that their images stay decoded.

Pair = tuple[int, int]  # Positions in `Collection.photos`.


@runtime_checkable
class Records(Protocol):
    """What jobs may ask of the store, which on a cluster is another machine's."""

    def __contains__(self, key: str) -> bool: ...

    def remember(self, key: str, compute: Callable[[], Arrays]) -> Arrays: ...


# Does `Collection.for_each` elsewhere. Takes the collection, the job, the items and the title.
Spread = Callable[["Collection", Callable[..., Any], Sequence[Any], str], list[Any]]


class Collection:
    """Making one extracts the features. Photos that cannot be decoded move from `photos` to `unreadable`.

    `picture`, `features` and `scout` take a photo and a quarter turn. Matches are in the photos' own pixels.
    """

    def __init__(
        self,
        photos: Sequence[Photo],
        unreadable: dict[str, str],
        chain: MatchingChain,
        store: Records,
        progress: bool,
        spread: Spread | None = None,
    ) -> None:
        self.attach(chain, store, progress, spread)
        self.unreadable = dict(unreadable)
        self.computed = Counter[str]()  # What this run could not take from the store.
        self.weights_hash = chain.extractor.weights_hash()
        numerics = str(chain.extractor.compute_dtype)
        extraction = chain.extractor.fingerprint(), numerics, chain.max_keypoints, chain.max_size
        self.extraction = key_of("features", FEATURES_REVISION, *extraction)
        dense = [str(chain.matcher.compute_dtype)] if hasattr(chain.matcher, "compute_dtype") else []
        matching = chain.matcher.fingerprint(), *dense, chain.refine, chain.growth_rounds
        self.matching = key_of("matches", MATCHES_REVISION, self.extraction, *matching)

        missing = [photo for photo in photos if self.features_key(photo, 0) not in store]
        reasons = self.for_each(try_extracting, missing, "Extracting")
        self.unreadable |= {photo.name: reason for photo, reason in zip(missing, reasons, strict=True) if reason}
        self.computed["images"] = reasons.count(None)
        self.photos = [photo for photo in photos if photo.name not in self.unreadable]
        self.turns = [0] * len(self.photos)  # How each is turned for matching.
        if not self.photos:
            raise ImageError(f"No image could be read. {next(iter(self.unreadable.values()), '')}")
        for reason in self.unreadable.values():
            log.warning("%s. It is left out", reason)

    def attach(self, chain: MatchingChain, store: Records, progress: bool, spread: Spread | None) -> None:
        """Set what each process has for itself. A cluster's workers get a copy of all other attributes."""
        self.chain, self.store, self.progress, self.spread = chain, store, progress, spread
        self.picture: Callable[[Photo, int], Picture] = lru_cache(2 * BLOCK)(self.decoded)
        self.prepared = lru_cache(2 * BLOCK)(lambda photo, turn: chain.prepare(self.picture(photo, turn)))
        self.features: Callable[[Photo, int], Features] = lru_cache(2 * BLOCK)(self.stored_features)
        self.scout: Callable[[Photo, int], Features] = lru_cache(8 * BLOCK)(partial(self.stored_features, small=True))
        self.tilted: Callable[[Photo, int, Tilt], Features] = lru_cache(2 * BLOCK)(self.tilted_features)

    def decoded(self, photo: Photo, turn: int) -> Picture:
        return turned(self.picture(photo, 0), turn) if turn else photo.picture(self.chain.max_size)

    def features_key(self, photo: Photo, turn: int, small: bool = False) -> str:
        return key_of(self.extraction, photo.digest, turn, small)

    def stored_features(self, photo: Photo, turn: int, small: bool = False) -> Features:
        def extract() -> Features:
            if small:
                return scout(self.chain.extractor, self.picture(photo, 0), turn)
            return self.chain.extract(self.picture(photo, turn))

        return self.remembered(self.features_key(photo, turn, small), extract, stored_size(photo.size, TAGS[turn]))

    def tilted_features(self, photo: Photo, turn: int, tilt: Tilt) -> Features:
        if tilt == UPRIGHT:
            return self.features(photo, turn)
        picture, key = self.picture(photo, turn), key_of(self.features_key(photo, turn), tilt)
        return self.remembered(key, lambda: self.chain.extract(tilt.of(picture)), tilt.frame(picture)[1])

    def remembered(self, key: str, extract: Callable[[], Features], size: Size) -> Features:
        def halved() -> Arrays:
            features = extract()
            return to_arrays(replace(features, descriptors=features.descriptors.half()))

        fields = to_tensors(self.store.remember(key, halved))
        fields["descriptors"] = F.normalize(fields["descriptors"].float())
        return Features(
            **fields, image_size=size, checkpoint=self.chain.extractor.checkpoint.name, weights_hash=self.weights_hash
        )

    def match_key(self, pair: Pair) -> str:
        return key_of(self.matching, *((self.photos[i].digest, self.turns[i]) for i in pair))

    def matches(self, pair: Pair, effort: int | None = None) -> Matches:
        """A weak pair is widened with this `effort`, by default the chain's."""
        effort, matches = self.chain.effort if effort is None else effort, self.plain_matches(pair)
        if not self.chain.widens(matches, effort):
            return matches
        ends = [(self.photos[i], self.turns[i]) for i in pair]
        turns = ends[0][1], ends[1][1]

        def widen() -> Matches:
            (picture0, tilted0), (picture1, tilted1) = (
                (self.picture(*end), partial(self.tilted, *end)) for end in ends
            )
            seeds = turned_back(matches, -turns[0] % 4, -turns[1] % 4)
            return turned_back(self.chain.widen(seeds, picture0, picture1, tilted0, tilted1, effort), *turns)

        return self.remembered_matches(key_of(self.match_key(pair), effort), pair, widen)

    def plain_matches(self, pair: Pair) -> Matches:
        (first, turn0), (second, turn1) = ((self.photos[i], self.turns[i]) for i in pair)

        def match() -> Matches:
            pictures = self.prepared(first, turn0), self.prepared(second, turn1)
            features = self.features(first, turn0), self.features(second, turn1)
            return turned_back(self.chain.match(*pictures, *features), turn0, turn1)

        return self.remembered_matches(self.match_key(pair), pair, match)

    def remembered_matches(self, key: str, pair: Pair, match: Callable[[], Matches]) -> Matches:
        fields = to_tensors(self.store.remember(key, lambda: to_arrays(match())))
        return Matches(**fields, image_size0=self.photos[pair[0]].size, image_size1=self.photos[pair[1]].size)

    def for_each(self, job: Callable[["Collection", Item], Result], items: Sequence[Item], title: str) -> list[Result]:
        """`job(collection, item)` for each item, on threads or on a cluster. Neighbours in `items` share a worker.

        A job may run in another process, and twice. So it must be picklable (lambdas are), use only the collection
        that it is handed, and have no effect but its small result and what it has `store.remember`.
        """
        if self.spread is not None:
            return self.spread(self, job, items, title)
        return run_all(partial(job, self), items, title, self.progress)

    def for_pairs(
        self, job: Callable[["Collection", Pair], Result], pairs: Sequence[Pair], title: str | None = None
    ) -> dict[Pair, Result]:
        """`for_each`, block by block. Without a title the job is taken to use `matches`, which `computed` counts."""
        if title is None:
            self.computed["pairs"] += sum(self.match_key(pair) not in self.store for pair in pairs)
        ordered = in_blocks(pairs)
        results = dict(zip(ordered, self.for_each(job, ordered, title or "Matching"), strict=True))
        return {pair: results[pair] for pair in pairs}


def in_blocks(pairs: Sequence[Pair]) -> list[Pair]:
    """An order in which few photos are decoded twice: blocks of photos that are paired with each other come in turn."""
    partners, rank = defaultdict[int, list[int]](list), dict[int, int]()
    for first, second in sorted(pairs):
        partners[first].append(second)
        partners[second].append(first)
    for start in partners:
        block, stop = [start], (len(rank) // BLOCK + 1) * BLOCK
        for photo in block:  # Breadth first, as the list grows.
            if photo not in rank and len(rank) < stop:
                rank[photo] = len(rank)
                block += partners[photo]
    return sorted(pairs, key=lambda pair: (min(map(rank.__getitem__, pair)) // BLOCK, max(map(rank.__getitem__, pair))))


def try_extracting(collection: Collection, photo: Photo) -> str | None:
    """The reason, if the photo cannot be decoded."""
    try:
        if not len(collection.features(photo, 0)):
            log.warning("%s has no keypoints: it is blank, or its mask is empty", photo.name)
    except ImageError as error:
        return str(error)
    return None


def matches_of(collection: Collection, pair: Pair) -> Matches:
    return collection.matches(pair)


def to_arrays(result: Rows) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in result.tensors().items()}


def to_tensors(arrays: Arrays) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
