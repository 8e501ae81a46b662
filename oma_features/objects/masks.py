"""The object's mask in every frame of a video, from one prompt."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from oma_features.core.devices import find_device, has_bfloat16
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import Picture
from oma_features.core.types import Size
from oma_features.objects.outlines import Outline, Window, carried, corners_of, resized, sharpened
from oma_features.objects.prompts import BOTTOM_RIGHT, OFF, TOP_LEFT, Prompt
from oma_features.objects.sam2 import SAM2, Memory, Segment

SIDE = 320  # Of the square that SAM sees. It was trained at 1024, but on whole frames.
PROMPT_SIDE = 512
RECENT = 2
MAX_DOUBT = 0.15
MAX_CARRIED = 6  # Frames in a row without SAM.
MIN_QUALITY = 0.4  # Of a mask by SAM's own estimate, which drops sooner than its belief that the object is there.
RETURN_PRESENCE = 2.0  # An object that was lost has to be found with more certainty than one that is followed.


class Sighting(NamedTuple):
    outline: Outline
    maps: list[Tensor]
    segment: Segment


class MaskTracker:
    """Follows one object through a video, a frame at a time, without looking ahead and in constant memory.

    `model` is `sam2`, a larger one such as `sam2.large`, a folder that transformers saved, or a loaded `SAM2`.

    SAM 2.1 sees a small window around the object, and remembers the first prompt, the latest, and its last two
    answers. It runs only when optical flow and colour, which carry the mask in between, are in doubt. A lost object is
    sought in every frame that has changed. A part that was hidden at the prompt and looks unlike the rest may be left
    out, and a twin of a lost object may be taken for it: a further prompt corrects both.

    To go on after a stop, give a new tracker the first prompt again, and then the last frame that showed the object
    with its mask as the prompt.
    """

    def __init__(
        self, model: PathLike | SAM2 = "sam2", device: str | torch.device = "cpu", weights: PathLike | None = None
    ) -> None:
        if not isinstance(model, SAM2):
            target = find_device(device)
            model = SAM2.from_pretrained(model, weights=weights).to(target)
            if has_bfloat16(target):
                model.lower_precision()
        self.model = model
        self.size: Size | None = None
        self.prompted: list[Memory] = []
        self.overview: list[Memory] = []  # The first prompt in its whole frame, which is how a search sees it.
        self.recent: deque[Memory] = deque(maxlen=RECENT)
        self.last: Outline | None = None  # From the last prompt, or SAM's last sight of the object.
        self.age = 0  # Frames since then.
        self.searched: np.ndarray | None = None  # While it is lost: a thumbnail of the last frame searched.

    @torch.inference_mode()
    def add(self, picture: Picture, prompt: Prompt | None = None) -> np.ndarray:
        """The next frame's mask, (H, W) bool at `picture.size`. Empty before any prompt, and while the object is lost.

        A prompt's mask comes back as it is, and a box outlines the object afresh. Clicks alone correct the mask of an
        object that is being followed.
        """
        self.size = self.size or picture.size
        if picture.size != self.size:
            raise InputError(f"The frames change size from {self.size} to {picture.size}: give one size")
        if prompt is not None:
            mask = prompt.read_mask(picture.size)
            mask = self.pointed_out(picture, *prompt.points(picture.size)) if mask is None else mask
            self.restart(picture, mask)
            return mask
        outline = self.follow(picture, self.last) if self.last else None
        return outline.mask(picture) if outline else np.zeros(picture.size[::-1], bool)

    def restart(self, picture: Picture, mask: np.ndarray) -> None:
        outline = Outline.of(mask, picture, Window.around(picture.to_working(corners_of(mask)), picture), SIDE)
        if not (outline.levels > 0).any():
            raise InputError("The mask is too small or too thin to follow: paint the whole object")
        self.prompted[1:] = [self.memory_of(outline)]
        self.overview = self.overview or [self.memory_of(Outline.of(mask, picture, Window.whole(picture), SIDE))]
        self.recent.clear()  # They may hold the very mistake that the prompt corrects.
        self.last, self.age, self.searched = outline, 0, None

    def memory_of(self, outline: Outline) -> Memory:
        return self.model.remember(self.model.encode(outline.pixels), outline.levels > 0)

    def follow(self, picture: Picture, last: Outline) -> Outline | None:
        found = None
        if self.searched is None:
            moved, doubt = carried(last, last.window.square(picture.bytes, SIDE))
            self.age += 1
            if doubt < MAX_DOUBT and self.age <= MAX_CARRIED and not moved.is_cut(picture):
                return moved
            corners = [last.corners, moved.corners] if np.isfinite(doubt) else [last.corners]
            found = self.look_around(picture, np.vstack(corners), moved)
        if (found := found or self.search(picture, last)) is None:
            return None
        # SAM's own mask: if it learned from what colour changed, an error of colour would feed itself.
        own = resized(found.segment.logits, (SIDE, SIDE)) > 0
        self.recent.appendleft(self.model.remember(found.maps, own, found.segment.pointer))
        self.last, self.age, self.searched = found.outline, 0, None
        return found.outline

    def search(self, picture: Picture, last: Outline) -> Sighting | None:
        whole = Window.whole(picture)
        thumbnail = whole.square(picture.bytes, 64)
        if self.searched is not None and cv2.absdiff(thumbnail, self.searched).max() < 16:
            return None
        self.searched = thumbnail
        glimpse = self.look(picture, whole, [*self.prompted, *self.overview])
        # A small object is easily missed in the whole frame, but often comes back where it was last seen.
        if glimpse is None and np.prod(last.window.size) > np.prod(whole.size) / 8:
            return None
        found = self.look_around(picture, (glimpse.outline if glimpse else last).corners)
        return found if found and found.segment.presence > RETURN_PRESENCE else None

    def look_around(self, picture: Picture, xy: np.ndarray, expected: Outline | None = None) -> Sighting | None:
        found = self.look(picture, Window.around(xy, picture), self.prompted, expected)
        if found and found.outline.is_cut(picture):
            return self.look(picture, Window.around(found.outline.corners, picture, 0.4), self.prompted, expected)
        return found

    def look(
        self, picture: Picture, window: Window, prompted: list[Memory], expected: Outline | None = None
    ) -> Sighting | None:
        pixels = window.square(picture.bytes, SIDE)
        maps = self.model.encode(pixels)
        best, *others = self.model.segment(self.model.recall(maps, prompted, self.recent))
        if best.presence <= 0 or best.quality < MIN_QUALITY:
            return None
        if expected:
            # Left to itself, SAM comes to prefer one clean part of an object that has several.
            levels = expected.levels_in(window, SIDE // 4)
            best = max(best, *others, key=lambda segment: segment.quality - disagreement(segment.logits, levels))
        outline = Outline(window, pixels, sharpened(pixels, best.logits))
        plausible = 0 < np.mean(outline.levels > 0) < 0.98  # A lost mask may also flood the picture.
        return Sighting(outline, maps, best) if plausible else None

    def pointed_out(self, picture: Picture, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The mask that a box and clicks stand for."""
        xy = picture.to_working(points)
        if TOP_LEFT in labels:
            outline = self.outlined(picture, Window.around(xy, picture), xy, labels)
        elif self.last and self.searched is None:
            window = Window.around(np.vstack([xy, self.last.corners]), picture, 0.25)
            outline = self.outlined(picture, window, xy, labels, recall=True)
        elif (labels == OFF).all():
            raise InputError("The prompt only says what the object is not: add a box, or a click on the object")
        else:
            # The whole frame says only roughly what was clicked. Its box, seen from close by, gives the outline.
            xy = np.vstack([self.outlined(picture, Window.whole(picture), xy, labels).corners, xy])
            outline = self.outlined(picture, Window.around(xy, picture), xy, np.r_[TOP_LEFT, BOTTOM_RIGHT, labels])
        return outline.mask(picture)

    def outlined(
        self, picture: Picture, window: Window, xy: np.ndarray, labels: np.ndarray, recall: bool = False
    ) -> Outline:
        side, prompted = (SIDE, self.prompted) if recall else (PROMPT_SIDE, [])
        pixels = window.square(picture.bytes, side)
        maps = self.model.recall(self.model.encode(pixels), prompted, self.recent)
        segments = self.model.segment(maps, window.to_square(xy, side), labels)
        levels = sharpened(pixels, whole_object(segments).logits)
        if not (levels > 0).any():
            raise InputError("No object was found at the prompt: give a box around the object, or a mask")
        return Outline(window, pixels, levels)


def whole_object(segments: list[Segment]) -> Segment:
    """One click could mean a letter, its label or the bottle. A scan is of the largest, unless that only adds a hand or
    the like to something that SAM is sure of."""
    areas = np.array([np.mean(segment.logits > 0) for segment in segments])
    return segments[0 if segments[0].quality > 0.9 and areas[0] > areas.max() / 3 else int(areas.argmax())]


def disagreement(logits: np.ndarray, levels: np.ndarray) -> float:
    """The area in which the logits contradict levels that are clear, as a share of the object's."""
    return float(np.sum((np.abs(levels) > 2) & (logits * levels < 0)) / (np.sum(levels > 2) + 1))
