"""A COLMAP model from poses and points that were found elsewhere, and a mesh from a cloud."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import View
from oma_features.colmap.writing import check_mesh

MESH_DEPTH = 8  # The octree's: 256 cells a side, about one for each pixel across an object.
MESH_TRIM = 5.5  # Surface with less support than this is cut away, so that unseen sides stay open.


def posed_model(
    views: Sequence[View], poses: Mapping[int, np.ndarray], keypoints: Sequence[np.ndarray]
) -> pycolmap.Reconstruction:
    """The views that have a pose, without points. View i becomes image i + 1."""
    model = pycolmap.Reconstruction()
    for camera in {views[i].camera.camera_id: views[i].camera for i in poses}.values():
        model.add_camera_with_trivial_rig(camera)
    for i, pose in poses.items():
        image = pycolmap.Image(views[i].photo.name, views[i].to_colmap(keypoints[i]), views[i].camera.camera_id, i + 1)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose))
    return model


def build_model(
    views: Sequence[View],
    poses: Sequence[np.ndarray],
    keypoints: Sequence[np.ndarray],
    points: np.ndarray,
    colours: np.ndarray,
    sightings: np.ndarray,
) -> pycolmap.Reconstruction:
    """`sightings` are rows of a point, a view and one of its keypoints."""
    model = posed_model(views, dict(enumerate(poses)), keypoints)
    tracks: dict[int, list[pycolmap.TrackElement]] = {}
    for point, image, row in sightings.tolist():
        tracks.setdefault(point, []).append(pycolmap.TrackElement(image + 1, row))
    for point, elements in tracks.items():
        model.add_point3D(points[point], pycolmap.Track(elements), colours[point])
    model.update_point_3d_errors()
    return model


def write_mesh(cloud: Path, mesh: Path, threads: int) -> None:
    """Screened Poisson, from a PLY file with normals."""
    options = pycolmap.PoissonMeshingOptions(depth=MESH_DEPTH, trim=MESH_TRIM, num_threads=threads)
    pycolmap.poisson_meshing(cloud, mesh, options)
    check_mesh(mesh)
