"""Writing one scene of one object in the layout of the BOP datasets. Lengths are in millimetres."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import ConvexHull

from oma_features.core.files import write_json
from oma_features.formats.bop import CAMERAS, POSES, VISIBILITY
from oma_features.formats.ply import write_cloud

OBJECT_ID = 1
ENTRIES = ("rgb", "mask_visib", "models", CAMERAS, POSES, VISIBILITY)


def write_poses(folder: Path, frames: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
    """`frames` holds `K`, in our pixel frame, and `cam_from_object` (3, 4) by frame number."""
    cameras = {n: {"cam_K": K.ravel().tolist(), "depth_scale": 1.0} for n, (K, _) in frames.items()}
    poses = {
        n: [{"obj_id": OBJECT_ID, "cam_R_m2c": pose[:, :3].ravel().tolist(), "cam_t_m2c": pose[:, 3].tolist()}]
        for n, (_, pose) in frames.items()
    }
    write_json(folder / CAMERAS, cameras)
    write_json(folder / POSES, poses)


def mask_info(mask: np.ndarray) -> list[dict[str, object]]:
    """A frame's entry in `scene_gt_info.json`, as far as a mask of the visible part tells."""
    box = list(cv2.boundingRect(mask.astype(np.uint8))) if mask.any() else [-1] * 4
    return [{"bbox_visib": box, "px_count_visib": int(np.count_nonzero(mask))}]


def write_object(folder: Path, xyz: np.ndarray, rgb: np.ndarray) -> None:
    (folder / "models").mkdir()
    write_cloud(folder / "models" / f"obj_{OBJECT_ID:06}.ply", xyz, rgb)
    hull = xyz[ConvexHull(xyz, qhull_options="QJ").vertices] if len(xyz) > 4 else xyz
    info = {"diameter": max(float(np.linalg.norm(hull - point, axis=1).max()) for point in hull)}
    for axis, values in zip("xyz", xyz.T, strict=True):
        info |= {f"min_{axis}": float(values.min()), f"size_{axis}": float(np.ptp(values))}
    write_json(folder / "models" / "models_info.json", {OBJECT_ID: info})
