"""A set of NAVI: the photos or video frames of one object. Lengths are millimetres."""

from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from oma_features.core.decoding import opened, upright_size
from oma_features.core.errors import InputError
from oma_features.core.folders import list_images
from oma_features.formats.checks import expected, read_json
from oma_features.geometry.two_view import camera_matrix

ANNOTATIONS = "annotations.json"


def is_set(folder: Path) -> bool:
    """Other data sets have files of these names too, but not a list with cameras."""
    if not ((folder / ANNOTATIONS).is_file() and (folder / "images").is_dir()):
        return False
    with expected("JSON", folder / ANNOTATIONS):
        content = read_json(folder / ANNOTATIONS)
    return isinstance(content, list) and any(isinstance(entry, dict) and "camera" in entry for entry in content)


class NAVISet:
    """Sizes, intrinsics and poses are for the images as a viewer shows them, after their EXIF rotation."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.image_folder = folder, folder / "images"

    @cached_property
    def entries(self) -> dict[str, dict]:
        """The annotations of the images that are there, by file name, in order."""
        with expected("a list of entries with a filename", self.folder / ANNOTATIONS):
            entries = {entry["filename"]: entry for entry in read_json(self.folder / ANNOTATIONS)}
        if not (present := {name: entries[name] for name in list_images(self.image_folder) if name in entries}):
            raise InputError(f"{self.image_folder} holds none of the images that {ANNOTATIONS} names")
        return present

    def K(self, name: str) -> np.ndarray:
        with expected(f"the image_size and focal_length of {name}", path := self.folder / ANNOTATIONS):
            height, width = map(int, self.entries[name]["image_size"])
            focal = self.entries[name]["camera"]["focal_length"]
        with opened(self.image_folder / name) as file:
            if upright_size(file) != (width, height):
                raise InputError(
                    f"{self.image_folder / name} is not {width}×{height}, as {path} says: give the original"
                )
        # NAVI projects through OpenGL, which counts from the image's corner and not from the first pixel's centre.
        return camera_matrix([focal, 0, width // 2 - 0.5, 0, focal, height // 2 - 0.5, 0, 0, 1], f"{name} in {path}")

    def cam_from_object(self, name: str) -> np.ndarray:
        with expected(f"q and t of {name}", self.folder / ANNOTATIONS):
            camera = self.entries[name]["camera"]
            rotation = Rotation.from_quat(camera["q"], scalar_first=True).as_matrix()
            return np.column_stack([rotation, np.array(camera["t"], float).reshape(3)])

    def mask_file(self, name: str) -> Path:
        return (self.folder / "masks" / name).with_suffix(".png")

    def mesh_file(self) -> Path | None:
        return min((self.folder.resolve().parent / "3d_scan").glob("[!.]*.obj"), default=None)
