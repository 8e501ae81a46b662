"""The frame of a finished scan."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from oma_features.objects.cloud import Cloud
from oma_features.objects.poses import Solution


def standing(cloud: Cloud, solution: Solution, length: float) -> tuple[Cloud, Solution, np.ndarray]:
    """Move the scan into the smallest box around its cloud, whose sides are returned too.

    The origin is the box's middle, and its longest side is `length`. Of its axes, z is the one nearest to up in the
    pictures, and y the one that points most nearly away from the first camera.
    """
    axes = box_axes(cloud.points[:: len(cloud.points) // 1500 + 1])
    shown = np.array([solution.views[frame].upright(pose)[1][:, :3] for frame, pose in solution.poses.items()])
    signed = np.vstack([axes, -axes])
    up = signed[np.argmax(signed @ -shown[:, 1].mean(0))]
    away = signed[np.argmax(signed @ shown[0, 2] - 9 * np.abs(signed @ up))]
    turn = np.stack([np.cross(away, up), away, up])
    low, high = np.percentile(cloud.points @ turn.T, [0.2, 99.8], axis=0)
    middle, scale = (low + high) / 2 @ turn, length / (high - low).max()

    def moved(points: np.ndarray) -> np.ndarray:
        return scale * (points - middle) @ turn.T

    poses = {
        frame: np.column_stack([pose[:, :3] @ turn.T, scale * (pose[:, :3] @ middle + pose[:, 3])])
        for frame, pose in solution.poses.items()
    }
    return (
        Cloud(moved(cloud.points), cloud.colours, cloud.normals @ turn.T, scale * cloud.spacing),
        replace(solution, poses=poses, points={frame: moved(each) for frame, each in solution.points.items()}),
        scale * (high - low),
    )


def box_axes(points: np.ndarray) -> np.ndarray:
    """Of the box with the least sum of sides, by random search.

    The least volume would not do: two faces of a box that meet at an edge fit as well into one that stands askew.
    """
    rng, best = np.random.default_rng(0), np.eye(3)
    for spread in (1.0, 0.2, 0.08, 0.03, 0.01, 0.004):
        turns = Rotation.from_rotvec(np.vstack([np.zeros(3), rng.normal(0, spread, (200, 3))])).as_matrix() @ best
        along = np.sort((turns @ points.T).astype(np.float32))
        strays = len(points) // 300
        best = turns[(along[..., -1 - strays] - along[..., strays]).sum(1).argmin()]
    return best
