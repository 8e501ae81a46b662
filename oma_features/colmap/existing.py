"""Reading a user's COLMAP database, and replacing its keypoints and matches."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import View
from oma_features.colmap.database import VerifiedPair, check, write_pairs
from oma_features.core.errors import InputError


def copy_database(source: Path, target: Path) -> None:
    """Only copies are opened with pycolmap, which upgrades what it opens. SQLite copies in one transaction."""
    if not source.is_file():
        raise InputError(f"There is no database {source}")
    try:
        with closing(sqlite3.connect(source)) as old:
            old.execute("SELECT name, model FROM images JOIN cameras USING (camera_id) LIMIT 0")
            with closing(sqlite3.connect(target)) as new:
                old.backup(new)
    except sqlite3.Error as error:
        raise InputError(f"Cannot copy {source} as a COLMAP database: {error}") from error


def cameras_in(path: Path) -> dict[str, pycolmap.Camera]:
    """By image name."""
    with pycolmap.Database.open(path) as database:
        return {image.name: database.read_camera(image.camera_id) for image in database.read_all_images()}


def refill(path: Path, views: Sequence[View], keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]) -> None:
    """Old descriptors go with the old keypoints. Images that are not among the views are left with neither."""
    check(views, keypoints, pairs)
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        database.clear_two_view_geometries()
        database.clear_matches()
        database.clear_descriptors()
        database.clear_keypoints()
        ids = [database.read_image_with_name(view.photo.name).image_id for view in views]
        for image_id, view, xy in zip(ids, views, keypoints, strict=True):
            database.write_keypoints(image_id, view.to_colmap(xy).astype(np.float32))
        write_pairs(database, ids, views, pairs)
