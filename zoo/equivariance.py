"""Descriptors across views, on the test objects and on real photos: `python zoo/equivariance.py DESCRIPTOR...`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import oma_features as oma
from oma_features.evaluation.truth import PosedScene, read_scenes
from oma_features.geometry.epipolar import normalised

DATA = Path(os.environ.get("OMA_DATA", Path(__file__).parents[2] / "shared" / "data"))
PAIRS, NEIGHBOURS, ANGLE_DEG = 3, 6, 25
KEYPOINTS, LIMIT_PX = 1024, 2


def pairs_of(scene: PosedScene) -> Iterator[tuple[int, int]]:
    """Evenly spaced photos, each with that of its nearest cameras which is turned by closest to `ANGLE_DEG`."""
    poses = np.stack([scene.poses[photo.name] for photo in scene.photos])
    turns = Rotation.from_matrix(poses[..., :3])
    centres = -turns.inv().apply(poses[..., 3])
    for first in np.arange(PAIRS) * len(poses) // PAIRS:
        near = np.argsort(np.linalg.norm(centres - centres[first], axis=1))[1 : 1 + NEIGHBOURS]
        yield first, near[np.abs(np.degrees((turns[near] * turns[first].inv()).magnitude()) - ANGLE_DEG).argmin()]


def on_line(matches: oma.Matches, scene: PosedScene, names: list[str]) -> np.ndarray:
    """Which matches end within `LIMIT_PX` of their true epipolar line."""
    camera0, camera1, pose = scene.truth(*names)
    rays0, rays1 = (
        np.insert(normalised(camera.undistorted(xy.numpy()), camera.K), 2, 1, axis=1)
        for camera, xy in ((camera0, matches.keypoints0), (camera1, matches.keypoints1))
    )
    lines = np.cross(pose[:, 3], rays0 @ pose[:, :3].T)
    return camera1.K[0, 0] * np.abs(np.vecdot(lines, rays1)) < LIMIT_PX * np.linalg.norm(lines[:, :2], axis=1)


def real_scores(folder: Path, detector: oma.Detector, models: list[oma.Descriptor]) -> np.ndarray:
    """For each model: the percentage of mutual nearest neighbours on the line, and their number in a pair."""
    (scene,) = read_scenes(folder, "all", masks=folder / "masks" if (folder / "masks").is_dir() else None)
    rows = []
    for pair in pairs_of(scene):
        photos = [scene.photos[index] for index in pair]
        pictures = [photo.picture(1024) for photo in photos]
        keypoints = [detector.detect(picture, max_keypoints=KEYPOINTS) for picture in pictures]
        for model in models:
            matches = oma.NearestMatcher(ratio=1).match(*map(model.describe, pictures, keypoints))
            right = on_line(matches, scene, [photo.name for photo in photos])
            rows.append([100 * right.mean(), right.sum()])
    return np.reshape(rows, (PAIRS, len(models), 2)).mean(0)


def show(name: str, scores: np.ndarray) -> None:
    print(f"{name:24}" + "".join(f"{share:8.1f}% ({count:3.0f})" for share, count in scores), flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or ["dinov2.stock", "dinov2.oma"]
    print(oma.compare(oma.evaluate_equivariance, DATA / "rendered", [{"descriptor": n} for n in names]).markdown())
    detector, models = oma.load("lanet.oma-small"), [oma.load(name) for name in names]
    print(f"Matches on the true epipolar line: {', '.join(names)}")
    for kind in ("objects", "scenes"):
        results = {folder.name: real_scores(folder, detector, models) for folder in sorted(DATA.glob(f"{kind}/*/"))}
        for name, scores in (results | {f"mean of the {kind}": np.mean(list(results.values()), 0)}).items():
            show(name, scores)
