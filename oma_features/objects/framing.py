"""The frame of a finished scan."""

from dataclasses import replace

import numpy as np
import trimesh

from oma_features.objects.cloud import Cloud
from oma_features.objects.poses import Solution


def standing(cloud: Cloud, solution: Solution, length: float) -> tuple[Cloud, Solution, np.ndarray]:
    """Move the scan into the smallest box around its cloud, whose sides are returned too.

    The origin is the box's middle, and its longest side is `length`. Of its axes, z is the one nearest to up in the
    pictures, and y the one that points most nearly away from the first camera.
    """
    sample = cloud.points[:: len(cloud.points) // 3000 + 1]
    axes = trimesh.bounds.oriented_bounds(without_strays(sample))[0][:3, :3]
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


def without_strays(points: np.ndarray) -> np.ndarray:
    """Drop the outermost half percent along each principal axis: one stray point would tilt the box."""
    along = np.abs((points - points.mean(0)) @ np.linalg.eigh(np.cov(points.T))[1])
    return points[(along <= np.percentile(along, 99.5, axis=0)).all(1)]
