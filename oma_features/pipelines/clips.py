"""A video as the photos of a reconstruction. Its chosen frames go into the store one by one, and into `images/`."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from oma_features.core.devices import using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import sha256
from oma_features.core.images import SUFFIXES
from oma_features.core.photos import Photo, mask_index, read_photo, with_mask
from oma_features.core.progress import progress_bar
from oma_features.core.video import (
    Bookmark,
    Decoded,
    decode,
    expected_frames,
    frame_jpeg,
    frame_path,
    require_size,
    runs_of,
)
from oma_features.pipelines.outputs import digest_of, input_folders
from oma_features.pipelines.settings import Settings
from oma_features.sfm.frame_choice import REASONS, Choice, every_nth, sharp_and_distinct
from oma_features.sfm.store import STORE, Arrays, Store, key_of

log = logging.getLogger(__name__)

REVISION = 1  # As in `sfm/collection.py`.
STEPS = {"fast": 1.3, "balanced": 1.0, "best": 0.7}  # Of `view_change` between kept frames, at most.
FEW_KEPT, MAX_KEPT = 12, 10_000
KEPT = len(REASONS)  # A frame's verdict is this, or the position of its reason.
BOOKMARK = [f"bookmark.{name}" for name in Bookmark._fields]


def is_video(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in SUFFIXES


class Clip:
    def __init__(self, path: Path, out: Path, masks: Path | None, every: int | None, settings: Settings) -> None:
        if every is not None and (type(every) is not int or every < 1):
            raise InputError(f"every must be a whole number from 1, not {every!r}")
        if not path.is_file():  # A pipe could not be hashed and then decoded.
            cause = "is not a file" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}: give a folder of images, or a video file")
        self.expected = expected_frames(path)
        for folder in (out / "images", *out.glob("sparse/[0-9]*"), out / ".staging", out / ".previous"):
            if path.resolve().is_relative_to(folder.resolve()):
                raise InputError(f"{path} lies in {folder}, which the run replaces: move it, or give another --out")
        self.path, self.out, self.masks, self.every, self.settings = path, out, masks, every, settings
        self.foreseen = self.expected // every if every else 0  # Frames that will be kept, as far as the header tells.
        self.check_count(self.foreseen)
        self.mask_names = mask_index(masks) if masks else {}
        self.decoded = 0

    def check_count(self, kept: int) -> None:
        if kept > MAX_KEPT:
            raise InputError(
                f"{self.path} gives more than {MAX_KEPT} frames to match: cut it shorter, or take fewer with --every"
            )

    def write_frames(
        self, staging: Path, check: Callable[[Sequence[Photo]], object]
    ) -> tuple[list[Photo], dict[str, float], dict[str, Any]]:
        """The photos in `staging/images`, their times and the notes for summary.json. `check` sees the first early."""
        digest, step = sha256(self.path), STEPS[self.settings.preset]
        with Store(self.out / STORE) as store, using_threads(self.settings.threads) as threads:
            for finer in (1, 3):  # A short move still needs enough views.
                key = key_of("frames", REVISION, digest, self.every, None if self.every else step / finer)
                photos, times, verdicts = self.unpack(self.records(store, key, step / finer, threads), staging, check)
                if len(photos) >= min(FEW_KEPT, len(verdicts)) or self.every:
                    break
        others = {reason: np.flatnonzero(verdicts == i).tolist() for i, reason in enumerate(REASONS)}
        passed = {why: {"count": len(each), "frames": ", ".join(runs_of(each))} for why, each in others.items() if each}
        if len(photos) < 2:
            causes = "".join(f", {each['count']} {reason}" for reason, each in passed.items())
            fix = "give a lower --every" if self.every else "film while the camera or the object moves"
            raise InputError(
                f"A reconstruction needs two or more views; of the {len(verdicts)} frames of {self.path}, "
                f"{len(photos)} kept{causes}: {fix}"
            )
        log.info("Kept %d of %d frames", len(photos), len(verdicts))
        video = {"file": str(self.path.resolve()), "frames": len(verdicts), "every": self.every}
        video |= {"decoded": self.decoded, "passed_over": passed}
        # The pictures are beside the model, wherever the folder is moved.
        notes: dict[str, Any] = input_folders(self.path, self.masks) | {"image_folder": None}
        return photos, times, notes | {"video": video, "files": {"images": digest_of(staging / "images")}}

    def unpack(
        self, records: Iterator[Arrays], staging: Path, check: Callable[[Sequence[Photo]], object]
    ) -> tuple[list[Photo], dict[str, float], np.ndarray]:
        photos, times, verdicts = [], {}, []
        shutil.rmtree(staging / "images", ignore_errors=True)
        (staging / "images").mkdir()
        with progress_bar("Choosing frames", self.expected, self.settings.progress) as advance:
            for record in records:
                verdicts.append(record["verdicts"])
                for _ in record["verdicts"]:
                    advance()
                if "jpeg" not in record:
                    continue
                path = frame_path(staging, record["number"].item())
                path.write_bytes(record["jpeg"].data)
                photo = read_photo(path.parent, path.name)
                photos.append(with_mask(photo, self.masks, self.mask_names) if self.masks else photo)
                if np.isfinite(time := record["time"].item()):
                    times[photo.name] = round(time, 6)
                if len(photos) == 1:
                    check(photos)
                self.check_count(len(photos))
        return photos, times, np.concatenate(verdicts)

    def records(self, store: Store, key: str, step: float, threads: int) -> Iterator[Arrays]:
        """One for each stretch of frames, and an empty one to end. Those that the store lacks go on from its last."""
        last, done, fresh = None, 0, None

        def compute() -> Arrays:
            nonlocal fresh
            fresh = fresh or self.choose(last, done, step, threads)
            return next(fresh, {})

        for position in count():
            record = store.remember(key_of(key, position), compute)
            if not record:
                return
            yield record
            last, done = record, done + len(record["verdicts"])

    def choose(self, last: Arrays | None, done: int, step: float, threads: int) -> Iterator[Arrays]:
        """The records of the frames from number `done`, which follow the record `last`."""
        if last and "jpeg" not in last:
            return
        start = Bookmark._make(last[name].item() for name in BOOKMARK) if last and BOOKMARK[0] in last else None
        frames, kept = self.frames(start, threads), None
        if last:
            kept = next(frame for frame in frames if frame.number == last["number"].item())
        rest = (frame for frame in frames if frame.number >= done)
        for choice in every_nth(rest, self.every) if self.every else sharp_and_distinct(rest, step, kept):
            yield record_of(choice, done)
            done += len(choice.reasons)

    def frames(self, start: Bookmark | None, threads: int) -> Iterator[Decoded]:
        size = None
        for frame in decode(self.path, start, threads):
            size = size or frame.size
            require_size(self.path, frame.number, frame.size, size)
            self.decoded += 1
            yield frame


def record_of(choice: Choice, first: int) -> Arrays:
    """`first` is the number of the stretch's first frame."""
    record = {"verdicts": np.array([REASONS.index(reason) for reason in choice.reasons], np.uint8)}
    if frame := choice.kept:
        record["verdicts"][frame.number - first] = KEPT
        record |= {"number": np.array([frame.number]), "time": np.array([frame.time])}
        record["jpeg"] = frame_jpeg(frame.pixels())
        if frame.bookmark:
            record |= {name: np.array([value]) for name, value in zip(BOOKMARK, frame.bookmark, strict=True)}
    return record
