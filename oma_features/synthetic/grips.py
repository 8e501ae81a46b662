"""A hand of capsules that holds a turning object. Lengths are in the object's longest sides."""

import numpy as np
import trimesh
from numpy.random import Generator

HIDDEN = 1 / 6  # The share of the object's outline that a grip covers.
REGRIP = 0.3  # The share of each grip's time that is spent on moving to the next.
CELL = 0.02

# Joint 0 is the elbow and joint 1 the wrist; then come four joints of each finger, from its knuckle to its tip.
FINGERS = 2 + np.arange(20).reshape(5, 4)
BONES = np.array([(0, 1), *((a, b) for finger in FINGERS for a, b in zip([1, *finger], finger, strict=False))])
RADII = np.array([0.15, 0.095, *[0.05, 0.04, 0.036, 0.032] * 5])
BALL = trimesh.creation.uv_sphere(count=[8, 6])


def hand_joints(points: np.ndarray, poses: np.ndarray, grips: int, rng: Generator) -> np.ndarray:
    """(T, 22, 3) in the camera's frame. Each grip turns with the object, whose surface has the `points`."""
    times = np.linspace(0, grips, len(poses), endpoint=False)
    held = []
    for number in range(grips + 1):
        pose = poses[np.abs(times - number - (1 - REGRIP) / 2).argmin()]
        joints = grip(points @ pose[:, :3].T, rng)
        moved = np.einsum("tab,jb->tja", poses[:, :, :3], joints @ pose[:, :3])
        moved[:, 0] = joints[0]
        held.append(moved + poses[:, None, :, 3])
    current, frames = times.astype(int), np.arange(len(poses))
    share = (1 - np.cos(np.pi * ((times % 1 - 1) / REGRIP + 1).clip(0)))[:, None, None] / 2
    before, after = np.array(held)[current, frames], np.array(held)[current + 1, frames]
    return before + share * (after - before) - share * (1 - share) * [0, 0, 0.8]  # It lifts off on the way.


def grip(points: np.ndarray, rng: Generator) -> np.ndarray:
    """Joints that reach in from below or beside the points, and lie on them as seen along z."""
    heading = rng.uniform(-0.1, 1.1) * np.pi
    outwards, across = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
    fan = np.array([-0.75, -0.28, -0.03, 0.2, 0.45])[:, None] * rng.choice([-1, 1]) * rng.uniform(0.7, 1.1)
    angles = fan + rng.normal(0, 0.025, (5, 4)).cumsum(1)
    lengths = np.outer([0.7, 0.95, 1, 0.95, 0.82], [0.28, 0.43, 0.54, 0.62])
    fingers = lengths[..., None] * (np.sin(angles)[..., None] * across - np.cos(angles)[..., None] * outwards)
    flat = np.vstack([np.zeros((2, 2)), fingers.reshape(-1, 2)])

    cells = np.unique(np.rint(points[:, :2] / CELL), axis=0) * CELL
    places = [flat + cells.mean(0) + reach * outwards for reach in np.linspace(0.3, 1.2, 19)]
    flat = min(places, key=lambda place: abs(covered(cells, place) - HIDDEN))
    # A paraboloid about each joint, pushed along z until it touches, lets the fingers curl round the edge.
    depths = (points[:, 2] + 3 * np.square(flat[:, None] - points[:, :2]).sum(2)).min(1).clip(max=0)
    joints = np.column_stack([flat, depths - RADII])
    joints[0] = [*(flat[1] + 0.9 * outwards + [0, 1.4]), -0.3]
    return joints


def covered(cells: np.ndarray, flat: np.ndarray) -> float:
    along = np.linspace([1, 0], [0, 1], 5)
    centres, radii = (along @ flat[BONES[1:]]).reshape(-1, 2), (RADII[BONES[1:]] @ along.T).ravel()
    return float((np.linalg.norm(cells[:, None] - centres, axis=2) < radii).any(1).mean())


def hand_mesh(joints: np.ndarray) -> trimesh.Trimesh:
    """Each bone is a ball, cut in two and pulled apart."""
    ends = BONES[:, (BALL.vertices[:, 2] > 0).astype(int)]
    axes = joints[BONES[:, 1]] - joints[BONES[:, 0]]
    frames = np.array([trimesh.geometry.align_vectors([0, 0, 1], axis)[:3, :3].T for axis in axes])
    vertices = joints[ends] + RADII[ends, None] * (BALL.vertices @ frames)
    faces = BALL.faces + len(BALL.vertices) * np.arange(len(BONES))[:, None, None]
    return trimesh.Trimesh(vertices.reshape(-1, 3), faces.reshape(-1, 3), process=False)
