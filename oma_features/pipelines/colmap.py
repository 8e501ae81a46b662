"""Jobs on a user's own COLMAP database or model."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

import torch

from oma_features import __version__
from oma_features.colmap import existing, posed, results
from oma_features.colmap.cameras import Intrinsics, View, view_with
from oma_features.colmap.mapping import Mapper, Reconstruction
from oma_features.colmap.native import quiet_colmap
from oma_features.colmap.reading import find_model, read_model
from oma_features.colmap.writing import check_closed
from oma_features.core.errors import InputError, ReconstructionError
from oma_features.core.files import PathLike, atomic, write_json
from oma_features.core.folders import in_order, list_images, respelled
from oma_features.core.photos import read_photos
from oma_features.core.progress import progress_bar
from oma_features.pipelines.matching import collected, store_beside, summarise
from oma_features.pipelines.outputs import FORMAT_VERSION, GENERATOR, Stopwatch, input_folders, pose_records, staged
from oma_features.pipelines.reconstruction import Scene, count, explain_unposed, require_two
from oma_features.pipelines.settings import Options, Settings
from oma_features.sfm.collection import Collection
from oma_features.sfm.pairs import NewcomerPairs, PairChooser
from oma_features.sfm.store import STORE
from oma_features.sfm.tracks import Tracks, build_tracks
from oma_features.sfm.view_graph import ViewGraph, build_view_graph
from oma_features.viz.report.page import write_report


def colmap_fill(
    database: PathLike,
    images: PathLike,
    out: PathLike | None = None,
    *,
    in_place: bool = False,
    masks: PathLike | None = None,
    pairs: PathLike = "auto",
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Copy a database to `out` with our keypoints and verified matches in place of its own. Returns a summary.

    Images, cameras, rigs and priors stay as they are. `in_place` changes the database itself.
    """
    if (out is not None) == in_place:
        raise InputError("Give either --out for a filled copy of the database, or --in-place")
    target, settings = Path(out or database), Settings.resolve(options)
    if target.exists() and not in_place:
        raise InputError(f"{target} exists already: give another --out, or --in-place to change {database}")
    with quiet_colmap():
        if not (cameras := existing.cameras_in(Path(database))):
            raise InputError(f"{database} has no images: add them first, as with `colmap feature_extractor`")
        views, unreadable = views_of(cameras, images, masks, fixed=False)
        chooser = PairChooser(pairs, list(cameras))
        with collected([view.photo for view in views], unreadable, settings, store_beside(target)) as collection:
            views, graph, tracks = tracked(collection, views, chooser, settings.seed)
        with nullcontext(target) if in_place else atomic(target) as path:
            if not in_place:
                existing.copy_database(Path(database), path)
            existing.refill(path, views, tracks.keypoints, tracks.pairs)
            if not in_place:
                check_closed(path)
    return summarise(collection, settings) | {"out": str(target), "counts": count(collection, graph, tracks)}


def colmap_triangulate(
    model: PathLike,
    images: PathLike,
    out: PathLike,
    *,
    masks: PathLike | None = None,
    pairs: PathLike = "auto",
    **options: Unpack[Options],
) -> Scene:
    """Make new points for a model's images, whose poses and cameras stay. `out` is laid out as by `reconstruct`."""
    with quiet_colmap():
        given, settings = posed.only_poses(read_input(Path(model), Path(out))), Settings.resolve(options)
        cameras = posed.posed_cameras(given)
        views, unreadable = views_of(cameras, images, masks, fixed=True)
        chooser = PairChooser(pairs, list(cameras))
        return build(given, views, unreadable, chooser, Path(out), settings, input_folders(images, masks))


def colmap_extend(
    model: PathLike,
    images: PathLike,
    out: PathLike,
    *,
    intrinsics: Intrinsics | None = None,
    camera_model: str | None = None,
    single_camera: bool | None = None,
    masks: PathLike | None = None,
    pairs: PathLike = "auto",
    **options: Unpack[Options],
) -> Scene:
    """Add to a model those of `images` that it lacks; the folder also holds the model's own.

    The model's poses, cameras and points stay, whatever features made them. The camera options are for the new images.
    """
    with quiet_colmap():
        given, settings = read_input(Path(model), Path(out)), Settings.resolve(options)
        cameras = posed.posed_cameras(given)
        old, missing = views_of(cameras, images, masks, fixed=True)
        known = {*cameras, *respelled(Path(images), cameras).values()}
        names = [name for name in list_images(Path(images)) if name not in known]
        photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, names) if names else ([], {})
        if not photos:
            raise InputError(f"{images} holds no readable image that the model lacks: add the new ones to that folder")
        # New photos first: a pair's first image keeps its detected keypoints, which then see several old images.
        views = [*posed.new_views(photos, old, given, intrinsics, camera_model, single_camera), *old]
        chooser = NewcomerPairs(pairs, [*names, *cameras], cameras)
        return build(given, views, unreadable | missing, chooser, Path(out), settings, input_folders(images, masks))


def read_input(model: Path, out: Path) -> Reconstruction:
    if (folder := find_model(model)).resolve().is_relative_to((out / "sparse").resolve()):
        raise InputError(f"The result would replace the model in {folder}: give another --out")
    if (given := read_model(folder)).num_reg_images() < 2:
        raise InputError(f"The model in {folder} has {given.num_reg_images()} posed images: two or more are needed")
    return given


def views_of(
    cameras: dict[str, Any], images: PathLike, masks: PathLike | None, fixed: bool
) -> tuple[list[View], dict[str, str]]:
    """The named images with their cameras, and the reason for each that cannot be read."""
    photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, in_order(cameras))
    require_two(photos, unreadable, images)
    return [view_with(photo, cameras[photo.name], fixed) for photo in photos], unreadable


def tracked(
    collection: Collection, views: list[View], chooser: PairChooser, seed: int
) -> tuple[list[View], ViewGraph, Tracks]:
    """The views that could be decoded, and their verified pairs and tracks."""
    views = [view for view in views if view.photo.name not in collection.unreadable]
    graph = build_view_graph(collection, views, chooser, seed)
    if not graph.inlier_counts:
        raise ReconstructionError(
            f"None of the {len(graph.match_counts)} pairs tried could be verified: the images must overlap, "
            "and their cameras be about right"
        )
    return views, graph, build_tracks(collection, graph)


def build(
    given: Reconstruction,
    views: list[View],
    unreadable: dict[str, str],
    chooser: PairChooser,
    out: Path,
    settings: Settings,
    folders: dict[str, str | None],
) -> Scene:
    watch, new = Stopwatch(), [view for view in views if given.find_image_with_name(view.photo.name) is None]
    with staged(out) as staging, collected([v.photo for v in views], unreadable, settings, out / STORE) as collection:
        watch.lap("extract")
        views, graph, tracks = tracked(collection, views, chooser, settings.seed)
        watch.lap("match")
        fixed = all(view.source == "given" for view in new)
        mapper = Mapper("incremental", fixed, tracks.zoom, torch.get_num_threads(), settings.seed)
        with progress_bar("Mapping", given.num_reg_images() + len(new), settings.progress) as advance:
            found = tracks.keypoints, tracks.colours, tracks.pairs
            model = posed.build_on(given, views, *found, mapper, staging / "database.db", advance)
        poses = results.poses_of([model], views)
        left_out = collection.unreadable | explain_unposed(collection, graph, poses)
        counts = count(collection, graph, tracks) | {"posed": model.num_reg_images()}
        counts["added"] = model.num_reg_images() - given.num_reg_images()
        if new and not counts["added"]:
            name = new[0].photo.name
            raise ReconstructionError(f"None of the {len(new)} new images could be posed. {name}: {left_out[name]}")
        if not model.num_points3D():
            raise ReconstructionError(
                f"{counts['inliers']} matches gave no point that fits the poses: those must be cam_from_world, "
                "with x right, y down and z forward"
            )
        results.write_models([model], staging)
        write_json(staging / "poses.json", pose_records(poses))
        watch.lap("map")
        summary: dict[str, Any] = {"generator": GENERATOR, "version": __version__, "format_version": FORMAT_VERSION}
        summary |= settings.record(collection.chain) | folders
        summary |= {"counts": counts, "computed": dict(collection.computed), "models": [results.describe(model)]}
        summary |= {"left_out": left_out, "seconds": watch.record()}
        write_json(staging / "summary.json", summary)
        write_report(staging, collection.photos, lambda photo, _: collection.picture(photo, 0))
        existing.open_to_older(staging / "database.db")
    return Scene(out, [model], poses, left_out, summary)
