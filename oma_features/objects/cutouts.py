"""A frame's object, cut out, and following its points cheaply from one frame to the next."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from oma_features.core.images import Picture
from oma_features.zoo.crops import Crop, Foreground, crop_to_mask
from oma_features.zoo.sampling import Followed, anchors_of, sharpened

SIDES = (64, 448)  # Of the root of a cutout's area.
ANCHORED_SIDE = 210  # Anchors are spaced as if the mask had the area of a square of this side.
GRID_STEPS = 110  # The dense cloud has this many rays along the root of its area.
REACH_PX = 3.0
MIN_FLOW_SIDE = 48  # On a strip under 32 pixels high, OpenCV's flow crashes the process.
FLOW_ERROR_PX = 0.5


@dataclass(frozen=True, eq=False)
class Cutout:
    """All matching is between cutouts, and in their pixels, so that its cost does not grow with the video's size."""

    frame: int
    crop: Crop

    @classmethod
    def of(cls, picture: Picture, frame: int) -> "Cutout":
        return cls(frame, crop_to_mask(picture, SIDES, 1))

    @cached_property
    def picture(self) -> Foreground:
        return Foreground(self.crop.pixels, (self.crop.mask.shape[1], self.crop.mask.shape[0]), self.crop.mask)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.crop.pixels.tobytes() + np.packbits(self.crop.mask).tobytes()).hexdigest()

    @cached_property
    def anchors(self) -> np.ndarray:
        side = round(ANCHORED_SIDE / max(self.crop.mask.mean(), 0.15) ** 0.5)
        return anchors_of(self.picture, crop_to_mask(self.picture, (side, side), 1))

    @cached_property
    def alignable(self) -> int:
        """How many anchors have a patch that could be found again."""
        return len(self.found_in(self, self.anchors, np.eye(2)).rows)

    @property
    def step(self) -> int:
        return max(1, round(self.crop.mask.size**0.5 / GRID_STEPS))

    @property
    def grid(self) -> np.ndarray:
        return (self.step * np.argwhere(self.crop.mask[:: self.step, :: self.step])[:, ::-1]).astype(np.float32)

    @cached_property
    def middle(self) -> np.ndarray:
        """Of the mask, in the frame's pixels."""
        moments = cv2.moments(self.crop.mask.view(np.uint8))
        return self.crop.to_image(np.array([moments["m10"], moments["m01"]]) / max(moments["m00"], 1))

    def colours_at(self, xy: np.ndarray) -> np.ndarray:
        x, y = xy.round().astype(int).T
        return self.picture.bytes[y, x]

    def as_seen(self, ends: np.ndarray, affine: np.ndarray, error: float) -> Followed:
        """All anchors, at these places."""
        count, affines = len(ends), np.tile(affine.astype(np.float32), (len(ends), 1, 1))
        return Followed(
            np.arange(count), ends.astype(np.float32), affines, np.full(count, error), np.zeros(count, bool)
        )

    def found_in(self, other: "Cutout", ends: np.ndarray, affine: np.ndarray) -> Followed:
        """The anchors whose patches align near these places."""
        found = sharpened(self.as_seen(ends, affine, REACH_PX), self.anchors, self.picture, other.picture, REACH_PX)
        return found.only(found.aligned)


def track(source: Cutout, previous: Cutout, seen: Followed, current: Cutout) -> Followed:
    """The source's anchors that align in the current frame, given where they were `seen` in the previous one.

    Flow and patches both start from the source itself, so errors do not add up from frame to frame.
    """
    starts = np.column_stack([source.anchors[seen.rows], np.ones(len(seen.rows))])
    affine = np.linalg.lstsq(starts, expected_in(current, previous, seen.ends))[0].T
    return source.found_in(current, flowed(source, source.anchors, affine, current), affine[:, :2])


def carry(matched: Cutout, seen: Followed, current: Cutout) -> Followed:
    """Points of a frame shortly before, moved by optical flow alone: for surfaces on which no patch aligns."""
    origin, *axes = expected_in(current, matched, np.array([[0, 0], [1, 0], [0, 1]]))
    ends = flowed(matched, seen.ends, np.column_stack([*(axes - origin), origin]), current)
    found = seen._replace(ends=ends.astype(np.float32), errors=np.hypot(seen.errors, FLOW_ERROR_PX))
    return found.only(current.picture.allows(ends))


def expected_in(current: Cutout, previous: Cutout, xy: np.ndarray) -> np.ndarray:
    """Where points would be if they moved as the mask did."""
    return current.crop.from_image(previous.crop.to_image(xy) + current.middle - previous.middle)


def flowed(source: Cutout, xy: np.ndarray, affine: np.ndarray, current: Cutout) -> np.ndarray:
    """The source's points in the current cutout: by an affine map, and the optical flow that it leaves."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    drawn = cv2.warpAffine(current.picture.grey, affine, source.picture.size, flags=flags)
    levels = [cv2.convertScaleAbs(grey, alpha=255) for grey in (source.picture.grey, drawn)]
    levels = [np.pad(each, [(0, max(0, MIN_FLOW_SIDE - side)) for side in each.shape], "edge") for each in levels]
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(levels[0], levels[1], None)  # type: ignore[call-overload]
    x, y = xy.round().astype(int).T
    return (xy + flow[y, x]) @ affine[:, :2].T + affine[:, 2]


def change_of_view(starts: np.ndarray, ends: np.ndarray) -> float:
    """About how far an object has turned, in radians, by what no similarity explains. Zoom and roll count half."""
    first, second = ((xy - xy.mean(0)) @ np.array([1, 1j]) for xy in (starts, ends))
    factor = np.vdot(first, second) / np.vdot(first, first)
    parallax = np.percentile(np.abs(second / factor - first), 65) / np.sqrt(np.mean(np.abs(first) ** 2))
    return float(max(3 * parallax, 0.5 * abs(np.log(factor))))
