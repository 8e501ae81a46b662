"""Bundle adjustment in which each sighting has its own weight, which COLMAP's lacks.

A point is a ray of the camera that hosts it, and one unknown: its inverse depth. That suits points that were chosen
in one picture and sought in the others. Rays are (x, y) on the plane at depth 1.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.spatial.transform import Rotation

from oma_features.geometry.poses import camera_centre

LENS_STIFFNESS = 10.0  # Against a change of the lens that nothing demands.


@dataclass(frozen=True, eq=False)
class Bundle:
    poses: np.ndarray  # (C, 3, 4) `cam_from_world`; NaN for a camera without one, whose sightings count for nothing
    hosts: np.ndarray  # (P,)
    rays: np.ndarray  # (P, 2)
    inverse_depths: np.ndarray  # (P,); NaN where unknown
    points: np.ndarray  # (N,): for each sighting, what is seen,
    cameras: np.ndarray  # (N,) by whom,
    seen: np.ndarray  # (N, 2) along which ray,
    weights: np.ndarray  # (N,) and one over that ray's expected error.

    def only(self, sightings: np.ndarray) -> Self:
        names = ("points", "cameras", "seen", "weights")
        return replace(self, **{name: getattr(self, name)[sightings] for name in names})

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Over each point's sightings."""
        return np.bincount(self.points, np.nan_to_num(values), len(self.hosts))

    def origins_and_directions(self) -> tuple[np.ndarray, np.ndarray]:
        centres = camera_centre(self.poses)
        return centres[self.hosts], np.einsum("pij,pi->pj", self.poses[self.hosts, :, :3], with_depth(self.rays))

    def positions(self) -> np.ndarray:
        origins, directions = self.origins_and_directions()
        return origins + directions / self.inverse_depths[:, None]

    def in_cameras(self, xyz: np.ndarray, *, directions: bool = False) -> np.ndarray:
        """Something of each point (P, 3), in the camera of each sighting."""
        poses = self.poses[self.cameras]
        return np.einsum("nij,nj->ni", poses[..., :3], xyz[self.points]) + (0 if directions else poses[..., 3])

    def misfits(self) -> np.ndarray:
        """Each sighting's error over its expected error. Infinite where a pose or the depth is missing."""
        local = self.in_cameras(self.positions())
        errors = self.weights * np.linalg.norm(local[:, :2] / local[:, 2:] - self.seen, axis=1)
        return np.where(local[:, 2] > 0, errors, np.inf)

    def triangulated(self) -> tuple[Self, np.ndarray]:
        """The depths for these poses, robustly, and how well each is known: one over its squared relative error."""
        origins, directions = self.origins_and_directions()
        far, shift = self.in_cameras(directions, directions=True), self.in_cameras(origins)
        offset, slope = ((v[:, :2] - self.seen * v[:, 2:]) * self.weights[:, None] for v in (far, shift))
        squares, products = np.vecdot(slope, slope), -np.vecdot(offset, slope)
        trust = 1 / (squares + 1e-12) ** 0.5  # At first, a wide baseline does not let a wrong sighting win.
        with np.errstate(all="ignore"):
            for scale in (6, 3, 2, 2):
                inverse_depths = self.summed(trust * products) / self.summed(trust * squares)
                residuals = offset + slope * inverse_depths[self.points, None]
                trust = 1 / (1 + np.vecdot(residuals, residuals) / scale**2) ** 2
        inverse_depths[~(inverse_depths > 0)] = np.nan
        return replace(self, inverse_depths=inverse_depths), self.summed(trust * squares) * inverse_depths**2

    def cost(self, scale: float) -> float:
        return float(np.log1p((self.misfits().clip(max=1e3) / scale) ** 2).sum())

    def adjusted(self, scale: float, steps: int, *, lens_terms: int = 0) -> tuple[Self, np.ndarray]:
        """Levenberg-Marquardt under a Cauchy loss.

        The lens multiplies all rays r by 1 + a + b |r|². The first `lens_terms` of (a, b) are fitted too, and returned.
        """
        best, lens, damping = self.only(np.isfinite(self.misfits())), np.zeros(2), 1e-7
        cost = best.cost(scale)
        for _ in range(steps):
            trial, change = best.stepped(scale, damping, lens_terms)
            gain = cost - trial.cost(scale)
            if gain > 0:
                best, lens, cost = trial, (lens + 1) * (change + 1) - 1, cost - gain
            damping *= 0.2 if gain > 0 else 100
            if abs(gain) < 3e-4 * cost:
                break
        solved = replace(self, poses=best.poses, inverse_depths=best.inverse_depths)
        return solved, lens

    def stepped(self, scale: float, damping: float, lens_terms: int) -> tuple[Self, np.ndarray]:
        """A camera's step turns and shifts the world under it, so a host's derivatives are minus the viewer's."""
        origins, _ = self.origins_and_directions()
        xyz, count = self.positions(), len(self.points)
        local, rotations = self.in_cameras(xyz), self.poses[self.cameras, :, :3]
        rays = local[:, :2] / local[:, 2:]
        weights = self.weights / np.sqrt(1 + (self.misfits() / scale) ** 2)
        residuals = (rays - self.seen) * weights[:, None]
        by_pose = pose_derivatives(rotations, xyz[self.points], local, weights)
        by_shift = by_pose[..., 3:]
        by_depth = -np.vecdot(by_shift, (xyz - origins)[self.points, None])  # By the logarithm of its inverse.
        blocks, cameras = [by_pose, -by_pose], (self.cameras, self.hosts[self.points])
        columns = [6 * each[:, None] + np.arange(6) for each in cameras]
        if lens_terms:
            sideways = np.einsum("pij,pi->pj", self.poses[self.hosts, :2, :3], self.rays / self.inverse_depths[:, None])
            hosted, own = np.vecdot(by_shift, sideways[self.points, None]), self.seen * weights[:, None]
            bent = hosted * radii(self.rays)[self.points] - own * radii(self.seen)
            blocks.append(np.stack([hosted - own - residuals, bent][:lens_terms], 2))
            columns.append(np.tile(6 * len(self.poses) + np.arange(lens_terms), (count, 1)))
        values, size = np.concatenate(blocks, 2), 6 * len(self.poses) + 2
        places, starts = np.hstack(columns).repeat(2, 0).ravel(), np.arange(2 * count + 1)
        left = csr_array((values.ravel(), places, starts * values.shape[2]), (2 * count, size))
        right = csr_array((by_depth.ravel(), self.points.repeat(2), starts), (2 * count, len(self.hosts)))

        spread, coupling = 1 / (self.summed(np.vecdot(by_depth, by_depth)) * (1 + damping) + 10), right.T @ left
        normal, pull = (left.T @ left).toarray(), right.T @ residuals.ravel()
        normal += np.diag(damping * normal.diagonal() + np.append(np.full(size - 2, 1e-3), [LENS_STIFFNESS] * 2))
        reduced = normal - (coupling.T @ diags_array(spread) @ coupling).toarray()
        step = np.linalg.solve(reduced, coupling.T @ (spread * pull) - left.T @ residuals.ravel())
        moves, (a, b) = step[:-2].reshape(-1, 6), step[-2:].clip(-0.3, 0.3)
        inverse_depths = self.inverse_depths * np.exp(-(spread * (pull + coupling @ step)).clip(-0.3, 0.3))
        return replace(self, poses=moved(self.poses, moves), inverse_depths=inverse_depths).through(a, b), np.array(
            [a, b]
        )

    def through(self, a: float, b: float) -> Self:
        """As another lens would have it: see `adjusted`."""
        rays, seen = (each * (1 + a + b * radii(each)) for each in (self.rays, self.seen))
        return replace(self, rays=rays, seen=seen, weights=self.weights / (1 + a))


def pose_derivatives(rotations: np.ndarray, xyz: np.ndarray, local: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N, 2, 6): how weighted rays change with a step of `moved`. `local` is `xyz` in the cameras."""
    rays = local[:, :2, None] / local[:, 2:, None]
    by_shift = (rotations[:, :2] - rays * rotations[:, 2:]) * (weights / local[:, 2])[:, None, None]
    return np.concatenate([np.cross(xyz[:, None], by_shift), by_shift], 2)


def moved(poses: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Turn the world under each camera by a rotation vector, and shift it: steps (C, 6)."""
    motions = np.dstack([Rotation.from_rotvec(steps[:, :3]).as_matrix(), steps[:, 3:]])
    return poses[..., :3] @ motions + poses * [0, 0, 0, 1]


def with_depth(rays: np.ndarray) -> np.ndarray:
    return np.column_stack([rays, np.ones(len(rays))])


def radii(rays: np.ndarray) -> np.ndarray:
    """Squared."""
    return np.vecdot(rays, rays)[:, None]
