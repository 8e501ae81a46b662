"""Building on a model whose poses and cameras stay as they are: new points, and new images."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap
from pycolmap import Reconstruction

from oma_features.colmap.cameras import Intrinsics, View, make_views, view_with
from oma_features.colmap.database import VerifiedPair, check, write_pairs
from oma_features.colmap.mapping import Mapper, grow, poses_held
from oma_features.colmap.results import colour_points
from oma_features.colmap.writing import new_database
from oma_features.core.photos import Photo


def posed_cameras(model: Reconstruction) -> dict[str, pycolmap.Camera]:
    """By image name."""
    return {image.name: image.camera for image in model.images.values() if image.has_pose}


def new_views(
    photos: Sequence[Photo],
    old: Sequence[View],
    model: Reconstruction,
    intrinsics: Intrinsics | None,
    camera_model: str | None,
    shared: bool | None,
) -> list[View]:
    """Unless told of its camera, a photo takes the one that the old photos with its EXIF and size have in common."""
    views, last = make_views(photos, intrinsics, camera_model, shared), max(model.cameras)
    told, lone = any(each is not None for each in (intrinsics, camera_model, shared)), lone_rigs(model)

    def placed(view: View) -> View:
        photo, camera = view.photo, copy.copy(view.camera)
        alike = [v.camera for v in old if (v.photo.lens, v.photo.stored_size) == (photo.lens, photo.stored_size)]
        # One old photo of the same size and without EXIF may be chance.
        sure = len({each.camera_id for each in alike}) == 1 and (photo.lens.known or len(alike) > 1)
        if sure and not told and alike[0].camera_id in lone:
            return view_with(photo, alike[0], fixed=True)
        camera.camera_id += last
        return replace(view, camera=camera)

    return [*map(placed, views)]


def lone_rigs(model: Reconstruction) -> dict[int, int]:
    """The rig of each camera that has one to itself."""
    return {rig.ref_sensor_id.id: rig_id for rig_id, rig in model.rigs.items() if rig.num_sensors() == 1}


def add_images(model: Reconstruction, views: Sequence[View]) -> list[int]:
    """Add those that the model lacks, without poses. Returns every view's image id."""
    ids, rigs = {image.name: image_id for image_id, image in model.images.items()}, lone_rigs(model)
    new = [view for view in views if view.photo.name not in ids]
    for number, view in enumerate(new, 1 + max(*model.images, *model.frames)):
        camera_id = view.camera.camera_id
        if camera_id not in rigs:
            rig = pycolmap.Rig(rig_id=rigs.setdefault(camera_id, max(model.rigs) + 1))
            rig.add_ref_sensor(view.camera.sensor_id)
            model.add_camera(view.camera)
            model.add_rig(rig)
        image = pycolmap.Image(name=view.photo.name, camera_id=camera_id, image_id=number)
        frame = pycolmap.Frame(frame_id=number, rig_id=rigs[camera_id])
        frame.add_data_id(image.data_id)
        image.frame_id = ids[image.name] = number
        model.add_frame(frame)
        model.add_image(image)
    return [ids[view.photo.name] for view in views]


def build_on(
    given: Reconstruction,
    views: Sequence[View],
    keypoints: Sequence[np.ndarray],
    colours: Sequence[np.ndarray],
    pairs: Sequence[VerifiedPair],
    mapper: Mapper,
    database: Path,
    on_image: Callable[[], None],
) -> Reconstruction:
    """`given` with the views that it lacks, as far as they can be posed, and with points from the matches.

    Its own keypoints keep their rows, ahead of ours, and its own points take no part, so that they stay exact.
    """
    check(views, keypoints, pairs)
    model = without_points(given)
    ids = add_images(model, views)
    starts = np.array([model.image(image_id).num_points2D() for image_id in ids])
    for image_id, view, xy in zip(ids, views, keypoints, strict=True):
        model.image(image_id).points2D.extend(map(pycolmap.Point2D, view.to_colmap(xy).astype(np.float32)))
    shifted = [replace(pair, indices=pair.indices + starts[[pair.image0, pair.image1]]) for pair in pairs]
    with new_database(database) as opened:
        write_images(opened, model)
        write_pairs(opened, ids, views, shifted)
        cache = pycolmap.DatabaseCache.create(opened, pycolmap.DatabaseCacheOptions(load_all_images=True))
    grow_around(model, cache, given, mapper, on_image)
    colour_points(model, [np.pad(rgb, ((n, 0), (0, 0))) for rgb, n in zip(colours, starts, strict=True)], ids)
    if given.num_points3D():
        # The old images have their points, and more of them would only double those.
        for point_id, point in [*model.points3D.items()]:
            if all(given.exists_image(element.image_id) for element in point.track.elements):
                model.delete_point3D(point_id)
        for point_id, point in given.points3D.items():
            model.add_point3D_with_id(point_id, point)
    return model


def without_points(given: Reconstruction) -> Reconstruction:
    """A copy that keeps its keypoints, and will not give the ids of its old points again."""
    model = copy.deepcopy(given)
    for point_id in given.point3D_ids():
        model.delete_point3D(point_id)
    return model


def only_poses(given: Reconstruction) -> Reconstruction:
    model = without_points(given)  # The next call alone leaves the images' counts of points as they were.
    model.delete_all_points2D_and_points3D()
    return model


def write_images(database: pycolmap.Database, model: Reconstruction) -> None:
    for camera in model.cameras.values():
        database.write_camera(camera, use_camera_id=True)
    for rig in model.rigs.values():
        database.write_rig(rig, use_rig_id=True)
    for frame in model.frames.values():
        database.write_frame(frame, use_frame_id=True)
    for image_id, image in model.images.items():
        database.write_image(image, use_image_id=True)
        database.write_keypoints(image_id, np.array([point.xy for point in image.points2D], np.float32).reshape(-1, 2))


def grow_around(
    model: Reconstruction,
    cache: pycolmap.DatabaseCache,
    given: Reconstruction,
    settings: Mapper,
    on_image: Callable[[], None],
) -> None:
    """COLMAP's own loop would rescale the model, and drop old images that it finds no points for."""
    pycolmap.set_random_seed(settings.seed)
    options = settings.incremental_options()
    options.fix_existing_frames, options.ba_refine_sensor_from_rig = True, False
    options.constant_cameras, options.constant_rigs = set(given.cameras), set(given.rigs)
    options.max_extra_param = options.max_focal_length_ratio = 1e6
    options.triangulation.max_transitivity = 2  # Old images may be matched with a new one, and not with each other.
    options.triangulation.ignore_two_view_tracks = False  # Known poses vouch for them.
    mapper = pycolmap.IncrementalMapper(cache)
    grow(mapper, model, options, on_image)
    how, triangulation = options.get_mapper(), options.get_triangulation()
    if model.num_points3D():
        mapper.iterative_global_refinement(1, 0, how, options.get_global_bundle_adjustment(), triangulation, False)
    mapper.end_reconstruction(False)
    if model.num_points3D():
        settings.polish(model, poses_held(given))
