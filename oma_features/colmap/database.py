"""Writing a COLMAP database. Everything is checked first: a bad index crashes pycolmap's whole process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import View
from oma_features.colmap.writing import new_database
from oma_features.core.errors import InputError


@dataclass(frozen=True, eq=False)
class VerifiedPair:
    image0: int  # Positions in the list of views.
    image1: int
    indices: np.ndarray  # (M, 2) rows of the two images' keypoints
    F: np.ndarray  # Between undistorted pixels of COLMAP's frame.


def write_database(
    path: Path, views: Sequence[View], keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]
) -> None:
    """Create the database. Keypoints are in our pixel frame; view i becomes image i + 1."""
    if path.exists():
        raise InputError(f"{path} exists already, and a database is never changed in place: give a new path")
    check(views, keypoints, pairs)
    with new_database(path) as database:
        for camera in {view.camera.camera_id: view.camera for view in views}.values():
            database.write_camera(camera, use_camera_id=True)
            rig = pycolmap.Rig(rig_id=camera.camera_id)
            rig.add_ref_sensor(camera.sensor_id)
            database.write_rig(rig, use_rig_id=True)
        for number, (view, xy) in enumerate(zip(views, keypoints, strict=True), 1):
            image = pycolmap.Image(name=view.photo.name, camera_id=view.camera.camera_id, image_id=number)
            frame = pycolmap.Frame(frame_id=number, rig_id=view.camera.camera_id)
            frame.add_data_id(image.data_id)
            database.write_image(image, use_image_id=True)
            database.write_frame(frame, use_frame_id=True)
            database.write_keypoints(number, view.to_colmap(xy).astype(np.float32))
        write_pairs(database, range(1, len(views) + 1), views, pairs)


def write_pairs(
    database: pycolmap.Database, ids: Sequence[int], views: Sequence[View], pairs: Sequence[VerifiedPair]
) -> None:
    """Write checked matches. View i is the database's image `ids[i]`."""
    for pair in pairs:
        view0, view1 = views[pair.image0], views[pair.image1]
        geometry = pycolmap.TwoViewGeometry(F=pair.F, inlier_matches=pair.indices.astype(np.uint32))
        geometry.config = pycolmap.TwoViewGeometryConfiguration.UNCALIBRATED
        if view0.source == view1.source == "given":
            geometry.config = pycolmap.TwoViewGeometryConfiguration.CALIBRATED
            geometry.E = view1.K.T @ pair.F @ view0.K
        database.write_matches(ids[pair.image0], ids[pair.image1], pair.indices.astype(np.uint32))
        database.write_two_view_geometry(ids[pair.image0], ids[pair.image1], geometry)


def check(views: Sequence[View], keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]) -> None:
    for view, xy in zip(views, keypoints, strict=True):
        if xy.shape[1:] != (2,) or not np.isfinite(xy).all():
            raise InputError(f"The keypoints of {view.photo.name} are not finite rows (x, y)")
    seen = set()
    for pair in pairs:
        images = pair.image0, pair.image1
        if len(set(images)) < 2 or min(images) < 0 or max(images) >= len(views) or frozenset(images) in seen:
            raise InputError(f"The pair {images} is repeated, or is not two of the {len(views)} images")
        seen.add(frozenset(images))
        for image, rows in zip(images, pair.indices.T, strict=True):
            name = views[image].photo.name
            if ((rows < 0) | (rows >= len(keypoints[image]))).any():
                raise InputError(f"A match points outside the {len(keypoints[image])} keypoints of {name}")
            if len(np.unique(rows)) < len(rows):
                raise InputError(f"A keypoint of {name} is matched twice within the pair {images}")
