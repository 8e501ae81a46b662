"""Photos in, COLMAP models out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from oma_features import __version__
from oma_features.colmap import results
from oma_features.colmap.cameras import Intrinsics, make_views
from oma_features.colmap.existing import open_to_older
from oma_features.colmap.mapping import Mapper, Reconstruction
from oma_features.colmap.native import quiet_colmap
from oma_features.core.errors import InputError, ReconstructionError
from oma_features.core.files import PathLike, write_json
from oma_features.core.photos import Photo, photo_names, read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.outputs import FORMAT_VERSION, GENERATOR, Stopwatch, input_folders, pose_records, staged
from oma_features.pipelines.settings import Options, Settings
from oma_features.sfm.collection import Collection
from oma_features.sfm.imported import Imported
from oma_features.sfm.mapping import MAPPERS, map_tracks
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import STORE
from oma_features.sfm.tracks import Tracks, build_tracks
from oma_features.sfm.view_graph import ViewGraph, build_view_graph, neighbours
from oma_features.viz.report.page import write_report

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scene:
    """What `reconstruct` found, and wrote to `folder`."""

    folder: Path
    models: list[Reconstruction]  # pycolmap's, largest first.
    poses: dict[str, results.Pose]  # By image name.
    left_out: dict[str, str]  # The reason for each image that has no pose.
    summary: dict[str, Any]  # The content of summary.json.

    def __repr__(self) -> str:
        sizes = [model.num_reg_images() for model in self.models]
        return f"Scene({self.folder}, models of {sizes} images, {len(self.left_out)} left out)"


def reconstruct(
    images: PathLike,
    out: PathLike,
    *,
    intrinsics: Intrinsics | None = None,
    masks: PathLike | None = None,
    camera_model: str | None = None,
    single_camera: bool | None = None,
    pairs: PathLike = "auto",
    mapper: str = "auto",
    hloc: tuple[PathLike, PathLike] | None = None,
    **options: Unpack[Options],
) -> Scene:
    """Find the cameras and a sparse cloud for a folder of photos, and write them to `out`.

    `hloc` names a feature file and a match file of hloc's, to start from in place of our own matches.
    A rerun reuses finished work. If no model is found, `ReconstructionError` says why, and `out` keeps what it held.
    """
    watch, out, settings = Stopwatch(), Path(out), Settings.resolve(options)
    if mapper not in MAPPERS:
        raise InputError(f"Unknown mapper {mapper!r}: give one of {', '.join(MAPPERS)}")
    chooser = PairChooser(pairs, names := photo_names(Path(images), Path(masks) if masks else None))
    photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, names)
    require_two(photos, unreadable, images)
    kind = Collection if hloc is None else Imported.source(*hloc, photos, chooser)

    with quiet_colmap():
        views = make_views(photos, intrinsics, camera_model, single_camera)
        with staged(out) as staging, collected(photos, unreadable, settings, out / STORE, kind) as collection:
            require_two(collection.photos, collection.unreadable, images)
            views = [view for view in views if view.photo.name not in collection.unreadable]
            watch.lap("extract")
            graph = build_view_graph(collection, views, chooser, settings.seed, find_turns=hloc is None)
            watch.lap("match")
            tracks = build_tracks(collection, graph)
            counts = count(collection, graph, tracks)
            watch.lap("tracks")

            if graph.only_turns(views, tracks.zoom):
                raise ReconstructionError(explain_failure(images, counts, mapper))
            first = Mapper(mapper, intrinsics is not None, tracks.zoom, torch.get_num_threads(), settings.seed)
            guessed = single_camera is None
            attempt = map_tracks(
                tracks,
                views,
                first,
                staging / "database.db",
                linked=max(counts["connected_groups"], default=0),
                guessed_sharing=guessed,
                progress=settings.progress,
            )
            if not attempt.models:
                raise ReconstructionError(explain_failure(images, counts, mapper))
            watch.lap("map")

            for model in attempt.models:
                results.colour_points(model, tracks.colours)
            results.write_models(attempt.models, staging)
            poses = results.poses_of(attempt.models, attempt.views)
            write_json(staging / "poses.json", pose_records(poses))
            left_out = collection.unreadable | explain_unposed(collection, graph, poses)
            watch.lap("write")
            summary = {
                "generator": GENERATOR,
                "version": __version__,
                "format_version": FORMAT_VERSION,
                **settings.record(collection.chain),
                **input_folders(images, masks),
                "mapper": attempt.mapper.method,
                "intrinsics": sorted({view.source for view in attempt.views}),
                "counts": counts | {"posed": len(poses)},
                "computed": dict(collection.computed),
                "models": [results.describe(model) for model in attempt.models],
                "quarter_turns": {p.name: n for p, n in zip(collection.photos, collection.turns, strict=True) if n},
                "left_out": left_out,
                "seconds": watch.record(),
            }
            summary["settings"] |= {"pairs": str(pairs), "masks": masks is not None, "threads": first.threads}
            if hloc is not None:
                summary["settings"] |= {"extractor": str(hloc[0]), "matcher": str(hloc[1])}
                summary["checkpoints"] = {}
            write_json(staging / "summary.json", summary)
            write_report(staging, collection.photos, lambda photo, _: collection.picture(photo, 0))
            open_to_older(staging / "database.db")
    return Scene(out, attempt.models, poses, left_out, summary)


def require_two(photos: Sequence[Photo], unreadable: dict[str, str], images: PathLike) -> None:
    if len(photos) < 2:
        cause = f". {next(iter(unreadable.values()))}" if unreadable else ""
        raise InputError(
            f"A reconstruction needs a folder of two or more readable images; {images} has {len(photos)}{cause}"
        )


def count(collection: Collection, graph: ViewGraph, tracks: Tracks) -> dict[str, Any]:
    lengths = tracks.lengths()
    return {
        "images": len(collection.photos) + len(collection.unreadable),
        "pairs": len(graph.match_counts),
        "matches": sum(graph.match_counts.values()),
        "verified_pairs": len(graph.inlier_counts),
        "inliers": sum(graph.inlier_counts.values()),
        "connected_groups": [int(size) for size in sorted(np.bincount(graph.parts()), reverse=True) if size > 1],
        "tracks": len(lengths),
        "tracks_of_three_or_more": int((lengths > 2).sum()),
    }


def explain_failure(images: PathLike, counts: dict[str, Any], mapper: str) -> str:
    if not counts["verified_pairs"]:
        cause = "No two images show the same thing clearly enough: take sharp photos that overlap by two thirds"
    elif counts["inliers"] < 50 * counts["verified_pairs"]:
        cause = "The images overlap too little: add photos in between, or try --preset best"
    else:
        cause = "The images match but give no depth: move the camera between shots, and do not only turn it"
        cause += ", or try --mapper incremental" * (mapper == "global")
    return (
        f"No model from {images} ({mapper} mapper): {counts['images']} images, {counts['pairs']} pairs tried, "
        f"{counts['verified_pairs']} verified, {counts['inliers']} inliers, {counts['tracks']} tracks "
        f"({counts['tracks_of_three_or_more']} in three or more images). {cause}"
    )


def explain_unposed(collection: Collection, graph: ViewGraph, poses: dict[str, results.Pose]) -> dict[str, str]:
    reasons, linked, tried = {}, neighbours(graph.inlier_counts), neighbours(graph.match_counts)
    for i, photo in enumerate(collection.photos):
        if photo.name in poses:
            continue
        inliers = [*linked[i].values()]
        if not len(collection.features(photo, 0)):
            reasons[photo.name] = "No keypoints: it is blank, or its mask is empty"
        elif not inliers:
            reasons[photo.name] = f"It matches none of the {len(tried[i])} images tried"
        else:
            reasons[photo.name] = (
                f"It matches {len(inliers)} images, at best with {max(inliers)} inliers, but no pose fits"
            )
    return reasons
