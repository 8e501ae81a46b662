"""The features and matches of a folder of photos, each computed once and kept in the store."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn import functional as F

from oma_features.core.errors import ImageError
from oma_features.core.images import Picture
from oma_features.core.orientation import stored_size
from oma_features.core.parallel import run_all
from oma_features.core.photos import Photo
from oma_features.core.types import Features, Matches, Rows
from oma_features.matchers.chain import MatchingChain
from oma_features.matchers.turns import TAGS, scout, turned, turned_back
from oma_features.sfm.store import Arrays, Store, key_of

log = logging.getLogger(__name__)

# Raise one whenever a change to the code changes what its stage gives for the same input, weights and settings.
FEATURES_REVISION, MATCHES_REVISION = 1, 1
BLOCK = 32  # Pairs are worked through block by block, so that their images stay decoded.

Pair = tuple[int, int]  # Positions in `Collection.photos`.


class Collection:
    """Making one extracts the features. Photos that cannot be decoded move from `photos` to `unreadable`.

    `picture`, `features` and `scout` take a photo and a quarter turn. Matches are in the photos' own pixels.
    """

    def __init__(
        self, photos: Sequence[Photo], unreadable: dict[str, str], chain: MatchingChain, store: Store, progress: bool
    ) -> None:
        self.chain, self.store, self.progress = chain, store, progress
        self.unreadable = dict(unreadable)
        self.computed = Counter[str]()  # What this run could not take from the store.
        self.picture: Callable[[Photo, int], Picture] = lru_cache(2 * BLOCK)(self.decoded)
        self.prepared = lru_cache(2 * BLOCK)(lambda photo, turn: chain.prepare(self.picture(photo, turn)))
        self.features: Callable[[Photo, int], Features] = lru_cache(2 * BLOCK)(self.stored_features)
        self.scout: Callable[[Photo, int], Features] = lru_cache(8 * BLOCK)(partial(self.stored_features, small=True))
        numerics = str(chain.extractor.compute_dtype)
        extraction = chain.extractor.fingerprint(), numerics, chain.max_keypoints, chain.max_size
        self.extraction = key_of("features", FEATURES_REVISION, *extraction)
        matching = chain.matcher.fingerprint(), chain.refine, chain.growth_rounds
        self.matching = key_of("matches", MATCHES_REVISION, self.extraction, *matching)

        missing = [photo for photo in photos if self.features_key(photo, 0) not in store]
        self.computed["images"] = sum(run_all(self.try_extracting, missing, "Extracting", progress))
        self.photos = [photo for photo in photos if photo.name not in self.unreadable]
        self.turns = [0] * len(self.photos)  # How each is turned for matching.
        if not self.photos:
            raise ImageError(f"No image could be read. {next(iter(self.unreadable.values()), '')}")
        for reason in self.unreadable.values():
            log.warning("%s. It is left out", reason)

    def try_extracting(self, photo: Photo) -> bool:
        try:
            if not len(self.features(photo, 0)):
                log.warning("%s has no keypoints: it is blank, or its mask is empty", photo.name)
        except ImageError as error:
            self.unreadable[photo.name] = str(error)
        return photo.name not in self.unreadable

    def decoded(self, photo: Photo, turn: int) -> Picture:
        return turned(self.picture(photo, 0), turn) if turn else photo.picture(self.chain.max_size)

    def features_key(self, photo: Photo, turn: int, small: bool = False) -> str:
        return key_of(self.extraction, photo.digest, turn, small)

    def stored_features(self, photo: Photo, turn: int, small: bool = False) -> Features:
        def extract() -> Arrays:
            if small:
                arrays = to_arrays(scout(self.chain.extractor, self.picture(photo, 0), turn))
            else:
                arrays = to_arrays(self.chain.extract(self.picture(photo, turn)))
            return arrays | {"descriptors": torch.from_numpy(arrays["descriptors"]).half().numpy()}

        fields = to_tensors(self.store.remember(self.features_key(photo, turn, small), extract))
        fields["descriptors"] = F.normalize(fields["descriptors"].float())
        size = stored_size(photo.size, TAGS[turn])
        return Features(**fields, image_size=size, checkpoint=self.chain.extractor.checkpoint.name)

    def match_key(self, pair: Pair) -> str:
        return key_of(self.matching, *((self.photos[i].digest, self.turns[i]) for i in pair))

    def matches(self, pair: Pair) -> Matches:
        (first, turn0), (second, turn1) = ((self.photos[i], self.turns[i]) for i in pair)

        def match() -> Arrays:
            pictures = self.prepared(first, turn0), self.prepared(second, turn1)
            features = self.features(first, turn0), self.features(second, turn1)
            return to_arrays(turned_back(self.chain.match(*pictures, *features), turn0, turn1))

        fields = to_tensors(self.store.remember(self.match_key(pair), match))
        return Matches(**fields, image_size0=first.size, image_size1=second.size)

    def for_pairs(self, job: Callable[[Pair], Any], pairs: Sequence[Pair]) -> dict[Pair, Any]:
        """Run a job that uses `matches` on every pair, in parallel."""
        self.computed["pairs"] += sum(self.match_key(pair) not in self.store for pair in pairs)
        ordered = sorted(pairs, key=lambda pair: (pair[0] // BLOCK, pair[1] // BLOCK, pair))
        results = dict(zip(ordered, run_all(job, ordered, "Matching", self.progress), strict=True))
        return {pair: results[pair] for pair in pairs}


def to_arrays(result: Rows) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in result.tensors().items()}


def to_tensors(arrays: Arrays) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
