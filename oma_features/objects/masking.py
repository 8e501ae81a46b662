"""Tracked masks that a killed run does not have to track again."""

import hashlib
from functools import cached_property

import cv2
import numpy as np

from oma_features.core.files import PathLike
from oma_features.core.images import Picture
from oma_features.objects.masks import MaskTracker
from oma_features.objects.prompts import Prompt
from oma_features.objects.sam2 import SAM2
from oma_features.sfm.store import Arrays, Store, key_of

REVISION = 1  # As in `sfm/collection.py`.


class StoredMasks:
    """A mask's key covers all frames and prompts up to its own, since they all decide it."""

    def __init__(self, model: PathLike | SAM2, device: str, weights: PathLike | None, store: Store) -> None:
        self.choice, self.store = (model, device, weights), store
        named = SAM2.find_checkpoint(model) if isinstance(model, str) else None
        self.checkpoint = named or self.tracker.model.checkpoint
        self.key = key_of("masks", REVISION, named.name if named else self.tracker.model.fingerprint())
        self.first: Picture | None = None  # The first prompted frame, with its mask.
        self.missed: Picture | None = None  # The latest one with a mask that the tracker has not seen.
        self.computed, self.used = 0, False

    @cached_property
    def tracker(self) -> MaskTracker:
        return MaskTracker(*self.choice)

    def given(self, picture: Picture) -> None:
        """Take note of a frame with a ready mask, from which tracking may have to go on."""
        assert picture.mask is not None
        self.key = key_of(self.key, digest(picture.pixels), digest(picture.mask))
        self.first, self.missed = self.first or picture, picture

    def add(self, picture: Picture, prompt: Prompt | None) -> np.ndarray:
        parts = [picture.pixels]
        if prompt is not None:
            mask = prompt.read_mask(picture.size)
            parts += prompt.points(picture.size) if mask is None else [mask]
        self.key = key_of(self.key, *map(digest, parts))
        stored, self.used = self.key in self.store, True

        def track() -> Arrays:
            for earlier in dict.fromkeys([self.first, self.missed] if self.missed else []):
                assert earlier is not None
                self.tracker.add(earlier, Prompt(earlier.mask))
            self.missed, self.computed = None, self.computed + 1
            return {"png": cv2.imencode(".png", self.tracker.add(picture, prompt).view(np.uint8))[1]}

        found = np.asarray(cv2.imdecode(self.store.remember(self.key, track)["png"], cv2.IMREAD_GRAYSCALE)) > 0
        if found.any():
            masked = Picture(picture.pixels, picture.size, found)
            self.first, self.missed = self.first or masked, masked if stored else None
        return found


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
