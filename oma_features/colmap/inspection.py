"""What a finished model and its database hold, as plain arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap


def reprojection_errors(model: pycolmap.Reconstruction, most: int) -> dict[str, np.ndarray]:
    """By image name, the errors in pixels of up to `most` of its points, evenly chosen."""
    errors = {}
    for image in map(model.image, model.reg_image_ids()):
        if seen := image.get_observation_point2D_idxs():
            points = [image.point2D(row) for row in seen[:: -(-len(seen) // most)]]
            in_camera = image.cam_from_world() * np.array([model.point3D(point.point3D_id).xyz for point in points])
            lengths = np.hypot(*(image.camera.img_from_cam(in_camera) - [point.xy for point in points]).T)
            if len(lengths := lengths[np.isfinite(lengths)]):  # A point behind the camera has no projection.
                errors[image.name] = lengths
    return errors


def points_of(model: pycolmap.Reconstruction) -> tuple[np.ndarray, np.ndarray]:
    """Positions (N, 3) and uint8 colours (N, 3)."""
    points = list(model.points3D.values())
    return np.array([point.xyz for point in points]), np.array([point.color for point in points], np.uint8)


def read_view_graph(path: Path) -> tuple[list[str], dict[tuple[str, str], int]]:
    """A database's image names in its order, and the inlier count of each verified pair."""
    with pycolmap.Database.open(path) as database:
        names = dict(sorted((image.image_id, image.name) for image in database.read_all_images()))
        pair_ids, counts = database.read_two_view_geometry_num_inliers()
    pairs = map(pycolmap.pair_id_to_image_pair, pair_ids)
    return list(names.values()), {(names[i], names[j]): count for (i, j), count in zip(pairs, counts, strict=True)}


def read_inliers(path: Path, pair: Sequence[str]) -> list[np.ndarray]:
    """Both ends (M, 2) of a pair's verified matches, as shares of the stored images' widths and heights."""
    with pycolmap.Database.open(path) as database:
        images = [database.read_image_with_name(name) for name in pair]
        indices = database.read_two_view_geometry(*(image.image_id for image in images)).inlier_matches
        cameras = [database.read_camera(image.camera_id) for image in images]
        return [
            database.read_keypoints(image.image_id)[rows, :2] / [camera.width, camera.height]
            for image, camera, rows in zip(images, cameras, indices.T, strict=True)
        ]
