"""Reading a user's COLMAP database, and replacing its keypoints and matches.

pycolmap never opens it: that would upgrade its tables beyond what the user's COLMAP reads, or fail on those of 3.10.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import View
from oma_features.colmap.database import VerifiedPair, check, write_pairs
from oma_features.colmap.writing import check_closed, new_database
from oma_features.core.errors import InputError
from oma_features.core.files import scratch_folder

REPLACED = ("two_view_geometries", "matches", "descriptors", "keypoints")
SHARED_COLUMNS = """
SELECT name FROM pragma_table_info(:table, 'main') INTERSECT SELECT name FROM pragma_table_info(:table, 'ours')
"""


@contextmanager
def connected(path: Path) -> Iterator[sqlite3.Connection]:
    """The block is one transaction."""
    if not path.is_file():
        raise InputError(f"There is no database {path}")
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            yield connection
    except sqlite3.Error as error:
        raise InputError(f"Cannot use {path} as a COLMAP database: {error}") from error


def copy_database(source: Path, target: Path) -> None:
    """With what is still in its journal, which a copy of the file would lack."""
    with connected(source) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def cameras_in(path: Path) -> dict[str, pycolmap.Camera]:
    """By image name."""
    columns = "name, camera_id, model, width, height, params, prior_focal_length"
    with connected(path) as connection:
        rows = connection.execute(f"SELECT {columns} FROM images JOIN cameras USING (camera_id)").fetchall()
    cameras, models = {}, {int(model): model for model in pycolmap.CameraModelId.__members__.values()}
    for name, camera_id, model, width, height, params, prior in rows:
        if model not in models:
            raise InputError(f"{name} in {path} has the camera model {model}, which this pycolmap does not know")
        lens = {"model": models[model], "params": np.frombuffer(params or b""), "has_prior_focal_length": bool(prior)}
        cameras[name] = pycolmap.Camera(camera_id=camera_id, width=width, height=height, **lens)
    return cameras


def refill(path: Path, views: Sequence[View], keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]) -> None:
    """Old descriptors go with the old keypoints. Images that are not among the views are left with neither."""
    check(views, keypoints, pairs)
    with scratch_folder() as scratch, connected(path) as theirs:
        by_name = dict(theirs.execute("SELECT name, image_id FROM images"))
        ids, ours = [by_name[view.photo.name] for view in views], Path(scratch, "ours.db")
        with new_database(ours) as database:
            camera_id = database.write_camera(views[0].camera)  # Only so that the images have one.
            for image_id, view, xy in zip(ids, views, keypoints, strict=True):
                image = pycolmap.Image(name=view.photo.name, camera_id=camera_id, image_id=image_id)
                database.write_image(image, use_image_id=True)
                database.write_keypoints(image_id, view.to_colmap(xy).astype(np.float32))
            write_pairs(database, ids, views, pairs)
        theirs.execute("ATTACH ? AS ours", [str(ours)])
        for table in REPLACED:
            columns = ", ".join(name for (name,) in theirs.execute(SHARED_COLUMNS, {"table": table}))
            theirs.execute(f"DELETE FROM main.{table}")
            theirs.execute(f"INSERT INTO main.{table} ({columns}) SELECT {columns} FROM ours.{table}")


def open_to_older(path: Path) -> None:
    """Let COLMAP 3 read a database that we wrote. Call it last: opening it with pycolmap undoes this in part."""
    with connected(path) as connection:
        connection.execute("DROP TABLE pose_priors")  # It is empty, and each version makes it anew in its own form.
        for column in ("qw", "qx", "qy", "qz", "tx", "ty", "tz"):  # Where 3.8 keeps its priors.
            connection.execute(f"ALTER TABLE images ADD COLUMN prior_{column} REAL")
    check_closed(path)
