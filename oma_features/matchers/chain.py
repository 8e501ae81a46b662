"""The way from two pictures to their matches, the same for one pair as for a collection."""

from dataclasses import dataclass

from oma_features.core.images import Picture
from oma_features.core.types import Features, Matches
from oma_features.matchers.refinement import refine
from oma_features.matchers.turns import (
    SURE_SUPPORT,
    TURNS,
    UPRIGHT_FAVOUR,
    evidence,
    scout,
    support,
    turned,
    turned_back,
)
from oma_features.zoo.dense import DenseMatcher
from oma_features.zoo.extractors import Extractor
from oma_features.zoo.matchers import ImageMatcher, Matcher
from oma_features.zoo.merging import Merged


@dataclass(frozen=True)
class MatchingChain:
    """Extract, match and, if asked, refine."""

    extractor: Extractor
    matcher: Matcher | ImageMatcher
    max_keypoints: int
    max_size: int
    refine: bool
    growth_rounds: int

    def extract(self, picture: Picture) -> Features:
        return self.extractor.extract(picture, max_keypoints=self.max_keypoints)

    def prepare(self, picture: Picture) -> Picture:
        """Do once for a picture what the matcher would otherwise do in each of its pairs."""
        return self.matcher.prepare(picture) if isinstance(self.matcher, DenseMatcher) else picture

    def match(self, picture0: Picture, picture1: Picture, features0: Features, features1: Features) -> Matches:
        if isinstance(self.matcher, DenseMatcher):  # It aligns its own matches.
            return self.matcher.match(picture0, picture1)
        if isinstance(self.matcher, ImageMatcher):
            matches = self.matcher.match(picture0, picture1)
        elif isinstance(self.extractor, Merged):
            matches = self.extractor.match_with(self.matcher, features0, features1)
        else:
            matches = self.matcher.match(features0, features1)
        return refine(matches, picture0, picture1, features0, rounds=self.growth_rounds) if self.refine else matches

    def match_in_any_turn(
        self, picture0: Picture, picture1: Picture, features0: Features, features1: Features
    ) -> Matches:
        """`match`, with the second picture given the quarter turn that suits the first."""
        turn = 0
        if not self.extractor.oriented and support(features0, features1, self.max_size).total < SURE_SUPPORT:
            scouts = [scout(self.extractor, picture1, turn) for turn in TURNS]
            turn = int((evidence(scout(self.extractor, picture0, 0), scouts) * UPRIGHT_FAVOUR).argmax())
        picture1 = turned(picture1, turn)
        features1 = self.extract(picture1) if turn else features1
        return turned_back(self.match(picture0, picture1, features0, features1), 0, turn)
