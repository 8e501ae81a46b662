"""Mapping a database with pycolmap's incremental or global mapper."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pycolmap
from pycolmap import Reconstruction as Reconstruction

from oma_features.colmap.database import VerifiedPair
from oma_features.colmap.writing import check_closed, check_room
from oma_features.core.files import scratch_folder

MAPPER_ERRORS = RuntimeError, ValueError, IndexError  # What COLMAP's failed checks become.
POLISH_SCALE_PX = 0.3  # Of the last adjustment's Cauchy loss: about the error of an aligned match.
FULL_POLISH_UP_TO = 100_000  # Observations. Beyond, the poses from the thinned points are as good.
HOLDING_POINTS = 4
SLACKS = (10, 3, 1)  # Of the thresholds, in each round from rough poses.
AGREEMENT_PX, AGREEMENT_SAMPLE = 2.0, 60


@dataclass(frozen=True)
class Mapper:
    """One way to run COLMAP on a database."""

    method: str  # "incremental" or "global"; `sfm/mapping.py` also takes "auto" and "pose-graph".
    fixed_intrinsics: bool
    zoom: float  # Image pixels to a working pixel. Thresholds grow with it.
    threads: int
    seed: int
    lenient: bool = False  # Accept a weak first pair, and points that only two images see.
    deadline: float = math.inf  # On the clock of `time.monotonic`. The incremental mapper then keeps what it has.

    def run(self, database: Path, on_image: Callable[[], None]) -> list[Reconstruction]:
        """Every model found, largest first."""
        pycolmap.set_random_seed(self.seed)
        with scratch_folder() as scratch:
            if self.method == "global":
                if not self.fixed_intrinsics:
                    check_room(database)
                    pycolmap.calibrate_view_graph(database, pycolmap.ViewGraphCalibrationOptions(random_seed=self.seed))
                found = pycolmap.global_mapping(database, scratch, scratch, self.global_options())
            else:
                options = self.incremental_options()
                found = pycolmap.incremental_mapping(database, scratch, scratch, options, next_image_callback=on_image)
        check_closed(database)
        models = [model for model in found.values() if model.num_reg_images() > 1 and model.num_points3D()]
        for model in models:
            self.polish(model)
        return without_adrift(models)

    def tighten(self, models: list[Reconstruction], database: Path) -> list[Reconstruction]:
        """Give points to models whose poses are only rough, and adjust both."""
        cache, options = cached(database), self.incremental_options()
        for model in models:
            for slack in SLACKS:
                mapper, loose = pycolmap.IncrementalMapper(cache), replace(self, zoom=slack * self.zoom)
                mapper.begin_reconstruction(model)
                for image_id in model.reg_image_ids():
                    mapper.triangulate_image(options.get_triangulation(), image_id)
                mapper.end_reconstruction(False)
                if model.num_points3D():
                    loose.polish(model)
        return without_adrift(models)

    def complete(self, models: list[Reconstruction], database: Path) -> list[Reconstruction]:
        """Give models the points of a database with more matches, and the images that those let them pose."""
        cache, options, whole, posed = cached(database), self.incremental_options(), [], set[int]()
        for model in models:
            if not posed.issuperset(model.reg_image_ids()):
                mapper = pycolmap.IncrementalMapper(cache)
                grow(mapper, model, options, lambda: None)
                mapper.complete_and_merge_tracks(options.get_triangulation())
                mapper.end_reconstruction(False)
                large = model.compute_num_observations() > FULL_POLISH_UP_TO
                self.polish(model, poses_held(model) if large else None, steps=3 if large else 0)
                whole.append(model)
                posed.update(model.reg_image_ids())
        return largest_first(whole)

    @property
    def adjustment_steps(self) -> int:
        return 15 if self.fixed_intrinsics else 40

    def incremental_options(self) -> pycolmap.IncrementalPipelineOptions:
        options = pycolmap.IncrementalPipelineOptions(num_threads=self.threads, random_seed=self.seed)
        mapper, triangulation, free = options.mapper, options.triangulation, not self.fixed_intrinsics
        options.extract_colors = False
        options.min_model_size = 3
        if self.deadline < math.inf:
            options.max_runtime_seconds = max(1, math.ceil(self.deadline - time.monotonic()))
        options.ba_refine_focal_length = options.ba_refine_extra_params = free
        mapper.abs_pose_refine_focal_length = mapper.abs_pose_refine_extra_params = free
        mapper.init_max_error = mapper.filter_max_reproj_error = 4 * self.zoom
        triangulation.merge_max_reproj_error = triangulation.complete_max_reproj_error = 4 * self.zoom
        mapper.abs_pose_max_error = 12 * self.zoom
        # Aligned matches start close to the optimum, and `polish` follows, so a few steps of adjustment suffice.
        options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.5
        options.ba_local_max_refinements = options.ba_global_max_refinements = 1
        options.ba_local_function_tolerance = options.ba_global_function_tolerance = 1e-3
        options.ba_local_max_num_iterations = 10 if free else 6
        options.ba_global_max_num_iterations = 30 if free else 10
        if self.fixed_intrinsics or self.lenient:  # COLMAP drops cameras with strong distortion or a very long lens.
            options.max_extra_param = options.max_focal_length_ratio = 1e6
        if self.lenient:
            options.min_model_size = 2
            triangulation.ignore_two_view_tracks = False
            mapper.init_min_tri_angle, mapper.abs_pose_min_num_inliers = 6.0, 20
        return options

    def global_options(self) -> pycolmap.GlobalPipelineOptions:
        options = pycolmap.GlobalPipelineOptions(num_threads=self.threads, random_seed=self.seed)
        adjustment = options.mapper.bundle_adjustment
        adjustment.refine_focal_length = adjustment.refine_extra_params = not self.fixed_intrinsics
        adjustment.ceres.loss_function_scale = self.zoom
        adjustment.ceres.use_gpu = options.mapper.global_positioning.use_gpu = False
        options.mapper.skip_retriangulation, options.mapper.ba_num_iterations = True, 2  # `complete` follows.
        if self.lenient:
            options.min_model_size = options.mapper.track_min_num_views_per_track = adjustment.min_track_length = 2
            options.mapper.global_positioning.min_num_view_per_track = 2
        adjustment.ceres.auto_select_solver_type = True
        adjustment.ceres.solver_options.max_num_iterations = self.adjustment_steps
        adjustment.ceres.solver_options.function_tolerance = 1e-3
        return options

    def polish(
        self, model: Reconstruction, held: pycolmap.BundleAdjustmentConfig | None = None, steps: int = 0
    ) -> None:
        """A last bundle adjustment, with a robust loss, which COLMAP's own last one lacks. `held` says what stays."""
        options = pycolmap.BundleAdjustmentOptions(print_summary=False)
        options.refine_focal_length = options.refine_extra_params = not self.fixed_intrinsics
        options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
        options.ceres.loss_function_scale = POLISH_SCALE_PX * self.zoom
        solver = options.ceres.solver_options
        solver.num_threads, solver.function_tolerance = self.threads, 3e-4
        solver.max_num_iterations = steps or self.adjustment_steps
        config = held or pycolmap.BundleAdjustmentConfig()
        for image_id in model.reg_image_ids():
            config.add_image(image_id)
        if held is None:
            config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        # `pycolmap.bundle_adjustment` would do, but it logs whatever the log level is.
        pycolmap.create_default_bundle_adjuster(options, config, model).solve()
        pycolmap.ObservationManager(model).filter_all_points3D(4 * self.zoom, 1.0)
        model.update_point_3d_errors()


def cached(database: Path) -> pycolmap.DatabaseCache:
    with pycolmap.Database.open(database) as opened:
        return pycolmap.DatabaseCache.create(opened, pycolmap.DatabaseCacheOptions(load_all_images=True))


def without_adrift(models: list[Reconstruction]) -> list[Reconstruction]:
    """Unpose the images that no points hold, such as one that only turned on the spot of another. Largest first."""
    for model in models:
        while adrift := [
            image for image in map(model.image, model.reg_image_ids()) if image.num_points3D < HOLDING_POINTS
        ]:
            for frame_id in {image.frame_id for image in adrift}:
                model.deregister_frame(frame_id)
    return largest_first([model for model in models if model.num_reg_images() > 1])


def largest_first(models: list[Reconstruction]) -> list[Reconstruction]:
    return sorted(models, key=lambda model: (-model.num_reg_images(), -model.num_points3D()))


def grow(
    mapper: pycolmap.IncrementalMapper,
    model: Reconstruction,
    options: pycolmap.IncrementalPipelineOptions,
    on_image: Callable[[], None],
) -> None:
    """Triangulate the posed images, then add others. The caller ends the mapper's reconstruction."""
    how, triangulation = options.get_mapper(), options.get_triangulation()
    mapper.begin_reconstruction(model)
    for image_id in model.reg_image_ids():
        mapper.triangulate_image(triangulation, image_id)
        on_image()
    while new := next((i for i in mapper.find_next_images(how, False) if mapper.register_next_image(how, i)), None):
        mapper.triangulate_image(triangulation, new)
        mapper.iterative_local_refinement(1, 0, how, options.get_local_bundle_adjustment(), triangulation, new)
        on_image()


def poses_held(model: Reconstruction) -> pycolmap.BundleAdjustmentConfig:
    config = pycolmap.BundleAdjustmentConfig()
    for frame_id in model.frames:
        config.set_constant_rig_from_world_pose(frame_id)
    for camera_id, camera in model.cameras.items():
        config.set_constant_cam_intrinsics(camera_id)
        config.set_constant_sensor_from_rig_pose(camera.sensor_id)
    return config


def agreement(models: Sequence[Reconstruction], pairs: Sequence[VerifiedPair], zoom: float) -> np.ndarray:
    """For each pair, the share of its matches that fit the poses. NaN unless its images have one largest model."""
    owners = {number - 1: model for model in reversed(models) for number in model.reg_image_ids()}
    shares = np.full(len(pairs), np.nan)
    for row, pair in enumerate(pairs):
        if pair.image0 in owners and owners[pair.image0] is owners.get(pair.image1):
            model = owners[pair.image0]
            first, second = model.image(pair.image0 + 1), model.image(pair.image1 + 1)
            sample = pair.indices[:: len(pair.indices) // AGREEMENT_SAMPLE + 1].T.tolist()
            rays = [
                image.camera.cam_from_img(np.array([image.point2D(i).xy for i in rows]))
                for image, rows in zip((first, second), sample, strict=True)
            ]
            E = pycolmap.essential_matrix_from_pose(second.cam_from_world() * first.cam_from_world().inverse())
            errors = np.sqrt(pycolmap.compute_squared_sampson_error(*rays, E)) * first.camera.mean_focal_length()
            shares[row] = np.mean(errors < AGREEMENT_PX * zoom)
    return shares


def focal_spread(model: Reconstruction) -> float:
    """The share by which the images' focal lengths would move if each were free: the 90th percentile."""
    options = pycolmap.AbsolutePoseRefinementOptions(refine_focal_length=True, max_num_iterations=10)
    changes = []
    for image in map(model.image, model.reg_image_ids()):
        seen, camera = image.get_observation_points2D(), copy.copy(image.camera)
        seen = list(seen)[:: len(seen) // 300 + 1]
        xy, xyz = np.array([point.xy for point in seen]), np.array([model.point3D(p.point3D_id).xyz for p in seen])
        if len(seen) > 10:
            pycolmap.refine_absolute_pose(image.cam_from_world(), xy, xyz, np.ones(len(xy), bool), camera, options)
        changes.append(abs(camera.mean_focal_length() / image.camera.mean_focal_length() - 1))
    return float(np.percentile(changes, 90))
