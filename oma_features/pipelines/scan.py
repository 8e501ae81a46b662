"""A finished scan, and finding its object in new pictures."""

import copy
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from oma_features.colmap.cameras import Intrinsics, View, make_views
from oma_features.colmap.mapping import Reconstruction
from oma_features.colmap.native import quiet_colmap
from oma_features.colmap.reading import read_model
from oma_features.core.devices import using_threads
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike
from oma_features.core.folders import list_images
from oma_features.core.images import SUFFIXES, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.orientation import stored_size
from oma_features.core.photos import Lens, Photo, read_photo
from oma_features.core.video import VideoLike, read_frames
from oma_features.formats.checks import read_json
from oma_features.formats.ply import read_cloud
from oma_features.geometry.absolute import ObjectPose
from oma_features.objects.locating import Locator
from oma_features.objects.references import REFERENCES, read_references
from oma_features.pipelines.outputs import FORMAT_VERSION, summary_in
from oma_features.pipelines.settings import Options, Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scan:
    """What `reconstruct_object` wrote to `folder`. All is in the object's frame: see docs/objects.md."""

    folder: Path
    summary: dict[str, Any]  # The content of summary.json.
    poses: dict[str, np.ndarray]  # `cam_from_object` (3, 4) by image name.
    points: np.ndarray  # (N, 3)
    colours: np.ndarray  # (N, 3) uint8
    locators: dict[Settings, Locator] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: PathLike) -> "Scan":
        folder = Path(folder)
        if (summary := summary_in(folder)).get("job") != "object":
            raise InputError(f"{folder} holds no scan: give the --out of `oma object`")
        if summary["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer oma_features: upgrade")
        poses = {name: np.array(pose["cam_from_world"]) for name, pose in read_json(folder / "poses.json").items()}
        try:
            return cls(folder, summary, poses, *read_cloud(folder / "points.ply"))
        except (OSError, ValueError) as error:
            raise InputError(f"{folder / 'points.ply'} is missing or was changed ({error}): scan again") from error

    @property
    def good(self) -> bool:
        """If not, `summary["problems"]` says why."""
        return bool(self.summary["good"])

    @cached_property
    def model(self) -> Reconstruction:
        with quiet_colmap():
            return read_model(self.folder / "sparse" / "0")

    def locate(
        self,
        image: ImageLike,
        intrinsics: Intrinsics | None = None,
        mask: MaskLike | None = None,
        **options: Unpack[Options],
    ) -> ObjectPose | None:
        """The object's pose in a picture, or None if it is not there, or not inside the mask.

        Without `intrinsics`, they come from EXIF, or are the scan's own for a picture of its frames' size.
        """
        picture = load_picture(image, mask, None)
        file = read_photo(Path(image).parent, Path(image).name) if isinstance(image, str | os.PathLike) else None
        return self.find(picture, self.view_of(file or bare_photo(picture), intrinsics), None, options)[0]

    def follow(
        self, video: VideoLike, intrinsics: Intrinsics | None = None, **options: Unpack[Options]
    ) -> Iterator[ObjectPose | None]:
        """`locate` for each frame of a video, starting from the pose in the frame before."""
        view = last = None
        for picture, _ in read_frames(video, None):
            view = view or self.view_of(bare_photo(picture), intrinsics)
            found, last = self.find(picture, view, last, options)
            yield found

    def find(
        self, picture: Picture, view: View, last: np.ndarray | None, options: Options
    ) -> tuple[ObjectPose | None, np.ndarray | None]:
        """The pose for the picture as a viewer shows it, and for the pixels as they are stored."""
        settings = Settings.resolve(options)
        if settings not in self.locators:
            models = replace(settings, matcher="nearest").chain().extractor, settings.dense_matcher()
            references = read_references(self.folder / REFERENCES)
            self.locators[settings] = Locator(references, self.points, *models, settings.seed)
        with using_threads(settings.threads), quiet_colmap():
            found = self.locators[settings].locate(picture, view, last)
        if found is None:
            return None, None
        stored = found.cam_from_object[:3]
        return replace(found, cam_from_object=np.vstack([view.upright(stored)[1], [0, 0, 0, 1]])), stored

    def view_of(self, photo: Photo, intrinsics: Intrinsics | None) -> View:
        with quiet_colmap():
            view = make_views([photo], intrinsics)[0]
            camera = next(iter(self.model.cameras.values()))
        if view.source != "estimated":
            return view
        size = camera.width, camera.height
        if photo.orientation == 1 and stored_size(photo.size, self.summary["orientation"]) == size:
            photo = replace(photo, orientation=self.summary["orientation"])  # An upright copy of such a frame.
        if photo.stored_size != size:
            raise InputError(
                f"The picture is {photo.size[0]}×{photo.size[1]}, not of the scan's size, and does not state its focal "
                "length: give --intrinsics"
            )
        return replace(view, photo=photo, camera=copy.copy(camera))

    def __repr__(self) -> str:
        counts, verdict = self.summary["counts"], "" if self.good else ", not good"
        return (
            f"Scan({self.folder}, {counts['posed']} of {counts['frames']} frames, {counts['points']} points{verdict})"
        )


def bare_photo(picture: Picture) -> Photo:
    return Photo("the picture", Path(), picture.size, 1, Lens(), "")


def locate_files(
    scan: Path, source: Path, intrinsics: Intrinsics | None, mask: Path | None, **options: Unpack[Options]
) -> dict[str, dict[str, Any] | None]:
    """`locate` for the command line: by the name of each image of a file or folder, or of each frame of a video."""
    loaded = Scan.load(scan)
    found: dict[str, ObjectPose | None]
    if source.suffix.lower() in SUFFIXES:
        found = {source.name: loaded.locate(source, intrinsics, mask, **options)}
    elif mask is not None:
        raise InputError("--mask goes with one image")
    elif source.is_dir():
        found = {}
        for name in list_images(source):
            try:
                found[name] = loaded.locate(source / name, intrinsics, **options)
            except ImageError as error:
                log.warning("%s. It is left out", error)
    else:
        found = {f"{i:06}.jpg": pose for i, pose in enumerate(loaded.follow(source, intrinsics, **options))}
    return {
        name: {"cam_from_object": pose.cam_from_object[:3].tolist(), "inliers": len(pose.points)} if pose else None
        for name, pose in found.items()
    }
