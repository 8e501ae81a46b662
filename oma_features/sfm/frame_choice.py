"""Choosing the frames of a video that are worth matching, in one pass that holds only a few of them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oma_features.core.video import Decoded
from oma_features.sfm.view_change import SIDE, Glance, view_change

REASONS = SIMILAR, BLURRED, BLANK, SKIPPED = "similar", "blurred", "blank", "skipped"
BLUR = 0.6  # A frame with less than this share of its neighbour's sharpness is blurred.
# Blur is waited out for so many frames, unless the view runs this many steps away.
PATIENCE, FARTHEST = 6, 2.0


class Choice(NamedTuple):
    """The verdict on the next stretch of frames."""

    kept: Decoded | None  # It lies in the stretch. Only the last stretch may have none.
    reasons: list[str]  # For each frame, why it was passed over. That of the kept one means nothing.


def every_nth(frames: Iterable[Decoded], every: int) -> Iterator[Choice]:
    waiting = 0
    for frame in frames:
        waiting += 1
        if frame.number % every == 0:
            yield Choice(frame, [SKIPPED] * waiting)
            waiting = 0
    yield Choice(None, [SKIPPED] * waiting)


def sharp_and_distinct(frames: Iterable[Decoded], step: float, last: Decoded | None = None) -> Iterator[Choice]:
    """Keep the sharpest frame of those whose view is half a `step` to a whole one from that of the `last` kept.

    Only the last kept frame carries over from one stretch to the next, so a run can go on after any of them.
    """
    stretch = Stretch(step, None if last is None else glance_at(last))
    for frame in frames:
        glance = glance_at(frame)
        while not stretch.take(frame, glance):
            yield stretch.choice()
            stretch = Stretch(step, stretch.best and stretch.best.glance)
    if stretch.best and stretch.blurred(stretch.best.glance):
        stretch.best = None
    yield stretch.choice()


def glance_at(frame: Decoded) -> Glance:
    return Glance(frame.grey(SIDE), frame.time)


class Candidate(NamedTuple):
    frame: Decoded
    glance: Glance


class Stretch:
    """The frames among which the next is chosen."""

    def __init__(self, step: float, anchor: Glance | None) -> None:
        self.step, self.anchor = step, anchor
        self.head_start = 0.0 if anchor else 0.5  # The video's first frame is a candidate itself.
        self.best: Candidate | None = None
        self.sharpness: list[float] = []  # Of each frame; NaN for a blank one.
        self.waited = 0

    def take(self, frame: Decoded, glance: Glance) -> bool:
        """False if the stretch ends before this frame, which it does only once it has a `best`."""
        anchor = self.anchor or glance
        change = np.inf if anchor.blank else self.head_start + view_change(anchor, glance) / self.step
        if change == np.inf and glance.blank:
            self.sharpness.append(np.nan)
            return True
        self.anchor = anchor
        if change >= 1 and self.best:
            if not self.blurred(self.best.glance, glance) or self.waited == PATIENCE or FARTHEST < change < np.inf:
                return False
            self.waited += 1
        if change < 0.25:  # The old view is back, after a jolt or something that passed by.
            self.best, self.waited = None, 0
        elif change >= 0.5 and (not self.best or glance.sharpness > self.best.glance.sharpness) and not glance.blank:
            self.best = Candidate(frame, glance)
        self.sharpness.append(glance.sharpness)
        return True

    def blurred(self, glance: Glance, *others: Glance) -> bool:
        return any(glance.sharpness < BLUR * other.sharpness for other in (self.anchor, *others) if other)

    def choice(self) -> Choice:
        ends = [each.sharpness for each in (self.anchor, self.best and self.best.glance) if each]
        usual = (max if self.head_start else min)(ends, default=0)
        reasons = [BLANK if np.isnan(each) else BLURRED if each < BLUR * usual else SIMILAR for each in self.sharpness]
        return Choice(self.best and self.best.frame, reasons)
