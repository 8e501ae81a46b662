"""Poses along a video: each from its own points, then steadied by its neighbours where those points say little.

A step turns the world under a camera and shifts it: six numbers, the turn first.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import block_diag, csr_array, diags_array, eye_array, kron
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from oma_features.geometry.absolute import transform
from oma_features.geometry.bundle import moved, pose_derivatives

INDEPENDENT = 0.1  # The share of a frame's points that err independently, in effect.
MAX_JERK = np.radians(5)  # From frame to frame.
FIXED = 1e12


class Measured(NamedTuple):
    pose: np.ndarray  # (3, 4)
    information: np.ndarray  # (6, 6), on its step


def measured(pose: np.ndarray, xyz: np.ndarray, rays: np.ndarray, weights: np.ndarray) -> Measured:
    """Polish a pose on points (N, 3) and their rays, whose weights are one over their expected errors."""
    for _ in range(3):
        local = transform(xyz, pose)
        errors = (rays - local[:, :2] / local[:, 2:]) * weights[:, None]
        trust = 1 / np.sqrt(1 + np.vecdot(errors, errors) / 2)
        slopes = pose_derivatives(pose[None, :, :3], xyz, local, weights * trust).reshape(-1, 6)
        pose = moved(pose[None], np.linalg.lstsq(slopes, (errors * trust[:, None]).ravel())[0][None])[0]
    return Measured(pose, INDEPENDENT * slopes.T @ slopes)


def steadied(fixed: Mapping[int, np.ndarray], free: Mapping[int, Measured]) -> dict[int, np.ndarray]:
    """The free frames' poses, balanced against sudden changes of speed.

    One view hardly tells how far a thin or flat object is tilted. It does tell its roll, so the roll shows how
    steady this video is. Photos that follow no path are left as they are.
    """
    poses = dict(sorted({**fixed, **{frame: each.pose for frame, each in free.items()}}.items()))
    frames, stack = np.array(list(poses)), np.stack(list(poses.values()))
    middles = np.flatnonzero(frames[2:] - frames[:-2] == 2) + 1
    speeds = Rotation.from_matrix(stack[:-1, :, :3].mT @ stack[1:, :, :3]).as_rotvec()
    jerks = speeds[middles] - speeds[middles - 1]
    if not free or len(middles) < 5 or np.median(np.linalg.norm(jerks, axis=1)) > MAX_JERK:
        return {frame: poses[frame] for frame in free}
    usual = np.median(np.abs(np.vecdot(jerks, stack[middles, 2, :3]))) + 1e-6

    whole = np.stack([free[frame].information if frame in free else FIXED * np.eye(6) for frame in poses])
    shifts = -np.linalg.pinv(whole[:, 3:, 3:]) @ whole[:, 3:, :3]  # The shift that goes best with each turn.
    held = block_diag(list(whole[:, :3, :3] + whole[:, :3, 3:] @ shifts + np.eye(3)))
    bends = diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(len(frames) - 2, len(frames)))
    bends, left = kron(csr_array(bends)[middles - 1], eye_array(3)), np.zeros_like(jerks)
    for _ in range(4):  # A real jolt counts for less each time.
        trust = diags_array(1 / (usual**2 + np.vecdot(left, left) / 16).repeat(3))
        turns = spsolve((held + bends.T @ trust @ bends).tocsc(), -bends.T @ (trust @ jerks.ravel()))
        left = jerks + (bends @ turns).reshape(-1, 3)
    turns = turns.reshape(-1, 3)
    stack = moved(stack, np.hstack([turns, np.vecdot(shifts, turns[:, None])]))
    return {frame: pose for frame, pose in zip(poses, stack, strict=True) if frame in free}


def between(poses: np.ndarray, frames: Sequence[int], frame: int) -> np.ndarray:
    """The pose at a frame, for an even motion through two poses (2, 3, 4) about the origin."""
    share, (first, second) = (frame - frames[0]) / (frames[1] - frames[0]), Rotation.from_matrix(poses[..., :3])
    turn = (second * first.inv()) ** share * first
    return np.column_stack([turn.as_matrix(), np.array([1 - share, share]) @ poses[..., 3]])


def interpolate(poses: Mapping[int, np.ndarray], missing: set[int], longest: int) -> dict[int, np.ndarray]:
    """Poses for the missing frames in gaps of up to `longest` frames."""
    filled = {}
    for before, after in pairwise(sorted(poses)):
        if after - before <= longest + 1:
            for frame in missing.intersection(range(before, after)):
                filled[frame] = between(np.stack([poses[before], poses[after]]), (before, after), frame)
    return filled
