"""A scene in BOP's layout. Lengths are millimetres, and pixels and camera axes are OpenCV's, like ours."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oma_features.core.decoding import opened
from oma_features.core.errors import InputError
from oma_features.core.folders import list_images
from oma_features.formats.checks import existing, expected, read_json
from oma_features.geometry.two_view import camera_matrix

CAMERAS, POSES, VISIBILITY = "scene_camera.json", "scene_gt.json", "scene_gt_info.json"
# `index` is the place in the frame's list, which names the masks. It need not stay the same between frames.
INSTANCE = np.dtype([("frame", int), ("index", int), ("object", int), ("cam_from_object", float, (3, 4))])


class Camera(NamedTuple):
    K: np.ndarray
    depth_scale: float
    cam_from_world: np.ndarray | None  # (3, 4)


def is_scene(folder: Path) -> bool:
    return (folder / CAMERAS).is_file()


class BOPScene:
    """Each file is read when it is first needed, so the true poses only by those who ask for them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def image_folder(self) -> Path:
        return existing("pictures", self.folder / "rgb", self.folder / "gray")

    @cached_property
    def images(self) -> dict[int, Path]:
        """By frame number, in order. The numbers may have gaps."""
        with expected("only pictures that are named by their frame's number", self.image_folder):
            return {int(name.rpartition(".")[0]): self.image_folder / name for name in list_images(self.image_folder)}

    def image(self, frame: int) -> Path:
        if frame not in self.images:
            raise InputError(f"Expected a picture at {self.image_folder}/{frame:06}.png or .jpg")
        return self.images[frame]

    @cached_property
    def camera_entries(self) -> dict[int, dict]:
        with expected("an entry for each frame number", path := existing("cameras", self.folder / CAMERAS)):
            return {int(frame): entry for frame, entry in dict(read_json(path)).items()}

    def camera(self, frame: int) -> Camera:
        with expected(f"cam_K of image {frame}", path := self.folder / CAMERAS):
            entry = self.camera_entries[frame]
            K = camera_matrix(entry["cam_K"], f"cam_K of image {frame} in {path}")
            return Camera(K, float(entry.get("depth_scale", 1)), pose(entry, "w2c") if "cam_R_w2c" in entry else None)

    def depth_file(self, frame: int) -> Path:
        return existing("a depth map", self.folder / "depth" / f"{frame:06}.png")

    def depth(self, frame: int) -> np.ndarray:
        return read_depth(self.depth_file(frame), self.camera(frame).depth_scale)

    def mask_file(self, frame: int, index: int = 0) -> Path:
        """Where an instance's mask would be: of its visible part or, in a scene without those, of its outline."""
        visible = (self.folder / "mask_visib").is_dir() or not (self.folder / "mask").is_dir()
        return self.folder / ("mask_visib" if visible else "mask") / f"{frame:06}_{index:06}.png"

    @cached_property
    def instances(self) -> np.ndarray:
        """Every true pose, as rows of `INSTANCE` in the order of the frames."""
        with expected("lists of obj_id, cam_R_m2c and cam_t_m2c", path := existing("poses", self.folder / POSES)):
            rows = [
                (int(frame), index, entry["obj_id"], pose(entry, "m2c"))
                for frame, entries in dict(read_json(path)).items()
                for index, entry in enumerate(entries)
            ]
            return np.array(sorted(rows, key=lambda row: row[:2]), INSTANCE)

    def visibility(self) -> np.ndarray:
        """(N, 2): for each of `instances`, the share of it that shows, and the number of those pixels."""
        keys = self.instances[["frame", "index"]].tolist()
        with expected("visib_fract and px_count_visib of every instance", path := self.folder / VISIBILITY):
            content = read_json(existing("the instances' visibility", path))
            entries = [content[str(frame)][index] for frame, index in keys]
            return np.array([(each["visib_fract"], each["px_count_visib"]) for each in entries], float).reshape(-1, 2)

    def model_file(self, name: str) -> Path | None:
        """A file in the data set's `models/`, or in `models_cad/` as T-LESS has it."""
        roots = (folder.parent.parent for folder in (self.folder.absolute(), self.folder.resolve()))
        paths = (root / kind / name for root in roots for kind in ("models", "models_cad"))
        return next((path for path in paths if path.is_file()), None)

    @cached_property
    def longest_sides(self) -> dict[int, float]:
        """Of each object's box. Empty if the data set's models are not there."""
        if (path := self.model_file("models_info.json")) is None:
            return {}
        with expected("size_x, size_y and size_z of each object", path):
            return {int(key): max(box[f"size_{axis}"] for axis in "xyz") for key, box in dict(read_json(path)).items()}


def pose(entry: dict, kind: str) -> np.ndarray:
    rotation, translation = (np.array(entry[f"cam_{part}_{kind}"], float) for part in "Rt")
    return np.hstack([rotation.reshape(3, 3), translation.reshape(3, 1)])


def read_depth(path: Path, scale: float) -> np.ndarray:
    """(H, W) along the camera's z; 0 where there is none."""
    with opened(path) as file:
        return np.asarray(file) * scale
