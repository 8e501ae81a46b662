"""Colouring and writing COLMAP models, and what our own output files say of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import View
from oma_features.colmap.inspection import points_of
from oma_features.colmap.writing import write_model
from oma_features.formats.ply import write_cloud


@dataclass(frozen=True, eq=False)
class Pose:
    """An image's camera, for the picture as a viewer shows it."""

    model: int  # Which of the scene's models it is in.
    cam_from_world: np.ndarray  # (3, 4)
    K: np.ndarray  # Without the lens distortion, which the model's camera has.
    camera_id: int
    inliers: int  # The 3D points that it sees.


def colour_points(model: pycolmap.Reconstruction, colours: Sequence[np.ndarray], ids: Sequence[int] = ()) -> None:
    """Give each point the mean colour of its keypoints. `colours[i]` is (N, 3) for image `ids[i]`, or else i + 1."""
    by_id = dict(zip(ids or range(1, len(colours) + 1), colours, strict=True))
    for point in model.points3D.values():
        seen = [by_id[element.image_id][element.point2D_idx] for element in point.track.elements]
        point.color = np.add.reduce(seen, dtype=np.int32) // len(seen)


def write_models(models: Sequence[pycolmap.Reconstruction], out: Path) -> None:
    for number, model in enumerate(models):
        write_model(model, out / "sparse" / str(number))
    write_cloud(out / "points.ply", *points_of(models[0]))


def poses_of(models: Sequence[pycolmap.Reconstruction], views: Sequence[View]) -> dict[str, Pose]:
    """By image name. An image that several models hold counts for the largest."""
    poses = {}
    for view in views:
        for number, model in enumerate(models):
            if (image := model.find_image_with_name(view.photo.name)) is not None and image.has_pose:
                K, pose = replace(view, camera=image.camera).upright(image.cam_from_world().matrix())
                poses[image.name] = Pose(number, pose, K, image.camera_id, image.num_points3D)
                break
    return poses


def describe(model: pycolmap.Reconstruction) -> dict[str, float]:
    return {
        "images": model.num_reg_images(),
        "cameras": len({model.image(i).camera_id for i in model.reg_image_ids()}),
        "points": model.num_points3D(),
        "mean_track_length": round(model.compute_mean_track_length(), 2),
        "mean_reprojection_error_px": round(model.compute_mean_reprojection_error(), 3),
    }
