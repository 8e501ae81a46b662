"""How sharp a video frame is, and how far its view is from an earlier one's, judged on small grey copies."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

SIDE = 480  # Of the copies. Lengths below are in their pixels.
CELL = 16  # Each cell gives one corner, so that a faint object before a busy background gets its share.
WINDOW = 9
MIN_CORNER = 1e-4  # That of a step of about ten grey levels; sensor noise and banding stay below.
MIN_POINTS = 8
MIN_LIKENESS = 0.6
STILL_PX = 1.0
MIN_SPREAD = 24.0

# Each of these alone is a change of 1: a pan by an eighth of the picture, or some 6° around an object.
SHIFT, WARP = 0.4, 0.12  # In units of the points' spread.
LOST_SHARE = 0.7
CHURN_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Glance:
    grey: np.ndarray  # With a long side of `SIDE`.
    time: float

    @cached_property
    def sharpness(self) -> float:
        """Fine detail along the axis that has less, since motion blurs only one way. Comparable within a scene."""
        bends = (cv2.Sobel(self.grey, cv2.CV_16S, dx, 2 - dx, ksize=3) for dx in (0, 2))
        return min(cv2.norm(bend) for bend in bends)

    @cached_property
    def levelled(self) -> np.ndarray:
        """The same at any exposure."""
        mean, deviation = (value.item() for value in cv2.meanStdDev(self.grey))
        gain = 40 / max(deviation, 1)
        return cv2.addWeighted(self.grey, gain, self.grey, 0, 128 - gain * mean)

    @cached_property
    def corners(self) -> np.ndarray:
        """(N, 2) float32."""
        rows, columns = (np.array(self.grey.shape) - WINDOW).clip(0) // CELL
        strength = cv2.cornerMinEigenVal(cv2.GaussianBlur(self.grey, (0, 0), 1), 5)
        strength = strength[WINDOW // 2 :, WINDOW // 2 :][: rows * CELL, : columns * CELL]
        cells = strength.reshape(rows, CELL, columns, CELL).swapaxes(1, 2).reshape(rows, columns, CELL**2)
        row, column = np.nonzero(cells.max(2) > MIN_CORNER)
        y, x = np.divmod(cells.argmax(2)[row, column], CELL)
        return np.column_stack([column * CELL + x, row * CELL + y]).astype(np.float32) + WINDOW // 2

    @cached_property
    def corner_patches(self) -> np.ndarray:
        return self.patches(self.corners)

    @property
    def blank(self) -> bool:
        return len(self.corners) < MIN_POINTS

    def patches(self, xy: np.ndarray) -> np.ndarray:
        """Rows of unit length and zero mean. They skip every other pixel, and so forgive a little blur."""
        steps = np.mgrid[-6:7:2, -6:7:2].reshape(2, -1).astype(np.float32)
        x, y = xy.T[:, :, None] + steps[:, None]
        values = cv2.remap(self.levelled, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype(np.float32)
        values -= values.mean(1, keepdims=True)
        return values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-6)


def view_change(old: Glance, new: Glance) -> float:
    """0 for the same view, about 1 for one that is worth keeping beside it, and infinite if they share too little.

    Always tracking from `old`, which must not be blank, lets no drift add up in a pause.
    """
    start, stop = old.corners, (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.1)
    end, status, _ = cv2.calcOpticalFlowPyrLK(
        old.levelled, new.levelled, start, None, winSize=(WINDOW, WINDOW), maxLevel=4, criteria=stop
    )
    found = status.ravel().astype(bool) & ((old.corner_patches * new.patches(end)).sum(1) > MIN_LIKENESS)
    lost, start, end = np.count_nonzero(~found), start[found], end[found]
    if len(start) < max(MIN_POINTS, (1 - LOST_SHARE) * len(found)):
        return np.inf

    # What moves against the rest, as on a turntable, is measured by its own size. A logo that stays put is not.
    _, with_rest = cv2.estimateAffinePartial2D(start, end, ransacReprojThreshold=STILL_PX, maxIters=50, refineIters=0)
    apart = (with_rest.ravel() == 0) & (np.linalg.norm(end - start, axis=1) > STILL_PX)
    own = motion(start[apart], end[apart]) if apart.sum() >= MIN_POINTS else 0.0
    # A part that cannot be followed may be an object that spins, or only water: it gets a frame now and then.
    churn = (new.time - old.time) / CHURN_SECONDS if lost > max(MIN_POINTS, apart.sum()) else 0.0
    return float(np.nanmax([motion(start, end), own, churn]))


def motion(start: np.ndarray, end: np.ndarray) -> float:
    """Points that move together show less that is new than points that move against each other."""
    shift = np.median(end - start, axis=0)
    warp = np.median(np.linalg.norm(end - start - shift, axis=1))
    spread = np.median(np.linalg.norm(start - np.median(start, axis=0), axis=1))
    return float((np.linalg.norm(shift) / SHIFT + warp / WARP) / max(spread, MIN_SPREAD))
