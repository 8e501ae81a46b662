"""The way from two pictures to their matches, the same for one pair as for a collection."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from oma_features.core.images import Picture
from oma_features.core.types import Features, Matches
from oma_features.matchers.refinement import refine
from oma_features.matchers.tilts import FLOORS, UPRIGHT, WALLS, Tilt, tilted_back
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

WEAK_SHARE = 0.2  # Of `max_keypoints`, or of what a small picture has room for. A pair with fewer matches is weak.
PIXELS_A_KEYPOINT = 150
BEST_FLOORS = 2

Tilted = Callable[[Tilt], Features]  # The features of a picture's tilted copies.


@dataclass(frozen=True)
class MatchingChain:
    """Extract, match and, if asked, refine."""

    extractor: Extractor
    matcher: Matcher | ImageMatcher
    max_keypoints: int
    max_size: int
    refine: bool
    growth_rounds: int
    effort: int = 0  # For a weak pair: 1 also tries it tilted as for walls, and 2 as for floors too.

    @property
    def exact(self) -> bool:
        """Whether quick comparisons keep to float32, as the extractor does."""
        return self.extractor.compute_dtype == torch.float32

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
        else:
            matches = self.assign(features0, features1)
        return refine(matches, picture0, picture1, features0, rounds=self.growth_rounds) if self.refine else matches

    def assign(self, features0: Features, features1: Features) -> Matches:
        assert isinstance(self.matcher, Matcher)
        if isinstance(self.extractor, Merged):
            return self.extractor.match_with(self.matcher, features0, features1)
        return self.matcher.match(features0, features1)

    @property
    def can_widen(self) -> bool:
        """Unrefined matches index the picture's own keypoints, which a tilted copy lacks."""
        return self.refine and isinstance(self.matcher, Matcher)

    def widen(
        self, matches: Matches, picture0: Picture, picture1: Picture, tilted0: Tilted, tilted1: Tilted, effort: int
    ) -> Matches:
        """Add to the result of `match` what tilted copies of the pictures give."""
        floors = FLOORS if effort > 1 else []
        floors = sorted(
            floors, key=lambda both: -support(tilted0(both[0]), tilted1(both[1]), 2 * self.max_size, self.exact).total
        )
        more = [
            tilted_back(self.assign(tilted0(both[0]), tilted1(both[1])), both, picture0, picture1)
            for both in WALLS + floors[:BEST_FLOORS]
        ]
        return refine([matches, *more], picture0, picture1, tilted0(UPRIGHT), rounds=self.growth_rounds)

    def widens(self, matches: Matches, effort: int) -> bool:
        room = min(math.prod(matches.image_size0), math.prod(matches.image_size1)) / PIXELS_A_KEYPOINT
        return effort > 0 and self.can_widen and len(matches) < WEAK_SHARE * min(self.max_keypoints, room)

    def match_in_any_turn(
        self, picture0: Picture, picture1: Picture, features0: Features, features1: Features
    ) -> Matches:
        """`match`, with the second picture given the quarter turn that suits the first."""
        turn = 0
        if (
            not self.extractor.oriented
            and support(features0, features1, self.max_size, self.exact).total < SURE_SUPPORT
        ):
            scouts = [scout(self.extractor, picture1, turn) for turn in TURNS]
            turn = int((evidence(scout(self.extractor, picture0, 0), scouts, self.exact) * UPRIGHT_FAVOUR).argmax())
        picture1 = turned(picture1, turn)
        features1 = self.extract(picture1) if turn else features1
        matches = self.match(picture0, picture1, features0, features1)
        if self.widens(matches, self.effort):
            tilted0, tilted1 = self.tilted(picture0, features0), self.tilted(picture1, features1)
            matches = self.widen(matches, picture0, picture1, tilted0, tilted1, self.effort)
        return turned_back(matches, 0, turn)

    def tilted(self, picture: Picture, upright: Features) -> Tilted:
        return cache(lambda tilt: upright if tilt == UPRIGHT else self.extract(tilt.of(picture)))
