"""Videos of an object whose poses, masks and surface are known, and the true matches that follow from them."""

from pathlib import Path

import numpy as np
import trimesh
from scipy.ndimage import minimum_filter

from oma_features.colmap.reading import read_poses
from oma_features.core.errors import InputError
from oma_features.core.images import load_mask
from oma_features.core.types import Size
from oma_features.formats.intrinsics import read_calibration
from oma_features.geometry.absolute import project, transform

VIDEO, INTRINSICS, MASKS, SURFACE = LAYOUT = "video.mp4", "intrinsics.txt", "masks", "truth/surface.ply"
HIDDEN_M = 0.005  # A point is hidden if it lies this far behind the nearest one in the 5×5 pixels around it.


class PosedVideo:
    """A folder with `LAYOUT` and a COLMAP model in `truth/`, in metres. Frame i is named `%06d`, from 0."""

    def __init__(self, folder: Path) -> None:
        if missing := [name for name in LAYOUT if not (folder / name).exists()]:
            raise InputError(f"{folder} has no {missing[0]}: a posed video needs {', '.join(LAYOUT)}")
        calibration = read_calibration(folder / INTRINSICS)
        if calibration.fisheye or any(calibration.distortion):
            raise InputError(f"{folder / INTRINSICS} has distortion: undistort the video and its masks")
        self.folder, self.K, self.surface = folder, calibration.K, read_cloud(folder / SURFACE)

    def pose(self, number: int) -> np.ndarray:
        """`cam_from_object` (3, 4)."""
        name = f"{number:06}.jpg"
        if name not in (poses := read_poses(self.folder / "truth", [name])):
            raise InputError(f"The model in {self.folder / 'truth'} does not pose {name}: frames count from 0")
        return poses[name]

    def truth(self, number: int, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A frame's mask, where each point of the surface is in it, and whether it shows."""
        mask, pose = load_mask(self.folder / MASKS / f"{number:06}.png", size), self.pose(number)
        xy, depths = project(self.surface, self.K, pose), transform(self.surface, pose)[:, 2]
        x, y = (pixels := np.rint(xy)).clip(0, np.array(size) - 1).astype(int).T
        inside = (pixels == np.column_stack([x, y])).all(1) & (depths > 0)
        np.minimum.at(nearest := np.full(mask.shape, np.inf), (y[inside], x[inside]), depths[inside])
        return mask, xy, inside & mask[y, x] & (depths < minimum_filter(nearest, 5)[y, x] + HIDDEN_M)


def read_cloud(path: Path) -> np.ndarray:
    try:
        return np.asarray(trimesh.load(path, process=False).vertices)  # type: ignore[attr-defined]
    except (ValueError, KeyError, IndexError, AttributeError) as error:
        raise InputError(f"Cannot read {path} as a cloud of points: {error}") from error
