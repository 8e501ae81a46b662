"""Measures on poses. A pose is a matrix (3, 4) or (4, 4) that takes world points into a camera."""

import numpy as np
from scipy.spatial.transform import Rotation

from oma_features.core.errors import InputError


def checked_pose(pose: np.ndarray, place: str) -> np.ndarray:
    """A pose (3, 4) that was read at `place`. Its rotation may have been rounded."""
    rotation = pose[:, :3]
    if not (np.isfinite(pose).all() and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02)):
        raise InputError(f"{place}: the pose is not a rotation matrix and a finite translation")
    if np.linalg.det(rotation) < 0:
        raise InputError(f"{place}: the pose is a mirror image. Its axes must be x right, y down and z forward")
    return pose.astype(float)


def camera_centre(cam_from_world: np.ndarray) -> np.ndarray:
    """Of one pose, or of a stack of them."""
    return -np.einsum("...ij,...i->...j", cam_from_world[..., :3, :3], cam_from_world[..., :3, 3])


def relative_pose(cam0_from_world: np.ndarray, cam1_from_world: np.ndarray) -> np.ndarray:
    """`cam1_from_cam0` (3, 4), or a stack of them."""
    rotation = cam1_from_world[..., :3, :3] @ cam0_from_world[..., :3, :3].mT
    return np.concatenate([rotation, cam1_from_world[..., :3, 3:] - rotation @ cam0_from_world[..., :3, 3:]], -1)


def pose_error_deg(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The larger of the angle between the rotations and the angle between the translations' directions."""
    turn = (np.trace(estimate[:3, :3] @ truth[:3, :3].T) - 1) / 2
    lengths = np.linalg.norm(estimate[:3, 3]) * np.linalg.norm(truth[:3, 3])
    heading = estimate[:3, 3] @ truth[:3, 3] / max(float(lengths), 1e-30)
    return float(np.degrees(np.arccos(np.clip(min(turn, heading), -1, 1))))


def unsigned_errors_deg(estimates: np.ndarray, truths: np.ndarray) -> np.ndarray:
    """`pose_error_deg` for poses (N, 3, 4), blind to the sign of t, as benchmarks are. 180 for a pose of NaN."""
    errors, valid = np.full(len(truths), 180.0), np.isfinite(estimates).all((1, 2))
    if valid.any():
        found, true = estimates[valid], truths[valid]
        turns = (Rotation.from_matrix(found[..., :3]) * Rotation.from_matrix(true[..., :3]).inv()).magnitude()
        across = np.linalg.norm(np.cross(found[..., 3], true[..., 3]), axis=1)
        along = np.abs(np.vecdot(found[..., 3], true[..., 3]))
        headings = np.where(along > 0, np.arctan2(across, along), np.pi / 2)
        errors[valid] = np.degrees(np.maximum(turns, headings))
    return errors


def turn_misfit_px(xy0: np.ndarray, xy1: np.ndarray, focals: np.ndarray) -> float:
    """How well a camera that only turns explains matches: the median error under the best of the focal lengths.

    The points (M, 2) are measured from the principal point.
    """
    depths = np.broadcast_to(focals[:, None, None], (len(focals), len(xy0), 1))
    rays0, rays1 = (np.concatenate([np.broadcast_to(xy, (len(focals), *xy.shape)), depths], 2) for xy in (xy0, xy1))
    rays0, rays1 = (rays / np.linalg.norm(rays, axis=2, keepdims=True) for rays in (rays0, rays1))
    weights = np.ones_like(depths)
    for _round in range(4):
        u, _, vt = np.linalg.svd((weights * rays0).mT @ rays1)
        errors = depths * np.linalg.norm(rays0 @ u @ vt - rays1, axis=2, keepdims=True)
        weights = 1 / (1 + errors**2)
    return float(np.median(errors, 1).min())
