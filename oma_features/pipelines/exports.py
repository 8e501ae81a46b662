"""A reconstruction as the folder that nerfstudio, a Gaussian-splatting trainer or a BOP tool reads."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from oma_features.colmap.inspection import points_of
from oma_features.colmap.mapping import Reconstruction
from oma_features.colmap.native import quiet_colmap
from oma_features.colmap.posed import posed_cameras
from oma_features.colmap.reading import find_model, read_model
from oma_features.colmap.rectified import Lenses, Shot, pinhole_model, shots_of
from oma_features.colmap.writing import write_model
from oma_features.core.decoding import opened
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, write_json
from oma_features.core.folders import in_order
from oma_features.core.parallel import run_all
from oma_features.core.photos import read_photos
from oma_features.formats import bop_scene
from oma_features.formats.ply import write_cloud
from oma_features.pipelines.export_folder import exporting
from oma_features.pipelines.outputs import summary_in

LOSSLESS = {".png", ".tif", ".tiff", ".bmp", ".ppm", ".pgm"}
JPEG_QUALITY = 97


@dataclass(frozen=True, eq=False)
class Export:
    """An export under way."""

    folder: Path
    record: dict[str, Any]
    model: Reconstruction
    shots: list[Shot]
    cloud: Path | None  # A scan's dense one.

    @property
    def masked(self) -> bool:
        return self.shots[0].view.photo.mask is not None

    def write_pictures(
        self, stems: Sequence[str], images: str, masks: str, progress: bool
    ) -> tuple[list[str], list[Any]]:
        """Write each shot and its mask to these patterns of a stem. Returns the file names, and each mask's extent."""
        photos = [shot.view.photo for shot in self.shots]
        suffix = ".png" if all(photo.path.suffix.lower() in LOSSLESS for photo in photos) else ".jpg"
        for pattern in [images, masks][: 1 + self.masked]:
            (self.folder / pattern).parent.mkdir()

        def write(i: int) -> Any:
            shot, path = self.shots[i], self.folder / (images.format(stems[i]) + suffix)
            with opened(photos[i].path) as file:
                ready = (file.format, file.mode) == ("PNG" if suffix == ".png" else "JPEG", "RGB")
            picture = photos[i].picture(None)
            if ready and photos[i].orientation == 1 and not shot.resampled:
                shutil.copyfile(photos[i].path, path)
            else:
                Image.fromarray(shot.redrawn(picture.bytes)).save(path, quality=JPEG_QUALITY, subsampling=0)
            if picture.mask is None:
                return None
            mask = shot.redrawn(picture.mask * np.uint8(255)) > 127
            Image.fromarray(mask * np.uint8(255)).save(self.folder / f"{masks.format(stems[i])}.png")
            return bop_scene.mask_info(mask)

        extents, names = run_all(write, range(len(photos)), "Writing images", progress), [s + suffix for s in stems]
        self.record.update(images=len(photos), masks=self.masked, resampled=sum(s.resampled for s in self.shots))
        self.record["names"] = {photo.name: name for photo, name in zip(photos, names, strict=True)}
        return names, extents

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        model = self.model
        if self.cloud is not None:  # People trim it in an editor, which saves it in another layout.
            try:
                (model := Reconstruction()).import_PLY(self.cloud)
            except (ValueError, IndexError, RuntimeError) as error:
                raise InputError(f"Cannot read {self.cloud}: save it as PLY, with positions and colours") from error
        xyz, rgb = points_of(model)
        return xyz.reshape(-1, 3), rgb.reshape(-1, 3)

    def flat_stems(self) -> list[str]:
        """The images' names without folders and dots, at which trainers cut them."""
        stems: dict[str, str] = {}
        for shot in self.shots:
            stem = "_".join(PurePosixPath(shot.view.photo.name).with_suffix("").parts).replace(".", "_")
            while stem.casefold() in stems:
                stem += "_"
            stems[stem.casefold()] = stem
        return list(stems.values())


@contextmanager
def started(
    kind: str,
    entries: Sequence[str],
    lenses: Lenses,
    source: PathLike,
    out: PathLike,
    images: PathLike | None,
    masks: PathLike | None,
) -> Iterator[Export]:
    place = find_model(Path(source)).resolve()
    run = next((parent for parent in place.parents[:2] if (parent / "sparse").is_dir()), place)
    scan = (summary := summary_in(run)).get("job") == "object"
    images = images or first_folder(summary.get("image_folder"), run / "images")
    used = summary.get("mask_folder")
    masks = masks or (first_folder(used, run / "masks") if used or scan else None)
    if used and not masks:
        raise InputError(f"The masks of {source} are no longer in {used}: give --masks")
    with quiet_colmap():
        model = read_model(place)
        if not (names := in_order(posed_cameras(model))):
            raise InputError(f"The model in {place} has no posed image")
        if images is None:
            raise InputError(f"The images of {source} are not where they were: give --images")
        photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, names)
        if unreadable:
            raise InputError(f"{next(iter(unreadable.values()))}. The model needs it: give its folder as --images")
        if [photo.name for photo in photos] != names:
            raise InputError(f"{images} does not hold the model's images: give their folder, apart from the masks")
        shots, cloud = shots_of(model, photos, lenses), run / "points.ply"
        dense = scan and place == run / "sparse" / "0" and cloud.exists()  # Other models may have another frame.
        inputs = [Path(path) for path in (place, images, masks) if path]
        with exporting(Path(out), kind, entries, inputs) as (folder, record):
            yield Export(folder, record, model, shots, cloud if dense else None)


def first_folder(*paths: PathLike | None) -> Path | None:
    return next((Path(path) for path in paths if path and Path(path).is_dir()), None)


def export_nerfstudio(
    source: PathLike,
    out: PathLike,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write `transforms.json`, the images, their masks and the cloud, and return a summary.

    `source` is an output folder of ours, or a COLMAP model. By default, `images` and `masks` are those of its run.
    """
    entries = "images", "masks", "points.ply", "transforms.json"
    with started("nerfstudio", entries, "opencv", source, out, images, masks) as export:
        shots, stems = export.shots, export.flat_stems()
        if len({shot.fisheye for shot in shots}) > 1:  # One file has one camera model.
            shots[:] = shots_of(export.model, [shot.view.photo for shot in shots], "pinhole")
        names, _ = export.write_pictures(stems, "images/{}", "masks/{}", progress)
        write_cloud(export.folder / "points.ply", *export.points())
        lenses = [nerfstudio_lens(shot) for shot in shots]
        shared = all(lens == lenses[0] for lens in lenses)
        frames = [
            {"file_path": f"images/{name}", "colmap_im_id": shot.image_id, "transform_matrix": opengl_pose(shot)}
            | ({"mask_path": f"masks/{stem}.png"} if export.masked else {})
            | ({} if shared else lens)
            for shot, name, stem, lens in zip(shots, names, stems, lenses, strict=True)
        ]
        head = {"camera_model": "OPENCV_FISHEYE" if shots[0].fisheye else "OPENCV", "ply_file_path": "points.ply"}
        write_json(export.folder / "transforms.json", head | (lenses[0] if shared else {}) | {"frames": frames})
    return export.record


def nerfstudio_lens(shot: Shot) -> dict[str, Any]:
    (fx, _, cx), (_, fy, cy), _ = shot.K.tolist()
    return {"w": shot.size[0], "h": shot.size[1], "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy} | shot.distortion


def opengl_pose(shot: Shot) -> list[list[float]]:
    """`world_from_cam`, with y up and z backward."""
    return (np.linalg.inv(np.vstack([shot.cam_from_world, [0, 0, 0, 1]])) * [1, -1, -1, 1]).tolist()


def export_splat(
    source: PathLike,
    out: PathLike,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write undistorted `images/` and their `sparse/0`. The arguments are those of `export_nerfstudio`.

    The pictures are cropped about the principal point, since trainers assume that it lies in the middle.
    """
    with started("splat", ("images", "masks", "sparse"), "centred", source, out, images, masks) as export:
        names, _ = export.write_pictures(export.flat_stems(), "images/{}", "masks/{}", progress)
        write_model(pinhole_model(export.model, export.shots, names), export.folder / "sparse" / "0")
    return export.record


def export_bop(
    source: PathLike,
    out: PathLike,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    mm_per_unit: float = 1.0,
    progress: bool = True,
) -> dict[str, Any]:
    """Write a BOP scene whose object's frame is the model's. The arguments are those of `export_nerfstudio`.

    BOP's lengths are millimetres, and pictures alone give no scale: `mm_per_unit` supplies it.
    """
    if not 0 < mm_per_unit < math.inf:
        raise InputError(f"mm_per_unit must be a number above 0, not {mm_per_unit}")
    with started("bop", bop_scene.ENTRIES, "pinhole", source, out, images, masks) as export:
        stems, folder = export.flat_stems(), export.folder
        numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) <= 6]  # A video's frames keep theirs.
        numbers = numbers if len(set(numbers)) == len(stems) else list(range(len(stems)))
        _, extents = export.write_pictures([f"{n:06}" for n in numbers], "rgb/{}", "mask_visib/{}_000000", progress)
        shift, scale = np.outer([0.5, 0.5, 0], [0, 0, 1]), [1, 1, 1, mm_per_unit]
        cameras = [(shot.K - shift, shot.cam_from_world * scale) for shot in export.shots]
        bop_scene.write_poses(folder, dict(zip(numbers, cameras, strict=True)))
        if export.masked:
            write_json(folder / bop_scene.VISIBILITY, dict(zip(numbers, extents, strict=True)))
        xyz, rgb = export.points()
        if len(xyz):
            bop_scene.write_object(folder, xyz * mm_per_unit, rgb)
        export.record["mm_per_unit"] = mm_per_unit
    return export.record
