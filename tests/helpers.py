import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import combinations
from pathlib import Path

import numpy as np
import pycolmap
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from oma_features.zoo.registry import describe_models

OWN_EXTRACTORS = [row["name"] for row in describe_models("*.oma*") if row["kind"] == "extractor"]
ROOT = Path(__file__).parents[1]
SIZE = (400, 304)
K = np.array([[430, 0, 204.0], [0, 436, 148.0], [0, 0, 1]])  # Off centre, so that a wrong turn or flip shows.

TURN = Image.Transpose
# What a camera does to the upright picture before it stores it under each EXIF tag.
STORING = {2: TURN.FLIP_LEFT_RIGHT, 3: TURN.ROTATE_180, 4: TURN.FLIP_TOP_BOTTOM, 5: TURN.TRANSPOSE}
STORING |= {6: TURN.ROTATE_90, 7: TURN.TRANSVERSE, 8: TURN.ROTATE_270}


def save_tagged(pixels, path, orientation=1, focal_35mm=None):
    picture, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if focal_35mm:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = focal_35mm
    (picture.transpose(STORING[orientation]) if orientation in STORING else picture).save(path, exif=exif, quality=98)
    return path


def write_truth(folder, poses):
    folder.mkdir()
    (folder / "cameras.txt").write_text(
        f"1 PINHOLE {SIZE[0]} {SIZE[1]} {K[0, 0]} {K[1, 1]} {K[0, 2] + 0.5} {K[1, 2] + 0.5}\n"
    )
    rows = [
        [number, *Rotation.from_matrix(pose[:, :3]).as_quat(scalar_first=True), *pose[:, 3], 1, name]
        for number, (name, pose) in enumerate(poses.items(), 1)
    ]
    (folder / "images.txt").write_text("".join(" ".join(map(str, row)) + "\n\n" for row in rows))
    (folder / "points3D.txt").touch()


def model_poses(folder):
    return {image.name: image.cam_from_world().matrix() for image in pycolmap.Reconstruction(folder).images.values()}


def open_as_colmap_3(database):
    """The statements of COLMAP 3.8 to 3.13 that fail on pycolmap 4's tables."""
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS pose_priors (image_id INTEGER)")
        connection.execute("SELECT prior_qw, prior_tz FROM images JOIN pose_priors USING (image_id)")
        connection.execute("DROP TABLE pose_priors")


def motion(pose0, pose1):
    return (np.vstack([pose1, [0, 0, 0, 1]]) @ np.linalg.inv(np.vstack([pose0, [0, 0, 0, 1]])))[:3]


def motion_error(found, true):
    """In degrees. Written apart from the package's metric, so that the two check each other."""
    turn = Rotation.from_matrix(found[:3, :3] @ true[:3, :3].T).magnitude()
    heading = np.arctan2(np.linalg.norm(np.cross(found[:3, 3], true[:3, 3])), found[:3, 3] @ true[:3, 3])
    return np.degrees(max(turn, heading))


def pose_errors(found, truth):
    """For every pair of the true images; 180 where one has no pose."""
    return np.array(
        [
            motion_error(motion(found[a], found[b]), motion(truth[a], truth[b])) if {a, b} <= found.keys() else 180
            for a, b in combinations(truth, 2)
        ]
    )


def auc5(found, truth):
    return 100 * np.clip(1 - pose_errors(found, truth) / 5, 0, 1).mean()


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "store" not in path.name}
