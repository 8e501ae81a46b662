"""A collection whose keypoints and matches come from hloc's files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike, sha256
from oma_features.core.photos import Photo
from oma_features.core.types import Features, Matches
from oma_features.formats import hloc
from oma_features.matchers.refinement import refine
from oma_features.sfm.collection import MATCHES_REVISION, Collection, Pair
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import key_of


class Imported(Collection):
    """The matches are refined like our own, if the chain refines. No photo is turned."""

    def __init__(self, features: Path, matches: Path, *arguments: Any) -> None:
        self.feature_file, self.match_file, self.digests = features, matches, (sha256(features), sha256(matches))
        super().__init__(*arguments)
        self.computed["images"] = 0
        how = self.chain.max_size, self.chain.refine, self.chain.growth_rounds
        self.matching = key_of("imported", MATCHES_REVISION, self.digests, *how)

    @classmethod
    def source(
        cls, features: PathLike, matches: PathLike, photos: Sequence[Photo], chooser: PairChooser
    ) -> Callable[..., Collection]:
        """What makes the collection. Unless the chooser has a list of pairs, it is given the file's."""
        if chooser.listed is None and chooser.method != "auto":
            raise InputError(f"The pairs are those in {matches}: leave out --pairs, or give a file of some of them")
        with hloc.reading(Path(features)), hloc.reading(Path(matches)) as file:
            chooser.listed = chooser.listed or hloc.listed_pairs(file, [photo.name for photo in photos])
        if not chooser.listed:
            raise InputError(f"{matches} has no matches of these images: give hloc's features, then its matches")
        return partial(cls, Path(features), Path(matches))

    def features_key(self, photo: Photo, turn: int, small: bool = False) -> str:
        return key_of(self.digests, photo.name)

    def stored_features(self, photo: Photo, turn: int, small: bool = False) -> Features:
        with hloc.reading(self.feature_file) as file:
            found = hloc.read_features(file, photo)
        if found is None:
            raise ImageError(f"{self.feature_file.name} has no keypoints of {photo.name}")
        xy = found.keypoints
        return Features(xy, found.scores, found.image_size, descriptors=xy[:, :0], checkpoint="hloc")

    def match_key(self, pair: Pair) -> str:
        return key_of(super().match_key(pair), *(self.photos[i].name for i in pair))

    def matches(self, pair: Pair, effort: int | None = None) -> Matches:
        first, second = (self.photos[i] for i in pair)

        def match() -> Matches:
            features = self.features(first, 0), self.features(second, 0)
            with hloc.reading(self.match_file) as file:
                matches = hloc.read_matches(file, (first.name, second.name), *features)
            if self.chain.refine:
                pictures = self.picture(first, 0), self.picture(second, 0)
                matches = refine(matches, *pictures, features[0], rounds=self.chain.growth_rounds)
            return matches

        return self.remembered_matches(self.match_key(pair), pair, match)
