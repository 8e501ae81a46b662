"""A scan's keypoints, matches and points, numbered as COLMAP wants them."""

from collections.abc import Mapping

import numpy as np

from oma_features.colmap.building import build_model
from oma_features.colmap.cameras import View
from oma_features.colmap.database import VerifiedPair
from oma_features.colmap.mapping import Reconstruction
from oma_features.geometry.poses import relative_pose
from oma_features.objects.cutouts import Cutout
from oma_features.objects.poses import Solution
from oma_features.objects.tracks import numbered


def colmap_model(
    keyframes: Mapping[int, Cutout], solution: Solution
) -> tuple[Reconstruction, list[View], list[np.ndarray], list[VerifiedPair]]:
    """The model of all posed frames, and what its database holds."""
    frames, posed = list(solution.poses), {frame: keyframes[frame] for frame in solution.points}
    views, poses = [solution.views[frame] for frame in frames], list(solution.poses.values())
    keypoints, matches = numbered(posed, solution.sightings, frames)
    counts = np.array([len(posed[frame].anchors) if frame in posed else 0 for frame in frames])
    starts, rows = np.cumsum(counts) - counts, []
    for pair, indices in matches.items():
        for host in (0, 1):  # One end of each match is an anchor, and so stands for the point.
            own = indices[indices[:, host] < counts[pair[host]]]
            points = starts[pair[host]] + own[:, host]
            rows += [np.column_stack([points, np.full(len(own), pair[side]), own[:, side]]) for side in (0, 1)]
    hosts = [frame for frame in frames if frame in posed]
    xyz = np.concatenate([solution.points[frame] for frame in hosts])
    colours = np.concatenate([posed[frame].colours_at(posed[frame].anchors) for frame in hosts])
    model = build_model(views, poses, keypoints, xyz, colours, np.unique(np.vstack(rows), axis=0))

    pairs = []
    for (i, j), indices in matches.items():
        pose = relative_pose(poses[i], poses[j])
        F = np.linalg.inv(views[j].K).T @ np.cross(pose[:, 3], pose[:, :3].T).T @ np.linalg.inv(views[i].K)
        pairs.append(VerifiedPair(i, j, indices, F))
    return model, views, keypoints, pairs
