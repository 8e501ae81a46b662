"""Scanning an object one frame at a time."""

import shutil
import weakref
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Unpack

import cv2
import numpy as np

from oma_features.colmap.cameras import Intrinsics
from oma_features.colmap.native import quiet_colmap
from oma_features.core.devices import using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import ImageLike, MaskLike, Picture, load_mask, load_picture
from oma_features.core.photos import Lens, Photo
from oma_features.core.video import frame_jpeg, frame_path
from oma_features.objects.cutouts import Cutout
from oma_features.objects.keyframes import KeyframeGraph
from oma_features.objects.masking import StoredMasks
from oma_features.objects.poses import closed_loops
from oma_features.objects.prompts import Prompt
from oma_features.objects.sam2 import SAM2
from oma_features.pipelines.outputs import Stopwatch, staged
from oma_features.pipelines.scan import Scan
from oma_features.pipelines.scan_writing import Footage, check_length, extras_of, write_scan
from oma_features.pipelines.settings import Options, Settings
from oma_features.sfm.store import Store

MAX_FRAMES = 20_000
MIN_MASK_PIXELS = 200  # Of a smaller mask nothing can be matched.
MAX_CHANGES = {"fast": 0.3, "balanced": 0.2, "best": 0.14}  # Of view between keyframes, in about radians.


@dataclass(frozen=True, eq=False)
class ScanState:
    """What the scanner made of one frame."""

    frame: int
    mask: np.ndarray  # (H, W) bool
    lost: bool  # Whether the frame does not show the object.
    is_keyframe: bool
    source: int | None  # The keyframe that it was matched to. A keyframe is its own.
    matchability: float  # The share of the earlier source's points that it shows.
    keyframes: int  # So far.


class ObjectScanner:
    """Masks, keyframes and matches are found as each frame comes, without looking ahead. `finish` finds the poses.

    `mask` points out the object in the first frame: a mask, or a `Prompt` with a box or clicks.
    With `keyframe_every`, each so many-th frame is a keyframe, whatever it shows.
    """

    def __init__(
        self,
        mask: MaskLike | Prompt | None = None,
        intrinsics: Intrinsics | None = None,
        *,
        segmenter: PathLike | SAM2 = "sam2",
        keyframe_every: int | None = None,
        workspace: tuple[Path, Store] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if keyframe_every is not None and not (type(keyframe_every) is int and keyframe_every > 0):
            raise InputError(f"keyframe_every must be a whole number from 1, not {keyframe_every!r}")
        self.settings = Settings.resolve(options)
        matcher = self.settings.dense_matcher()
        if workspace is None:
            workspace = Path(mkdtemp(prefix="oma-scan-")), Store()
            weakref.finalize(self, shutil.rmtree, workspace[0], ignore_errors=True)
        self.folder, store = workspace
        self.first_prompt = mask if mask is None or isinstance(mask, Prompt) else Prompt(mask)
        self.masks = StoredMasks(segmenter, self.settings.device, self.settings.weights, store)
        self.graph = KeyframeGraph(matcher, store, MAX_CHANGES[self.settings.preset], keyframe_every)
        self.footage, self.watch = Footage(intrinsics), Stopwatch()
        self.graph.closed_loops = partial(loops_in, self.footage, self.settings.seed)
        self.writes_masks = True

    def add(
        self,
        frame: ImageLike | Photo,
        prompt: Prompt | None = None,
        *,
        mask: MaskLike | None = None,
        time: float | None = None,
    ) -> ScanState:
        """Take the next frame. A `prompt` corrects the tracking from here on; a ready `mask` replaces it here."""
        footage, number = self.footage, len(self.footage.photos)
        picture = frame.picture(None) if isinstance(frame, Photo) else load_picture(frame, None, None)
        photo = frame if isinstance(frame, Photo) else self.frame_photo(picture)
        if number == MAX_FRAMES:
            raise InputError(f"A scan takes at most {MAX_FRAMES} frames: cut the video shorter")
        found = picture.mask if mask is None else load_mask(mask, picture.size)
        if prompt is not None and found is not None:
            raise InputError(f"Frame {number} has both a prompt and a ready mask: give one")
        footage.check(photo)
        prompt = prompt or (None if number else self.first_prompt)
        self.watch.lap("read")

        with using_threads(self.settings.threads):
            if found is None and (prompt or self.masks.first):
                found = self.masks.add(picture, prompt)
            elif found is None:
                found = np.zeros(picture.size[::-1], bool)
            elif found.any():
                self.masks.given(replace(picture, mask=found))
            self.watch.lap("masks")
            lost = bool(np.count_nonzero(found) < MIN_MASK_PIXELS)
            footage.photos.append(replace(photo, mask=None))
            footage.times.append(None if time is None or np.isnan(time) else float(time))
            footage.lost += [number] * lost
            matchability = 0.0 if lost else self.graph.add(Cutout.of(replace(picture, mask=found), number))
            self.watch.lap("match")

        if not isinstance(frame, Photo):
            write_picture(photo.path, frame_jpeg(cv2.resize(picture.bytes, picture.size)))
        if self.writes_masks:
            png = cv2.imencode(".png", found * np.uint8(255))[1]
            write_picture((self.folder / "masks" / photo.name).with_suffix(".png"), png)
        self.watch.lap("read")
        source = None if lost or self.graph.source is None else self.graph.source.frame
        return ScanState(number, found, lost, source == number, source, matchability, len(self.graph.keyframes))

    def frame_photo(self, picture: Picture) -> Photo:
        path = frame_path(self.folder, len(self.footage.photos))
        return Photo(path.name, path, picture.size, 1, Lens(), "")

    def finish(self, out: PathLike, *, mesh: bool = False, length: float | None = None) -> Scan:
        """Pose the frames so far, and write the scan to `out`. More frames may be added afterwards.

        `length` is the object's longest side, in the unit that the scan shall have.
        """
        check_length(length)
        with staged(Path(out), extras_of(images=(self.folder / "images").exists(), mesh=mesh)) as staging:
            shutil.copytree(self.folder, staging, dirs_exist_ok=True)
            self.write(staging, "The video", mesh, length, {})
        return Scan.load(out)

    def write(self, staging: Path, name: str, mesh: bool, length: float | None, notes: dict[str, Any]) -> None:
        models = {"matcher": self.graph.matcher.checkpoint}
        if self.masks.used:
            models["segmenter"] = self.masks.checkpoint
        record = self.settings.record_of(models, self.graph.matcher.device, "preset") | notes
        record["settings"] |= {"keyframe_every": self.graph.every, "length": length, "mesh": mesh}
        record["computed"] = {"masks": self.masks.computed, "pairs": self.graph.computed}
        with using_threads(self.settings.threads), quiet_colmap():
            write_scan(staging, name, self.footage, self.graph, record, self.watch)


def loops_in(footage: Footage, seed: int, graph: KeyframeGraph) -> list[tuple[int, int]]:
    with quiet_colmap():
        return closed_loops(graph, footage.views(), seed)


def write_picture(path: Path, encoded: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.data)
