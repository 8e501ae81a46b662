"""Object pose, tracking and transfer on the rendered test videos: `python zoo/tasks.py DESCRIPTOR...`."""

import os
import sys
from pathlib import Path

import numpy as np

import oma_features as oma
from oma_features.core.video import read_frames
from oma_features.evaluation.pose import onepose_recalls
from oma_features.evaluation.posed_videos import VIDEO, PosedVideo
from oma_features.evaluation.tracking import SIDE, track_scores
from oma_features.formats.pose_sets import Target

DATA = Path(os.environ.get("OMA_DATA", Path(__file__).parents[2] / "shared" / "data")) / "rendered"
OBJECTS = ("cracker_box", "tomato_soup_can", "power_drill", "mug")
TRACKED_FRAMES, POINTS = 24, 100


class Video(PosedVideo):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.frames = [frame.picture for frame in read_frames(folder / VIDEO)]
        self.size = self.frames[0].size

    def points(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        return self.truth(number, self.size)[1:]


def some(chosen: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.flatnonzero(chosen), count, replace=False)


def pose(model: oma.Descriptor, on_table: Video, in_hand: Video) -> dict[str, float]:
    estimator, rows = oma.PoseEstimator(model), []
    for number in range(0, 90, 10):
        xy, visible = on_table.points(number)
        estimator.add_points(on_table.frames[number], xy[kept := some(visible, 600)], on_table.surface[kept])
    for number in range(0, 90, 18):
        found = estimator.locate(in_hand.frames[number], in_hand.K)
        target = Target(in_hand.folder, in_hand.K, in_hand.pose(number))
        rows.append({"found": 100 * bool(found)} | onepose_recalls(found and found.cam_from_object[:3], target))
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def tracking_and_transfer(model: oma.Descriptor, video: Video) -> dict[str, float]:
    xy, visible = (np.stack(each, 1) for each in zip(*map(video.points, range(TRACKED_FRAMES)), strict=True))
    rows = some(visible[:, 0], POINTS)
    tracks = oma.track(video.frames[:TRACKED_FRAMES], xy[rows, 0], model)
    errors = np.linalg.norm((tracks.xy - xy[rows]) * SIDE / video.size, axis=2)
    scores = track_scores(*(each[:, 1:].ravel() for each in (errors, tracks.visible, visible[rows])))
    rows = some(visible[:, 0] & visible[:, 6], POINTS)
    found = oma.transfer_keypoints(video.frames[0], video.frames[6], xy[rows, 0], model)
    return scores | {
        "transfer_16px": 100 * np.mean(np.linalg.norm(found.keypoints1.numpy() - xy[rows, 6], axis=1) < 16)
    }


if __name__ == "__main__":
    models, results = {name: oma.load(name) for name in sys.argv[1:] or ["dinov2"]}, {}
    for thing in OBJECTS:
        on_table, in_hand = Video(DATA / f"{thing}_static"), Video(DATA / f"{thing}_dynamic")
        for name, model in models.items():
            results.setdefault(name, []).append(pose(model, on_table, in_hand) | tracking_and_transfer(model, in_hand))
    for name, rows in results.items():
        print(f"{name}: the mean, then {', '.join(OBJECTS)}")
        for metric in rows[0]:
            values = [row[metric] for row in rows]
            print(f"  {metric:20}{np.mean(values):6.1f}  {''.join(f'{value:6.0f}' for value in values)}")
