"""A video and one mask in, the object's cloud and poses out."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack, cast

import numpy as np

from oma_features.colmap.cameras import Intrinsics
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike
from oma_features.core.folders import list_images
from oma_features.core.images import MaskLike, Picture
from oma_features.core.photos import Photo, mask_index, photo_names, read_photo, read_photos, with_mask
from oma_features.core.progress import progress_bar
from oma_features.core.video import expected_frames, read_frames
from oma_features.formats.object_sets import read_object_set
from oma_features.objects.prompts import Clicks, Prompt
from oma_features.objects.sam2 import SAM2
from oma_features.pipelines.outputs import input_folders, staged
from oma_features.pipelines.scan import Scan
from oma_features.pipelines.scan_writing import check_length, extras_of
from oma_features.pipelines.scanner import MAX_FRAMES, ObjectScanner
from oma_features.pipelines.settings import Options
from oma_features.sfm.store import STORE, Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A video, or the photos of a folder. Those of a BOP or NAVI folder bring their intrinsics, and perhaps masks."""

    path: Path
    photos: list[Photo] | None = None
    masks: Sequence[Path | None] = ()
    intrinsics: Sequence[np.ndarray] = ()
    unreadable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, path: Path, masks: Path | None, others: Sequence[Path], prompted: int) -> "Source":
        """`others` are files and folders that may lie among the frames, and are none.

        `prompted` is the number of the last frame with a prompt, or -1.
        """
        if not path.is_dir():
            return cls(path)
        if known := read_object_set(path):
            photos = [
                read_photo(known.images, each.image.relative_to(known.images).as_posix()) for each in known.frames
            ]
            return cls(known.images, photos, [each.mask for each in known.frames], [each.K for each in known.frames])
        names = [n for n in list_images(path) if not any(map(Path(os.path.realpath(path / n)).is_relative_to, others))]
        if not names:
            raise InputError(f"{path} holds no frames")
        photos, unreadable = read_photos(path, masks, names)
        for number, name in enumerate(photo_names(path, masks, names)):
            if name in unreadable:
                pass_over(unreadable[name], needed=number <= prompted or not photos)
        if clash := len(photos) - len({Path(photo.name).with_suffix("") for photo in photos}):
            raise InputError(f"{clash} frames in {path} share their name with another of a different format")
        return cls(path, photos, unreadable=unreadable)

    def frames(self) -> Iterable[tuple[Picture | Photo, float | None]]:
        return read_frames(self.path, None) if self.photos is None else ((photo, None) for photo in self.photos)


def pass_over(reason: str, needed: bool) -> None:
    """A broken frame is left out, unless prompts or a data set's lists would then go to the wrong frames."""
    if needed:
        raise InputError(f"{reason}. Replace that frame, or remove it and count the later ones anew")
    log.warning("%s. It is left out", reason)


def reconstruct_object(
    video: PathLike,
    out: PathLike,
    *,
    mask: MaskLike | None = None,
    box: Sequence[float] | None = None,
    clicks: Clicks = (),
    masks: PathLike | None = None,
    prompts: Mapping[int, Prompt] | None = None,
    intrinsics: Intrinsics | None = None,
    segmenter: PathLike | SAM2 = "sam2",
    keyframe_every: int | None = None,
    mesh: bool = False,
    length: float | None = None,
    **options: Unpack[Options],
) -> Scan:
    """Scan the rigid object in a video, a folder of frames, or a BOP onboarding or NAVI folder, and write it to `out`.

    Point it out in the first frame by a `mask`, or a `box` and `clicks`; in any frame by `prompts`; or in all by ready
    `masks`. `length` is its longest side, in the unit that the scan shall have. A rerun reuses finished work.
    """
    out, ready, prompts = Path(out), None if masks is None else Path(masks), dict(prompts or {})
    check_length(length)
    if mask is not None or box is not None or len(clicks):
        if 0 in prompts:
            raise InputError("Frame 0 has two prompts: give one")
        prompts[0] = Prompt(mask, box, clicks)
    if ready and prompts:
        raise InputError("With ready masks nothing is tracked: leave out either them or the mask, box and clicks")
    files = [p.mask for p in prompts.values() if isinstance(p, Prompt) and isinstance(p.mask, str | os.PathLike)]
    others = [Path(each).resolve() for each in (*files, out / "masks", out / "preview.png")]
    prompted = max((number for number in prompts if isinstance(number, int | np.integer)), default=-1)
    source = Source.at(Path(video), ready, others, prompted)
    own_masks = list(source.masks) if not (ready or prompts) else []
    if own_masks and not all(own_masks):
        prompts, own_masks = {i: Prompt(path) for i, path in enumerate(own_masks) if path}, []
    if not (ready or prompts or own_masks):
        raise InputError("Point out the object: give --mask, --box or --click for the first frame, or --masks")
    count = expected_frames(source.path) if source.photos is None else len(source.photos)
    if count > MAX_FRAMES:
        raise InputError(f"{video} has {count} frames, and a scan takes at most {MAX_FRAMES}: cut it shorter")
    check_prompted(prompts, count if source.photos else int(1.1 * count) + 2 if count else MAX_FRAMES, video)

    index = mask_index(ready) if ready else {}
    # Masks that the user keeps in the output folder are theirs.
    keeps_masks = ready is not None and ready.resolve() == (out / "masks").resolve()
    extras = extras_of(images=source.photos is None, masks=not keeps_masks, mesh=mesh)
    with staged(out, extras) as staging, Store(out / STORE) as store:
        scanner = ObjectScanner(
            None, intrinsics, segmenter=segmenter, keyframe_every=keyframe_every, workspace=(staging, store), **options
        )
        scanner.writes_masks, scanner.footage.stated = not keeps_masks, source.intrinsics
        scanner.footage.unreadable |= source.unreadable
        with progress_bar("Scanning", count, scanner.settings.progress) as advance:
            for number, (frame, time) in enumerate(source.frames()):
                given = own_masks[number] if own_masks else None
                if ready and isinstance(frame, Picture):
                    given = with_mask(scanner.frame_photo(frame), ready, index).mask
                elif ready and isinstance(frame, Photo) and frame.mask is None:
                    frame = with_mask(frame, ready, index)
                try:
                    scanner.add(frame, prompts.get(number), mask=given, time=time)
                except ImageError as error:
                    pass_over(str(error), needed=number <= prompted or bool(source.intrinsics or not source.photos))
                    scanner.footage.unreadable[cast(Photo, frame).name] = str(error)
                advance()
        check_prompted(prompts, len(scanner.footage.photos), video)
        notes = input_folders(source.path, None) if source.photos else {}
        scanner.write(staging, str(video), mesh, length, notes)
    return Scan.load(out)


def check_prompted(prompts: Mapping[int, Prompt], count: int, video: PathLike) -> None:
    for number, prompt in prompts.items():
        if not isinstance(prompt, Prompt) or not isinstance(number, int | np.integer) or not 0 <= number < count:
            raise InputError(f"{video} has no frame {number!r} to give a `Prompt` for: frames are counted from 0")
