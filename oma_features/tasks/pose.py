"""One-shot object pose: match a picture with stored views whose points are known in 3D, and solve PnP."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Keypoints, Matches
from oma_features.geometry.absolute import ObjectPose, absolute_pose, lift, project
from oma_features.geometry.two_view import camera_matrix
from oma_features.matchers.nearest import mutual_neighbours
from oma_features.matchers.refinement import refine
from oma_features.synthetic.meshes import read_surface, views_around
from oma_features.tasks.search import DescriptorLike, Search, as_descriptor, as_points, as_rows, points_in
from oma_features.zoo.extractors import Field

# Lengths in working pixels.
STEP_PX = 6
THRESHOLD_PX = 8.0
ALIGNED_THRESHOLD_PX = 2.0
VIEWS, VIEW_SIDE = 96, 320
POINTS_A_VIEW = 1000
MAX_STORED = 120_000
ALIGNED_VIEWS = 3
ALIGNMENT_ROUNDS = 2
MIN_ALIGNED = 20


@dataclass(frozen=True, eq=False)
class View:
    picture: Picture
    xy: np.ndarray
    xyz: np.ndarray


class PoseEstimator:
    """Finds one rigid object, of which it has been shown some views."""

    def __init__(
        self, descriptor: DescriptorLike = "dinov2", *, max_size: int | None = MAX_SIZE, seed: int = 0
    ) -> None:
        self.model, self.max_size, self.seed = as_descriptor(descriptor), max_size, seed
        self.rng, self.views = np.random.default_rng(seed), list[View]()
        # A random sample of the views' points: each has a lot, and the lowest lots stay.
        self.descriptors: Tensor = torch.empty(0, device=self.model.device)
        self.points, self.owners, self.lots = np.empty((0, 3)), np.empty(0, int), np.empty(0)

    def add_points(self, image: ImageLike, keypoints: ArrayLike, points: ArrayLike) -> None:
        """Store a view by its keypoints (N, 2), and where they are on the object (N, 3)."""
        picture = load_picture(image, None, self.max_size)
        xy, xyz = as_points(keypoints, picture.size), as_rows(points, 3, "The object's points")
        if len(xy) != len(xyz) or not len(xy):
            raise InputError(f"A view needs a 3D point for each keypoint, and some: it has {len(xyz)} for {len(xy)}")
        self.descriptors = torch.cat([self.descriptors, Field(self.model, picture).at(xy)])
        self.points, self.lots = np.vstack([self.points, xyz]), np.append(self.lots, self.rng.random(len(xy)))
        self.owners = np.append(self.owners, np.full(len(xy), len(self.views)))
        self.views.append(View(picture, xy, xyz))
        if len(self.lots) > MAX_STORED:
            kept = np.argpartition(self.lots, MAX_STORED)[:MAX_STORED]
            self.descriptors, self.points = self.descriptors[kept], self.points[kept]
            self.owners, self.lots = self.owners[kept], self.lots[kept]

    def add_depth(
        self, image: ImageLike, depth: ArrayLike, K: ArrayLike, cam_from_object: ArrayLike, mask: MaskLike | None = None
    ) -> None:
        """Store a view by its depth (H, W) along z, unknown where it is 0 or not finite, and the object's mask."""
        picture, depths = load_picture(image, mask, self.max_size), np.asarray(depth, float)
        if depths.shape[::-1] != picture.size:
            raise InputError(f"The depth map has the shape {depths.shape}, but its image {picture.size[::-1]}")
        pose = as_rows(cam_from_object, 4, "cam_from_object")
        if len(pose) not in (3, 4) or not np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3), atol=1e-2):
            raise InputError("cam_from_object must be a rotation and a translation, as a matrix (3, 4) or (4, 4)")
        known = np.isfinite(depths) & (depths > 0) & (True if picture.mask is None else picture.mask)
        step = max(STEP_PX * picture.zoom.max(), np.sqrt(known.sum() / POINTS_A_VIEW))
        xy = np.rint(points_in(replace(picture, mask=known), step))
        if not len(xy):
            raise InputError("The view has no depth inside its mask")
        x, y = xy.astype(int).T
        self.add_points(replace(picture, mask=None), xy, lift(xy, depths[y, x], camera_matrix(K, "K"), pose))

    def add_mesh(self, path: PathLike, views: int = VIEWS) -> None:
        """Store rendered views from all around a textured or coloured mesh, with its z axis upwards."""
        if views < 1:
            raise InputError(f"A mesh needs at least one view, not {views}")
        for view in views_around(read_surface(Path(path)), views, VIEW_SIDE):
            self.add_depth(*view)

    def locate(
        self,
        image: ImageLike,
        K: ArrayLike,
        mask: MaskLike | None = None,
        *,
        step: float = STEP_PX,
        align: bool = True,
        min_inliers: int = 30,
        min_share: float = 0.2,
    ) -> ObjectPose | None:
        """The object's pose in an undistorted picture, or None if it is not found inside the mask.

        It is described every `step` pixels. With `align`, patches of the closest stored views confirm and sharpen the
        pose. One that they do not confirm needs `min_inliers` matches, which must be `min_share` of all.
        """
        if not self.views:
            raise InputError("No view of the object is stored: call add_points, add_depth or add_mesh first")
        picture, camera = load_picture(image, mask, self.max_size), camera_matrix(K, "K")
        search = Search(self.model, picture, step)
        if picture.blank or not len(search.points):
            return None
        rows, stored = (each.cpu().numpy() for each in mutual_neighbours(search.descriptors, self.descriptors, 1))
        found, inliers = self.solve(search.points[rows], self.points[stored], picture, camera, aligned=False)
        if align and inliers.any():
            closest = np.argsort(-np.bincount(self.owners[stored[inliers]]), kind="stable")[:ALIGNED_VIEWS]
            sharp = found
            for _round in range(ALIGNMENT_ROUNDS):
                ends = [aligned_points(self.views[i], picture, camera, sharp.cam_from_object) for i in closest]
                xy, xyz = (np.vstack(each) for each in zip(*ends, strict=True))
                sharp, _ = self.solve(xy, xyz, picture, camera, aligned=True)
                if not len(sharp.points):
                    break
            if len(sharp.points) >= MIN_ALIGNED:
                return sharp
        return found if inliers.sum() >= max(min_inliers, min_share * len(inliers), 4) else None

    def solve(
        self, xy: np.ndarray, xyz: np.ndarray, picture: Picture, K: np.ndarray, aligned: bool
    ) -> tuple[ObjectPose, np.ndarray]:
        threshold = (ALIGNED_THRESHOLD_PX if aligned else THRESHOLD_PX) * float(picture.zoom.max())
        pose, inliers = absolute_pose(xy, xyz, K, threshold, self.seed)
        return ObjectPose(pose, xy[inliers], xyz[inliers], aligned), inliers


def aligned_points(view: View, picture: Picture, K: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the view's patches align in the picture, starting from where the pose puts them, and their 3D points."""
    predicted = project(view.xyz, K, pose).astype(np.float32)
    inside, size = picture.allows(predicted), view.picture.size
    points = Keypoints(torch.from_numpy(view.xy), torch.ones(len(view.xy)), size)
    guesses = Matches(points.keypoints, torch.from_numpy(predicted), points.scores, size, picture.size)
    # A copy, so that the stored picture does not keep the grey image that is made of it.
    matches = refine(guesses[inside], replace(view.picture), picture, points)
    return matches.keypoints1.numpy(), view.xyz[cKDTree(view.xy).query(matches.keypoints0.numpy())[1]]
