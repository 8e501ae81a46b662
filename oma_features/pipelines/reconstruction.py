"""Photos or a video in, COLMAP models out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from oma_features import __version__
from oma_features.colmap import results
from oma_features.colmap.cameras import Intrinsics, View, make_views
from oma_features.colmap.existing import open_to_older
from oma_features.colmap.mapping import Mapper, Reconstruction
from oma_features.colmap.native import quiet_colmap
from oma_features.core.errors import InputError, ReconstructionError
from oma_features.core.files import PathLike, write_json
from oma_features.core.photos import Photo, photo_names, read_photos
from oma_features.pipelines.clips import Clip, is_video
from oma_features.pipelines.matching import collected
from oma_features.pipelines.outputs import FORMAT_VERSION, GENERATOR, Stopwatch, input_folders, pose_records, staged
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import cluster_of
from oma_features.sfm.collection import Collection
from oma_features.sfm.imported import Imported
from oma_features.sfm.mapping import MAPPERS, Attempt, map_tracks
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
    every: int | None = None,
    **options: Unpack[Options],
) -> Scene:
    """Find the cameras and a sparse cloud for a folder of photos or a video, and write them to `out`.

    Of a video, sharp and distinct frames are taken, or with `every`, each so many-th.
    `hloc` names a feature file and a match file of hloc's, to start from in place of our own matches.
    A rerun reuses finished work. If no model is found, `ReconstructionError` says why, and `out` keeps what it held.
    """
    if mapper not in MAPPERS:
        raise InputError(f"Unknown mapper {mapper!r}: give one of {', '.join(MAPPERS)}")
    paths = Path(images), Path(out), Path(masks) if masks else None
    job = Job(*paths, intrinsics, camera_model, single_camera, pairs, mapper, hloc, Settings.resolve(options))
    with quiet_colmap():
        if is_video(job.source):
            return job.from_video(every)
        if every is not None:
            raise InputError(f"--every picks frames of a video, which {images} is not: leave it out")
        return job.from_photos()


@dataclass(frozen=True, eq=False)
class Plan:
    """What is known before any matching."""

    views: list[View]
    unreadable: dict[str, str]
    chooser: PairChooser
    kind: Callable[..., Collection]
    notes: dict[str, Any]  # For summary.json.
    times: dict[str, float] = field(default_factory=dict)  # Of a video's frames, by name.


@dataclass(eq=False)
class Job:
    """The arguments of `reconstruct`, and its steps."""

    source: Path
    out: Path
    masks: Path | None
    intrinsics: Intrinsics | None
    camera_model: str | None
    single_camera: bool | None
    pairs: PathLike
    mapper: str
    hloc: tuple[PathLike, PathLike] | None
    settings: Settings
    watch: Stopwatch = field(default_factory=Stopwatch)

    def from_photos(self) -> Scene:
        chooser = PairChooser(self.pairs, names := photo_names(self.source, self.masks))
        plan = self.plan(chooser, *read_photos(self.source, self.masks, names), input_folders(self.source, self.masks))
        with staged(self.out) as staging:
            return self.run(plan, staging)

    def from_video(self, every: int | None) -> Scene:
        if self.single_camera is None and self.intrinsics is None:
            self.single_camera = True
        clip = Clip(self.source, self.out, self.masks, every, self.settings)
        # A mistake in the options must not wait for the end of a long video.
        self.settings.chain()
        if not Path(self.pairs).is_file():
            PairChooser(self.pairs, [""] * clip.foreseen)
        with staged(self.out, ["images"]) as staging, cluster_of(self.settings) as cluster:
            self.settings = replace(self.settings, cluster=cluster)
            photos, times, notes = clip.write_frames(staging, check=self.views)
            self.watch.lap("frames")
            chooser = PairChooser(self.pairs, [photo.name for photo in photos])
            return self.run(replace(self.plan(chooser, photos, {}, notes), times=times), staging)

    def views(self, photos: Sequence[Photo]) -> list[View]:
        return make_views(photos, self.intrinsics, self.camera_model, self.single_camera)

    def plan(
        self, chooser: PairChooser, photos: list[Photo], unreadable: dict[str, str], notes: dict[str, Any]
    ) -> Plan:
        require_two(photos, unreadable, self.source)
        kind = Collection if self.hloc is None else Imported.source(*self.hloc, photos, chooser)
        return Plan(self.views(photos), unreadable, chooser, kind, notes)

    def run(self, plan: Plan, staging: Path) -> Scene:
        photos, watch = [view.photo for view in plan.views], self.watch
        with collected(photos, plan.unreadable, self.settings, self.out / STORE, plan.kind) as collection:
            require_two(collection.photos, collection.unreadable, self.source)
            views = [view for view in plan.views if view.photo.name not in collection.unreadable]
            watch.lap("extract")
            graph = build_view_graph(collection, views, plan.chooser, self.settings.seed, find_turns=self.hloc is None)
            watch.lap("match")
            tracks = build_tracks(collection, graph)
            counts = count(collection, graph, tracks)
            watch.lap("tracks")
            attempt = self.map(views, graph, tracks, counts, staging / "database.db")
            watch.lap("map")

            for model in attempt.models:
                results.colour_points(model, tracks.colours)
            results.write_models(attempt.models, staging)
            poses = results.poses_of(attempt.models, attempt.views)
            records = {name: pose | {"time_s": plan.times.get(name)} for name, pose in pose_records(poses).items()}
            write_json(staging / "poses.json", records)
            left_out = collection.unreadable | explain_unposed(collection, graph, poses)
            watch.lap("write")
            summary = self.summary(collection, attempt, counts | {"posed": len(poses)}, left_out) | plan.notes
            write_json(staging / "summary.json", summary)
            write_report(staging, collection.photos, lambda photo, _: collection.picture(photo, 0))
            open_to_older(staging / "database.db")
        return Scene(self.out, attempt.models, poses, left_out, summary)

    def map(
        self, views: Sequence[View], graph: ViewGraph, tracks: Tracks, counts: dict[str, Any], database: Path
    ) -> Attempt:
        if graph.only_turns(views, tracks.zoom):
            raise ReconstructionError(explain_failure(self.source, counts, self.mapper))
        fixed = self.intrinsics is not None
        first = Mapper(self.mapper, fixed, tracks.zoom, torch.get_num_threads(), self.settings.seed)
        attempt = map_tracks(
            tracks,
            views,
            first,
            database,
            linked=max(counts["connected_groups"], default=0),
            guessed_sharing=self.single_camera is None,
            progress=self.settings.progress,
        )
        if not attempt.models:
            raise ReconstructionError(explain_failure(self.source, counts, self.mapper))
        if attempt.hinges:
            names = ", ".join(views[i].photo.name for i in attempt.hinges[:10])
            log.warning("The parts that meet at %s share no points, so their scales are rough: add photos there", names)
        return attempt

    def summary(
        self, collection: Collection, attempt: Attempt, counts: dict[str, Any], left_out: dict[str, str]
    ) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "generator": GENERATOR,
            "version": __version__,
            "format_version": FORMAT_VERSION,
            **self.settings.record(collection.chain),
            "mapper": attempt.mapper.method,
            "intrinsics": sorted({view.source for view in attempt.views}),
            "counts": counts,
            "computed": dict(collection.computed),
            "models": [results.describe(model) for model in attempt.models],
            "quarter_turns": {p.name: n for p, n in zip(collection.photos, collection.turns, strict=True) if n},
            "hinges": [attempt.views[i].photo.name for i in attempt.hinges],
            "left_out": left_out,
            "seconds": self.watch.record(),
        }
        summary["settings"] |= {"pairs": str(self.pairs), "masks": bool(self.masks), "threads": attempt.mapper.threads}
        if self.hloc is not None:
            summary["settings"] |= {"extractor": str(self.hloc[0]), "matcher": str(self.hloc[1])}
            summary["checkpoints"] = {}
        return summary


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
