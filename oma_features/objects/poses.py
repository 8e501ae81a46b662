"""From the keyframes' links to a pose for every frame."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from oma_features.colmap.cameras import View
from oma_features.colmap.database import write_database
from oma_features.colmap.mapping import Mapper
from oma_features.core.files import scratch_folder
from oma_features.geometry.absolute import absolute_pose
from oma_features.geometry.bundle import Bundle
from oma_features.geometry.trajectory import between, interpolate, measured, steadied
from oma_features.objects.keyframes import MIN_MATCHES, KeyframeGraph, Sighting
from oma_features.objects.tracks import part_of, star_tracks, thinned, trusted

# In the pixels of a cutout.
FLOOR_PX = 0.08  # What no patch foresees: light, and a surface that is not flat.
THRESHOLD_PX = 2.5
SHARED_ERROR = 2.5  # The network errs alike at neighbouring anchors, so each tells less than an aligned patch does.

MAX_MISFIT = 4.0  # In expected errors.
DISTORTION_GAIN = 0.98  # Of the cost without one.
MAX_STRAIN = 0.08  # The share of a keyframe's sightings that may exceed that.
MAX_REGROWN = 80  # Keyframes. The time grows faster than their square.
REGROWN_SIGHTINGS = 400  # For each keyframe.
MAX_DRIFT = 0.15  # Of the angle turned. A loop closure that asks for more has met a look-alike.
MAX_POSING = 300  # The most exact points that pose a frame between keyframes.
MIN_TEXTURE = 0.04
MAX_GAP = 10  # The most frames in a row whose poses are interpolated.


@dataclass(frozen=True, eq=False)
class Solution:
    views: dict[int, View]  # By frame, with the intrinsics as they were found.
    poses: dict[int, np.ndarray]
    interpolated: set[int]
    points: dict[int, np.ndarray]  # For each posed keyframe, its anchors in space; NaN for those that were not placed.
    sightings: list[Sighting]  # What agrees with all that.
    agreement: float  # The share of the matches between keyframes that does.
    texture: float  # The share that aligned patches confirm.


class KeyframeSolver:
    def __init__(self, graph: KeyframeGraph, views: Mapping[int, View], seed: int) -> None:
        self.keyframes, self.views, self.seed = graph.keyframes, dict(views), seed
        self.links = [each for each in graph.sightings if each.frame in self.keyframes]
        self.index = {frame: i for i, frame in enumerate(self.keyframes)}
        self.starts = np.cumsum([0, *(len(cutout.anchors) for cutout in self.keyframes.values())])
        self.link_of = np.repeat(np.arange(len(self.links)), [len(link.rows) for link in self.links])
        self.zoom = float(np.median([cutout.crop.zoom.mean() for cutout in self.keyframes.values()]))
        self.free = any(view.source != "given" for view in views.values())

    def by_link(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum([len(link.rows) for link in self.links])[:-1])

    def first_poses(self) -> np.ndarray | None:
        """COLMAP's incremental mapper, without the loop closures, since none has been checked yet."""
        views = [self.views[frame] for frame in self.keyframes]
        tracks = star_tracks(self.keyframes, thinned(trusted(self.links)), self.views, self.zoom, self.seed)
        mapper = Mapper("incremental", not self.free, self.zoom, 1, self.seed, lenient=True)
        if not tracks.pairs:
            return None
        with scratch_folder() as scratch:
            database = Path(scratch, "keyframes.db")
            write_database(database, views, tracks.keypoints, tracks.pairs)
            models = mapper.run(database, lambda: None)
        if not models:
            return None
        poses = np.full((len(views), 3, 4), np.nan)
        for image in map(models[0].image, models[0].reg_image_ids()):
            poses[image.image_id - 1] = image.cam_from_world().matrix()
        if self.free:
            self.set_lens(image.camera.focal_length, 0)
        middle = np.median([point.xyz for point in models[0].points3D.values()], 0)
        poses[..., 3] += poses[..., :3] @ middle
        return poses

    def set_lens(self, focal: float, distortion: float) -> None:
        camera = copy.copy(next(iter(self.views.values())).camera)
        camera.params = [focal, *camera.params[1:3], distortion]
        self.views = {frame: replace(view, camera=camera) for frame, view in self.views.items()}

    def weights(self, seen: Sighting) -> np.ndarray:
        errors = np.hypot(seen.errors * np.where(seen.aligned, 1, SHARED_ERROR), FLOOR_PX * self.zoom)
        return self.views[seen.frame].K[0, 0] / errors

    def bundle(self, poses: np.ndarray) -> Bundle:
        hosts = np.repeat(np.arange(len(self.keyframes)), np.diff(self.starts))
        rays = [self.views[frame].rays(each.crop.to_image(each.anchors)) for frame, each in self.keyframes.items()]
        columns = [
            (
                self.starts[self.index[link.host]] + link.rows,
                np.full(len(link.rows), self.index[link.frame]),
                self.views[link.frame].rays(link.xy),
                self.weights(link),
            )
            for link in self.links
        ]
        sightings = (np.concatenate(column) for column in zip(*columns, strict=True))
        return Bundle(poses, hosts, np.concatenate(rays), np.full(len(hosts), np.nan), *sightings)

    def solve(self, poses: np.ndarray) -> Bundle:
        """Adjust, mend what COLMAP left out or got wrong, close the loops that fit, and adjust again."""
        followed = set(trusted(self.links))
        used = np.array([link in followed for link in self.links])[self.link_of]
        bundle = self.settled(poses, used, 3.0)
        if (strains := self.strains(bundle.only(used))).max() > MAX_STRAIN and len(poses) <= MAX_REGROWN:
            other = self.settled(self.regrown(bundle, used, strains), used, 3.0)
            bundle = min(bundle, other, key=lambda each: each.only(used).cost(3.0))
        closing = self.closing(bundle, ~used)
        if closing.any():  # Drift makes these look wrong, until plain least squares has let them pull.
            bundle = bundle.only(closing | (used & (bundle.misfits() < MAX_MISFIT))).adjusted(1e3, 10)[0]
        used |= np.isin(self.link_of, self.link_of[closing])
        if self.free:
            bundle = self.calibrated(bundle.poses, used)
        bundle = self.settled(bundle.poses, used, 1.0)
        return replace(bundle, weights=bundle.weights * np.where(used, 1, np.nan))

    def strains(self, bundle: Bundle) -> np.ndarray:
        """For each keyframe, the share of its sightings that do not fit."""
        counts = np.bincount(bundle.cameras, minlength=len(bundle.poses))
        return np.bincount(bundle.cameras, ~(bundle.misfits() < MAX_MISFIT), len(counts)) / np.maximum(counts, 1)

    def regrown(self, bundle: Bundle, used: np.ndarray, strains: np.ndarray) -> np.ndarray:
        """Pose the keyframes anew, outwards from the three that fit best.

        A narrow or plain side fits about as well turning the other way, so each also tries going on as before.
        """
        frames, count = list(self.keyframes), len(self.keyframes)
        share = REGROWN_SIGHTINGS * count / used.sum()
        thin = bundle.only(used & (np.random.default_rng(self.seed).random(len(used)) < share))
        fitting = np.bincount(thin.cameras, np.sqrt(thin.weights) * (thin.misfits() < MAX_MISFIT), count)
        first = int(np.convolve(fitting * (strains < MAX_STRAIN), np.ones(3), "valid").argmax())
        poses = np.full_like(bundle.poses, np.nan)
        poses[first : first + 3] = bundle.poses[first : first + 3]
        thin = replace(thin, poses=poses).triangulated()[0]
        for camera, step in [*((i, 1) for i in range(first + 3, count)), *((i, -1) for i in range(first)[::-1])]:
            pose, inliers = self.resected(thin, np.flatnonzero(thin.cameras == camera))
            before = [camera - 2 * step, camera - step]
            guesses = [pose] * (len(inliers) > 0)
            follows = (thin.hosts[thin.points[thin.cameras == camera]] == before[1]).any()
            if follows and np.isfinite(thin.poses[before]).all():
                guesses.append(between(thin.poses[before], [frames[i] for i in before], frames[camera]))
            trials = []
            for guess in guesses:
                poses = thin.poses.copy()
                poses[camera] = guess
                trials.append(replace(thin, poses=poses).triangulated()[0].adjusted(3.0, 3)[0].triangulated()[0])
            thin = min(trials, key=lambda each: each.cost(3.0), default=thin)
        return thin.poses

    def settled(self, poses: np.ndarray, used: np.ndarray, scale: float) -> Bundle:
        whole = self.bundle(poses)
        bundle = whole.only(used).triangulated()[0].adjusted(scale, 8)[0]
        return replace(whole, poses=bundle.poses, inverse_depths=bundle.inverse_depths)

    def calibrated(self, poses: np.ndarray, used: np.ndarray) -> Bundle:
        """Find the focal length, and a distortion if that clearly fits better: mid-frame, it would soak up any bias."""
        start = self.bundle(poses).only(used).triangulated()[0]
        plain, bent = (start.adjusted(1.0, 12, lens_terms=terms) for terms in (1, 2))
        cost, bent_cost = (found.through(*lens).cost(1.0) for found, lens in (plain, bent))
        bundle, (a, b) = bent if bent_cost < DISTORTION_GAIN * cost else plain
        self.set_lens(next(iter(self.views.values())).K[0, 0] / (1 + a), -b)
        return bundle

    def resected(self, bundle: Bundle, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pose that these sightings of one camera give on their own, and the rows that agree."""
        xyz = bundle.positions()[bundle.points[rows]]
        known, focal = np.isfinite(xyz[:, 0]), next(iter(self.views.values())).K[0, 0]
        pose, inliers = resect(bundle.seen[rows[known]], xyz[known], focal / self.zoom, self.seed)
        return pose, rows[known][inliers]

    def closing(self, bundle: Bundle, unchecked: np.ndarray) -> np.ndarray:
        """The sightings of the loop closures that ask for no more than drift could explain."""
        agreeing, turns = np.zeros(len(unchecked), bool), bundle.poses[..., :3]
        travelled = np.cumsum(np.nan_to_num(angles_deg(turns, np.roll(turns, 1, 0))))
        for link in np.unique(self.link_of[unchecked]):
            pose, inliers = self.resected(bundle, np.flatnonzero(self.link_of == link))
            host, camera = self.index[self.links[link].host], self.index[self.links[link].frame]
            allowed = min(5 + MAX_DRIFT * abs(travelled[host] - travelled[camera]), 60)
            agreeing[inliers] = angles_deg(pose[:, :3], turns[camera]) < allowed
        return agreeing


def angles_deg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos((((first * second).sum((-2, -1)) - 1) / 2).clip(-1, 1)))


def closed_loops(graph: KeyframeGraph, views: Mapping[int, View], seed: int) -> list[tuple[int, int]]:
    """The loop closures so far that the poses bear out."""
    solver = KeyframeSolver(graph, views, seed)
    if (start := solver.first_poses()) is None:
        return []
    fits = solver.by_link(solver.solve(start).misfits() < MAX_MISFIT)
    return [
        (link.host, link.frame) for link, fit in zip(solver.links, fits, strict=True) if link.loop and fit.mean() > 0.8
    ]


def find_poses(graph: KeyframeGraph, views: Mapping[int, View], seed: int) -> Solution | None:
    """`views` has every frame that shows the object. None if the keyframes give no model."""
    solver = KeyframeSolver(graph, views, seed)
    if (start := solver.first_poses()) is None:
        return None
    bundle = solver.solve(start)
    misfits, positions = bundle.misfits(), bundle.positions()
    fits = misfits < MAX_MISFIT
    positions[bundle.summed(fits) < np.maximum(1, bundle.summed(np.isfinite(misfits)) / 2)] = np.nan
    poses = {frame: pose for frame, pose in zip(graph.keyframes, bundle.poses, strict=True) if np.isfinite(pose).all()}
    points = {frame: positions[solver.starts[i] : solver.starts[i + 1]] for frame, i in solver.index.items()}
    judged, agreement = np.isfinite(misfits), 0.0
    aligned = np.concatenate([link.aligned for link in solver.links]) & judged
    texture = float(aligned.sum() / max(1, judged.sum()))
    if judged.any():  # Aligned patches are the sharper test, unless they are so few that highlights made them.
        agreement = float(fits[aligned if texture >= MIN_TEXTURE else judged].mean())
    fits &= np.isfinite(positions[bundle.points, 0])
    sightings = list(map(part_of, solver.links, solver.by_link(fits)))

    others = {}
    for seen in (each for each in graph.sightings if each.frame not in graph.keyframes):
        seen = part_of(seen, np.isfinite(points[seen.host][seen.rows, 0]))
        seen, view = part_of(seen, np.argsort(seen.errors)[:MAX_POSING]), solver.views[seen.frame]
        rays, xyz = view.rays(seen.xy), points[seen.host][seen.rows]
        pose, inliers = resect(rays, xyz, view.K[0, 0] / solver.zoom, seed)
        if inliers.any():
            others[seen.frame] = measured(pose, xyz, rays, solver.weights(seen))
            sightings.append(part_of(seen, inliers))
    poses |= steadied(poses, others)
    filled = interpolate(poses, views.keys() - poses.keys(), MAX_GAP)
    placed = {frame: each for frame, each in points.items() if frame in poses}
    sightings = [each for each in sightings if len(each.rows)]
    return Solution(
        solver.views, dict(sorted((poses | filled).items())), set(filled), placed, sightings, agreement, texture
    )


def resect(rays: np.ndarray, xyz: np.ndarray, focal: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A pose and its inliers, of which there are none unless they are many and the greater part."""
    pose, inliers = absolute_pose(rays * focal, xyz, np.diag([focal, focal, 1]), THRESHOLD_PX, seed, rounds=100)
    return pose[:3], inliers & (inliers.sum() >= max(MIN_MATCHES, len(inliers) / 2))
