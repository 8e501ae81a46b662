"""Scoring scans of objects: our own, or any method's COLMAP models."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np

from oma_features.colmap.reading import by_name, read_model
from oma_features.core.decoding import opened, upright_size
from oma_features.core.errors import InputError, ReconstructionError
from oma_features.core.files import PathLike, scratch_folder, walk
from oma_features.core.folders import list_images
from oma_features.core.images import load_mask
from oma_features.core.orientation import STORED_AXES, orientation_of
from oma_features.evaluation.object_scores import MIN_CAMERAS, PROTOCOLS, Estimate, Row
from oma_features.evaluation.object_truth import Truth, find_sequences, read_cloud, read_truth
from oma_features.evaluation.scores import summarise
from oma_features.formats.checks import read_json
from oma_features.pipelines.outputs import is_ours
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import site_of

log = logging.getLogger(__name__)

# The figures that get an interval, and so a column in tables.
HEADLINE = {
    "exact": ("registered", "auc5", "f2", "f5", "mask_iou"),
    "oma": ("success", "rot_deg", "trans_cm", "f5", "mask_iou"),
}
NOTHING = Estimate({}, np.zeros((0, 3)), np.zeros((0, 3)))


def evaluate_object(
    data: PathLike,
    model: PathLike | None = None,
    *,
    cloud: PathLike | None = None,
    masks: PathLike | None = None,
    protocol: str | None = None,
    every: int = 1,
    scans: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Means over the sequences in `data`, with each one's figures under `scenes`. See docs/evaluation.md.

    `model` is a COLMAP model, or a folder with one in `sparse/0` or `sparse`; its images pair with frames by name,
    without folder and extension. For several sequences it holds such a folder for each, at the path that the sequence
    has in `data`, and `cloud` and `masks` are paths within those. Without a model, each sequence is scanned from its
    first mask and its intrinsics, into `scans` if that is given.
    """
    data, settings = Path(data), Settings.resolve(options)
    if protocol not in (None, *PROTOCOLS):
        raise InputError(f"Unknown protocol {protocol!r}: give one of {', '.join(PROTOCOLS)}")
    if type(every) is not int or every < 1:
        raise InputError(f"every must be a whole number from 1, not {every!r}")
    if model is None and (cloud or masks):
        raise InputError("A cloud or masks are scored with the poses that belong to them: give --model too")
    if model is not None and scans is not None:
        raise InputError("With --model nothing is scanned: leave out --scans")
    sequences, seed = find_sequences(data), settings.seed
    if model is not None:
        check_results(Path(model), list(sequences), [cloud, masks])
        settings = replace(settings, cluster=None)  # Nothing is scanned.
    protocol = protocol or ("exact" if read_truth(next(iter(sequences.values()))).layout == "rendered" else "oma")

    def measure(name: str, settings: Settings, _: object) -> tuple[Row, dict[str, Any]]:
        folder, record = sequences[name], {}
        with scratch_folder() as scratch:
            truth, result = read_truth(folder), Path(model or scans or scratch, name)
            check_truth(folder, truth, protocol, every)
            failed = not (scan(truth, result, cast(Options, vars(settings))) if model is None else find_model(result))
            if failed:
                log.warning("%s has no model, and counts as a failure", folder)
            own = [given and Path("" if name == "." else result, given) for given in (cloud, masks)]
            if is_ours(result / "summary.json"):
                own = [own[0] or result / "points.ply", own[1] or present_folder(result / "masks")]
                summary = read_json(result / "summary.json")
                record = {key: summary[key] for key in ("settings", "checkpoints") if key in summary}
            estimate = NOTHING if failed else read_estimate(result, own[0], truth)
            row = score(estimate, truth, protocol, every)
            if own[1] and truth.masks and not failed:
                row |= mask_scores(Path(own[1]), truth, every)
        return row, record

    def files(name: str) -> Iterator[Path]:
        return (parent / file for parent, _, inside in walk(sequences[name]) for file in inside)

    with site_of(settings, lambda each: [each.dense_matcher()]) as site:
        results = dict(zip(sequences, site.for_scenes(measure, list(sequences), files, None), strict=True))
    rows = {data.resolve().name if name == "." else name: row for name, (row, _) in results.items()}
    record = {key: value for _, each in results.values() for key, value in each.items()}
    metrics = dict.fromkeys(metric for row in rows.values() for metric in row)
    samples = {metric: [row.get(metric, np.nan) for row in rows.values()] for metric in metrics}
    scores = summarise(samples, list(rows), seed=seed, digits=5) | summarise(samples, seed=seed, digits=5)
    scores["intervals"] = {name: scores["intervals"][name] for name in HEADLINE[str(protocol)] if name in metrics}
    return record | {"protocol": {"name": protocol, "every": every}, "sequences": len(rows)} | scores


def score(estimate: Estimate, truth: Truth, protocol: str, every: int) -> Row:
    names = truth.names[::every]
    truth = replace(truth, poses={name: truth.poses[name] for name in names if name in truth.poses})
    posed = sum(name in estimate.poses for name in names)
    counts = {"posed": posed, "images": len(names), "registered": 100 * posed / len(names)}
    return counts | {"points": len(estimate.cloud)} | PROTOCOLS[protocol](estimate, truth)


def check_results(model: Path, names: list[str], extras: list[PathLike | None]) -> None:
    if not any(find_model(model / name) for name in names):
        raise InputError(f"Expected a COLMAP model in {model / names[0]}, or in its sparse/0 or sparse")
    if names != ["."] and any(path and Path(path).is_absolute() for path in extras):
        raise InputError("With several sequences, give --cloud and --masks as paths within each one's results")


def check_truth(folder: Path, truth: Truth, protocol: str, every: int) -> None:
    count = sum(name in truth.poses for name in truth.names[::every])
    held = len(truth.poses) < MIN_CAMERAS and truth.first_depth is not None
    if count < (1 if held and protocol == "oma" else MIN_CAMERAS):
        fix = "give --protocol oma" if held and protocol != "oma" else "give more frames, or a lower --every"
        raise InputError(f"{folder} has true poses for {count} of the scored frames, too few to align: {fix}")
    if truth.surface is None:
        log.warning("%s has no true mesh or surface, so its cloud is not scored", folder)


def scan(truth: Truth, out: Path, options: Options) -> bool:
    """Whether it gave a model. The scan gets the frames, the first mask and the intrinsics, and nothing else."""
    from oma_features.pipelines.scanning import reconstruct_object

    if truth.first_mask is None:
        raise InputError(f"The first frame of {truth.source} has no mask to start from: add one, or give --model")
    try:
        reconstruct_object(truth.source, out, mask=truth.first_mask, intrinsics=truth.K, **options)
    except ReconstructionError as error:
        log.warning("%s", error)
        return False
    return True


def find_model(result: Path) -> Path | None:
    choices = result, result / "sparse" / "0", result / "sparse"
    return next((folder for folder in choices if any(folder.glob("cameras.[bt][ix][nt]"))), None)


def present_folder(path: Path) -> Path | None:
    return path if path.is_dir() else None


def read_estimate(result: Path, cloud: PathLike | None, truth: Truth) -> Estimate:
    model = read_model(folder := find_model(result) or result)
    posed = {image.name: image for image in model.images.values() if image.has_pose}
    images = by_name(posed, truth.names)
    if unpaired := sorted(posed.keys() - {image.name for image in images.values()}):
        problem = f"{len(unpaired)} images of {folder}, such as {unpaired[0]}, are named after no frame"
        problem += f": the frames are {truth.names[0]} to {truth.names[-1]}"
        if not images:
            raise InputError(f"{problem}. Name the images so; folders and extensions may differ")
        log.warning("%s", problem)
    poses = {
        name: upright_axes(truth.source / name, i.camera) @ i.cam_from_world().matrix() for name, i in images.items()
    }
    first = images.get(next(iter(truth.poses)))
    seen = [model.points3D[each.point3D_id].xyz for each in first.get_observation_points2D()] if first else []
    points = read_cloud(Path(cloud)) if cloud else np.reshape([p.xyz for p in model.points3D.values()], (-1, 3))
    if not np.isfinite(points).all():
        raise InputError(f"{cloud or folder} has points that are not finite: remove them")
    poses = {name: pose for name, pose in poses.items() if np.isfinite(pose).all()}
    return Estimate(poses, points, np.reshape(seen, (-1, 3)))


def upright_axes(image: Path, camera: Any) -> np.ndarray:
    """COLMAP ignores EXIF rotation. A camera that has the upright image's shape shows that this method did not."""
    axes = np.eye(3)
    if image.is_file():
        with opened(image) as file:
            orientation, (width, height) = orientation_of(file), upright_size(file)
        if orientation <= 4 or (camera.width - camera.height) * (width - height) <= 0:
            axes[:2, :2] = np.transpose(STORED_AXES[orientation])
    return axes


def mask_scores(folder: Path, truth: Truth, every: int) -> Row:
    """A frame without a mask counts as one with an empty mask."""
    files = {name: folder / name for name in list_images(folder)}
    # COLMAP names the mask of a.jpg a.jpg.png.
    found = by_name(files, truth.names) | {name: files[f"{name}.png"] for name in truth.names if f"{name}.png" in files}
    if not found:
        raise InputError(f"No mask in {folder} is named after a frame, as in {Path(truth.names[0]).stem}.png")
    overlaps = []
    for name in filter(truth.masks.__contains__, truth.names[::every]):
        with opened(truth.masks[name]) as file:
            size = upright_size(file)
        true = load_mask(truth.masks[name], size)
        mask = load_mask(found[name], size) if name in found else np.zeros_like(true)
        overlaps.append((mask & true).sum() / union if (union := (mask | true).sum()) else 1.0)
    return {"mask_iou": float(np.mean(overlaps)), "worst_iou": min(overlaps)} if overlaps else {}
