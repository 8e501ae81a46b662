"""The two protocols for an object's scan. A figure that a sequence cannot give is left out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from oma_features.evaluation.kaggle.registration import nearest_rotations
from oma_features.evaluation.object_truth import Truth
from oma_features.evaluation.pose_scores import FAILED, exact_areas
from oma_features.geometry.absolute import transform
from oma_features.geometry.poses import camera_centre, relative_pose

MIN_CAMERAS = 3
CAP_MM = 20

Row = dict[str, float]


@dataclass(frozen=True, eq=False)
class Estimate:
    """What a method found, in a frame and scale of its own."""

    poses: dict[str, np.ndarray]  # By the names of the frames, and for their upright images.
    cloud: np.ndarray  # (N, 3)
    first_points: np.ndarray  # (M, 3): the model's points that the first frame with a true pose observes.


class Similarity(NamedTuple):
    """From the method's frame to the object's."""

    scale: float
    rotation: np.ndarray
    shift: np.ndarray

    def points(self, xyz: np.ndarray) -> np.ndarray:
        return self.scale * xyz @ self.rotation.T + self.shift

    def poses(self, poses: np.ndarray) -> np.ndarray:
        rotations = poses[..., :3] @ self.rotation.T
        return np.concatenate([rotations, (self.scale * poses[..., 3] - rotations @ self.shift)[..., None]], 2)


def exact_scores(estimate: Estimate, truth: Truth) -> Row:
    """Every frame counts, and a scan that cannot be aligned has an F-score of 0."""
    first, second = np.triu_indices(len(truth.poses), 1)
    stacks = np.array([[estimate.poses.get(name, FAILED), pose] for name, pose in truth.poses.items()]).swapaxes(0, 1)
    found, true = relative_pose(stacks[:, first], stacks[:, second])
    row = {name: areas.mean() for name, areas in exact_areas(found, true).items()}
    found, true = paired_poses(estimate, truth)
    cloud = estimate.cloud[:0]
    if (fit := fit_cameras(found, true, by_orientations=False)) is not None:
        aligned, cloud = fit.poses(found), fit.points(estimate.cloud)
        row["rot_deg"] = angles_deg(aligned, true).mean()
        row["centre_err"] = np.linalg.norm(camera_centre(aligned) - camera_centre(true), axis=1).mean()
    if truth.surface is not None:
        distances = distances_mm(cloud, truth.surface)
        for limit in (2, 5):
            row |= f_score([each < limit for each in distances], limit)
    return row


def oma_scores(estimate: Estimate, truth: Truth) -> Row:
    """Only posed frames count, and a scan that cannot be aligned has no figure but its `success` of 0."""
    found, true = paired_poses(estimate, truth)
    held = len(truth.poses) < MIN_CAMERAS
    fit = fit_first_camera(estimate, truth) if held else fit_cameras(found, true, by_orientations=True)
    if fit is None:
        return {"success": 0}
    row: Row = {"success": 100}
    if not held:
        aligned = fit.poses(found)
        degrees, cm = angles_deg(aligned, true), 100 * np.linalg.norm(aligned[..., 3] - true[..., 3], axis=1)
        row |= {"rot_deg": degrees.mean(), "trans_cm": cm.mean()}
        row |= {f"within{limit}deg": 100 * np.mean(degrees <= limit) for limit in (2, 5, 10)}
        row |= {f"within{limit}cm": 100 * np.mean(cm <= limit) for limit in (1, 5, 10)}
        row |= {f"rot_auc{limit}": 100 * np.mean(degrees[:, None] < np.arange(1, limit + 1)) for limit in (5, 10, 30)}
    if truth.surface is not None:
        distances = distances_mm(fit.points(estimate.cloud), truth.surface)
        for limit in (1, 2, 5):
            row |= f_score([each <= limit for each in distances], limit)
        accuracy, completeness = (each.clip(max=CAP_MM).mean() for each in distances)
        row |= {"accuracy_mm": accuracy, "completeness_mm": completeness, "overall_mm": (accuracy + completeness) / 2}
    return row


def paired_poses(estimate: Estimate, truth: Truth) -> list[np.ndarray]:
    names = [name for name in truth.poses if name in estimate.poses]
    return [np.reshape([poses[name] for name in names], (-1, 3, 4)) for poses in (estimate.poses, truth.poses)]


def fit_cameras(found: np.ndarray, true: np.ndarray, by_orientations: bool) -> Similarity | None:
    """The least-squares fit of the centres. Its rotation is theirs (Umeyama), or that of the cameras' orientations."""
    if len(found) < MIN_CAMERAS:
        return None
    source, target = camera_centre(found), camera_centre(true)
    a, b = source - source.mean(0), target - target.mean(0)
    if np.square(a).sum() <= 1e-20 * np.square(source).sum():
        return None
    rotation = nearest_rotations((true[..., :3].mT @ found[..., :3]).sum(0) if by_orientations else b.T @ a)
    scale = (b * (a @ rotation.T)).sum() / np.square(a).sum()
    return Similarity(scale, rotation, target.mean(0) - scale * rotation @ source.mean(0))


def fit_first_camera(estimate: Estimate, truth: Truth) -> Similarity | None:
    """Put the first camera on its true pose, and scale the median depth of its points to that of the depth map."""
    name, true = next(iter(truth.poses.items()))
    if name not in estimate.poses or truth.first_depth is None:
        return None
    (depth, K), found = truth.first_depth(), estimate.poses[name]
    rays = transform(estimate.first_points if len(estimate.first_points) else estimate.cloud, found) @ K.T
    rays = rays[rays[:, 2] > 0]
    x, y = np.rint(rays[:, :2] / rays[:, 2:] + 1).clip(0, np.add(depth.shape[::-1], 1)).astype(int).T
    measured = np.pad(depth, 1)[y, x]
    if not measured.any():
        return None
    scale = float(np.median(measured[measured > 0]) / np.median(rays[measured > 0, 2]))
    return Similarity(scale, true[:, :3].T @ found[:, :3], (scale * found[:, 3] - true[:, 3]) @ true[:, :3])


def angles_deg(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    return np.degrees(Rotation.from_matrix(found[..., :3] @ true[..., :3].mT).magnitude())


def distances_mm(cloud: np.ndarray, surface: np.ndarray) -> list[np.ndarray]:
    """From each point of the cloud to the surface, and the reverse. Infinite beyond the cap, or without points."""
    if not len(cloud):
        return [np.array([np.inf])] * 2
    ways = (cloud, surface), (surface, cloud)
    trees = ((source, KDTree(target, balanced_tree=False, compact_nodes=False)) for source, target in ways)
    return [1000 * tree.query(source, distance_upper_bound=CAP_MM / 1000)[0] for source, tree in trees]


def f_score(close: list[np.ndarray], limit: int) -> Row:
    precision, recall = (each.mean() for each in close)
    harmonic = 2 * precision * recall / max(precision + recall, 1e-12)
    return {f"p{limit}": precision, f"r{limit}": recall, f"f{limit}": harmonic}


PROTOCOLS = {"exact": exact_scores, "oma": oma_scores}
