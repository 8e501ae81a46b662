"""The end of a scan: poses, the cloud, a verdict, and the files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from oma_features import __version__
from oma_features.colmap import results
from oma_features.colmap.building import write_mesh
from oma_features.colmap.cameras import Intrinsics, View, make_views
from oma_features.colmap.database import write_database
from oma_features.colmap.existing import open_to_older
from oma_features.colmap.native import quiet_colmap
from oma_features.core.errors import InputError, ReconstructionError
from oma_features.core.files import write_json
from oma_features.core.photos import Photo
from oma_features.formats.ply import write_cloud
from oma_features.objects.cloud import dense_cloud
from oma_features.objects.framing import standing
from oma_features.objects.keyframes import KeyframeGraph
from oma_features.objects.model import colmap_model
from oma_features.objects.poses import find_poses
from oma_features.objects.references import REFERENCES, write_references
from oma_features.objects.verdict import explain_failure, problems_of, too_little_motion, turn_deg
from oma_features.pipelines.outputs import EXTRAS, FORMAT_VERSION, GENERATOR, Stopwatch, digest_of, pose_records
from oma_features.viz.report.page import write_report
from oma_features.viz.turntable import turntable

log = logging.getLogger(__name__)


@dataclass
class Footage:
    """The frames of a scan."""

    intrinsics: Intrinsics | None
    stated: Sequence[np.ndarray] = ()  # Each frame's K, where its data set has them. `intrinsics` go first.
    photos: list[Photo] = field(default_factory=list)
    times: list[float | None] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # Files that are none of the `photos`, and why.

    def check(self, photo: Photo) -> None:
        """Better to hear now than at the end that a frame has no camera."""
        if self.photos and (photo.stored_size == self.photos[0].stored_size or self.stated):
            return
        if self.photos and self.intrinsics is None:
            sizes = f"{photo.stored_size} pixels, but the first as {self.photos[0].stored_size}"
            raise InputError(f"Frame {len(self.photos)} is stored as {sizes}: give frames of one camera, held one way")
        with quiet_colmap():
            make_views([*self.photos[:1], photo], self.intrinsics)

    def views(self) -> dict[int, View]:
        """For the frames that show the object."""
        if self.intrinsics is None and self.stated:
            views = [make_views([photo], K)[0] for photo, K in zip(self.photos, self.stated, strict=True)]
            ids: dict[bytes, int] = {}
            for view in views:
                view.camera.camera_id = ids.setdefault(view.camera.params.tobytes(), len(ids) + 1)
        else:
            views = make_views(self.photos, self.intrinsics, shared=True if self.intrinsics is None else None)
        return {frame: views[frame] for frame in sorted({*range(len(views))} - {*self.lost})}


def check_length(length: float | None) -> None:
    if length is not None and not 0 < length < np.inf:
        raise InputError(f"The object's length must be a number above 0, not {length!r}")


def extras_of(**written: bool) -> list[str]:
    return [name for name in EXTRAS if written.get(name.partition(".")[0], True)]


def write_scan(
    staging: Path, name: str, footage: Footage, graph: KeyframeGraph, record: dict[str, Any], watch: Stopwatch
) -> None:
    """`record` has the settings for summary.json, of which `seed`, `length` and `mesh` apply here."""
    settings, names = record["settings"], [photo.name for photo in footage.photos]
    if len(footage.lost) == len(names):
        raise ReconstructionError(f"{name} shows the object in none of its {len(names)} frames: check the masks")
    graph.close()
    watch.lap("match")
    solution = find_poses(graph, footage.views(), settings["seed"])
    if solution is None or too_little_motion(solution):
        raise ReconstructionError(explain_failure(name, len(names), len(footage.lost), graph, solution))
    watch.lap("map")
    cloud = dense_cloud(graph, solution)
    if cloud is None:
        raise ReconstructionError(explain_failure(name, len(names), len(footage.lost), graph, solution))
    cloud, solution, extents = standing(cloud, solution, settings["length"] or 1.0)
    watch.lap("cloud")

    model, views, keypoints, pairs = colmap_model(graph.keyframes, solution)
    write_database(staging / "database.db", views, keypoints, pairs)
    results.write_models([model], staging)
    write_cloud(staging / "points.ply", cloud.points, cloud.colours)
    write_references(staging / REFERENCES, graph.keyframes, solution)
    Image.fromarray(turntable(cloud.points, cloud.colours, cloud.normals, cloud.spacing)).save(staging / "preview.png")
    if settings["mesh"]:
        write_cloud(staging / "oriented.ply", cloud.points, cloud.colours, cloud.normals)
        write_mesh(staging / "oriented.ply", staging / "mesh.ply", torch.get_num_threads())
    poses = pose_records(results.poses_of([model], views))
    for frame in solution.poses:
        poses[names[frame]] |= {"time_s": footage.times[frame], "measured": frame not in solution.interpolated}
    write_json(staging / "poses.json", poses)
    watch.lap("write")

    unposed = sorted(solution.views.keys() - solution.poses.keys())
    loops = sorted({(seen.host, seen.frame) for seen in solution.sightings if seen.loop and seen.host < seen.frame})
    problems = problems_of(solution, graph, len(names))
    counts = {"frames": len(names), "posed": len(solution.poses), "interpolated": len(solution.interpolated)}
    counts |= {"keyframes": len(graph.keyframes), "loop_closures": len(loops), "points": len(cloud.points)}
    summary = {"generator": GENERATOR, "version": __version__, "format_version": FORMAT_VERSION, "job": "object"}
    summary |= record | {
        "good": not problems,
        "problems": problems,
        "agreement": round(solution.agreement, 3),
        "turn_deg": round(turn_deg(solution), 1),
        "orientation": footage.photos[0].orientation,
        "extents": extents.tolist(),
        "intrinsics": sorted({view.source for view in views}),
        "counts": counts,
        "models": [results.describe(model)],
        "keyframes": list(graph.keyframes),
        "loop_closures": loops,
        "lost_frames": footage.lost,
        "left_out": footage.unreadable
        | {names[frame]: "It does not show the object" for frame in footage.lost}
        | {names[frame]: "It shares too little with the frames that have a pose" for frame in unposed},
        "frames": names,
        "files": {name: digest_of(staging / name) for name in EXTRAS if (staging / name).exists()},
        "seconds": watch.record(),
    }
    write_json(staging / "summary.json", summary)
    moved = [
        replace(p, path=staging / "images" / p.name) if (staging / "images").exists() else p for p in footage.photos
    ]
    write_report(staging, moved)
    open_to_older(staging / "database.db")
    for problem in problems:
        log.warning("%s", problem)
