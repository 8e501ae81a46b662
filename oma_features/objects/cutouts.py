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
        count = len(self.anchors)
        return int(self.found_in(self, self.anchors, np.tile(np.eye(2), (count, 1, 1))).aligned.sum())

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

    def found_in(self, other: "Cutout", ends: np.ndarray, affines: np.ndarray) -> Followed:
        rows, nothing = np.arange(len(ends)), np.zeros(len(ends), bool)
        guess = Followed(
            rows, ends.astype(np.float32), affines.astype(np.float32), np.full(len(ends), REACH_PX), nothing
        )
        return sharpened(guess, self.anchors, self.picture, other.picture, REACH_PX)


def track(source: Cutout, previous: Cutout, seen: Followed, current: Cutout) -> Followed:
    """The source's anchors that align in the current frame, given where they were `seen` in the previous one.

    Flow and patches both start from the source itself, so errors do not add up from frame to frame.
    """
    starts = np.column_stack([source.anchors, np.ones(len(source.anchors))])
    expected = current.crop.from_image(previous.crop.to_image(seen.ends) + current.middle - previous.middle)
    affine = np.linalg.lstsq(starts[seen.rows], expected)[0].T
    drawn = cv2.warpAffine(
        current.picture.grey, affine, source.picture.size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )
    levels = (cv2.convertScaleAbs(grey, alpha=255) for grey in (source.picture.grey, drawn))
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(*levels, None)
    x, y = source.anchors.round().astype(int).T
    starts[:, :2] += flow[y, x]
    found = source.found_in(current, starts @ affine.T, np.tile(affine[:, :2], (len(starts), 1, 1)))
    return Followed(*(column[found.aligned] for column in found))


def change_of_view(starts: np.ndarray, ends: np.ndarray) -> float:
    """About how far an object has turned, in radians, by what no similarity explains. Zoom and roll count half."""
    first, second = ((xy - xy.mean(0)) @ np.array([1, 1j]) for xy in (starts, ends))
    factor = np.vdot(first, second) / np.vdot(first, first)
    parallax = np.percentile(np.abs(second / factor - first), 65) / np.sqrt(np.mean(np.abs(first) ** 2))
    return float(max(3 * parallax, 0.5 * abs(np.log(factor))))
