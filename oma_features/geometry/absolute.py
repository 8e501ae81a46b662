"""A camera's pose from points that are known in the image and in space, and going between the two."""

from dataclasses import dataclass

import numpy as np
import poselib


@dataclass(frozen=True, eq=False, repr=False)
class ObjectPose:
    cam_from_object: np.ndarray  # (4, 4), in the units of the stored points.
    keypoints: np.ndarray  # (M, 2): the inliers in the picture,
    points: np.ndarray  # (M, 3): and on the object.
    aligned: bool  # Whether they come from aligned patches, which are far more exact than descriptors.

    def __repr__(self) -> str:
        return f"ObjectPose({len(self.points)} {'aligned' if self.aligned else 'matched'} inliers)"


def absolute_pose(
    xy: np.ndarray, xyz: np.ndarray, K: np.ndarray, threshold_px: float, seed: int = 0, rounds: int = 10_000
) -> tuple[np.ndarray, np.ndarray]:
    """`cam_from_world` (4, 4) and the inliers (N,), by RANSAC on P3P. Too few points give no inliers."""
    if len(xy) < 4:
        return np.eye(4), np.zeros(len(xy), bool)
    camera = {"model": "PINHOLE", "width": 0, "height": 0, "params": [K[0, 0], K[1, 1], K[0, 2], K[1, 2]]}
    ransac = {"max_reproj_error": threshold_px, "seed": seed, "max_iterations": rounds}
    pose, report = poselib.estimate_absolute_pose(xy, xyz, camera, ransac, {"loss_scale": threshold_px / 2})
    return np.vstack([pose.Rt, [0, 0, 0, 1]]), np.array(report["inliers"], bool) & np.isfinite(pose.Rt).all()


def transform(xyz: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Points (N, 3) under a pose (3 or 4, 4), or under each of a stack of them."""
    return xyz @ pose[..., :3, :3].mT + pose[..., None, :3, 3]


def project(xyz: np.ndarray, K: np.ndarray, cam_from_world: np.ndarray) -> np.ndarray:
    """The pixels (..., N, 2) of world points (N, 3)."""
    rays = transform(xyz, cam_from_world) @ K.T
    return rays[..., :2] / rays[..., 2:]


def lift(xy: np.ndarray, depths: np.ndarray, K: np.ndarray, cam_from_world: np.ndarray) -> np.ndarray:
    """The world points (N, 3) of pixels (N, 2) at these depths along the camera's z."""
    rays = np.column_stack([xy, np.ones(len(xy))]) @ np.linalg.inv(K).T
    return (rays * depths[:, None] - cam_from_world[:3, 3]) @ cam_from_world[:3, :3]
