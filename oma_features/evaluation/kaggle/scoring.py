"""Each year's metric, for an entry on the training data. The figures are the organisers', on their scale."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.evaluation.kaggle.layouts import parse_sample_id, read_labels, read_scales, table
from oma_features.evaluation.kaggle.registration import count_registered, nearest_rotations
from oma_features.evaluation.kaggle.tables import Row, indexed
from oma_features.evaluation.kaggle.years import OUTLIERS, POSE, Year, read_entry
from oma_features.evaluation.scores import ENDS, resampled_means, summarise
from oma_features.geometry.poses import camera_centre, relative_pose

log = logging.getLogger(__name__)

# Ten paired thresholds: degrees in even steps, and metres in even ratios.
LIMITS_2022 = (1, 10), (0.2, 5)
LIMITS_2023 = dict.fromkeys(["bike", "chairs", "fountain"], ((1, 10), (0.05, 0.5))) | {
    "cyprus": ((1, 10), (0.1, 2)),
    "dioscuri": ((1, 10), (0.1, 2)),
    "wall": ((0.2, 10), (0.05, 1)),
    "kyiv-puppet-theater": ((1, 10), (0.5, 5)),
}
METRES_2024 = np.array([0.025, 0.05, 0.1, 0.2, 0.5, 1])
SKIPPED_2025 = 2  # The first thresholds take part in the registration, and not in the score.
FREE_CAMERAS = 3  # A similarity fits that many anyway.

Poses = dict[str, np.ndarray]  # (3, 4) by image.
Datasets = dict[str, dict[str, Poses]]  # By data set, then by scene.


def evaluate_kaggle(entry: PathLike, data: PathLike) -> dict[str, Any]:
    """Score an entry made with `split="train"` against the labels in the competition's folder.

    `score` runs from 0 to 1, and to 100 in 2025. `parts` has the figures of each data set (2022: each scene).
    """
    year, rows = read_entry(Path(entry))
    listed, data = indexed(rows, *year.key), Path(data)
    if year.number == 2022:
        return {"challenge": year.name} | score_2022(year, rows, data)
    labels = indexed(read_labels(year, data), *year.key)
    if unknown := [row for key, row in listed.items() if key not in labels]:
        name = unknown[0][year.key[-1]]
        raise InputError(f"{unknown[0].place}: {name} has no training label. Make the entry with --split train")
    if missing := [key for key in labels if key not in listed]:
        raise InputError(f"{entry} lacks {len(missing)} of the labelled images, such as {' '.join(missing[0])}")
    if year.number == 2025:
        return {"challenge": year.name} | score_2025(year, grouped(year, rows), grouped(year, labels.values()), data)
    if moved := [row for key, row in listed.items() if any(row[c] != labels[key][c] for c in year.labels)]:
        raise InputError(f"{moved[0].place}: the data set or the scene is not that of the labels")
    score = score_2023 if year.number == 2023 else score_2024
    return {"challenge": year.name} | score(grouped(year, rows), grouped(year, labels.values()))


def grouped(year: Year, rows: Iterable[Row]) -> Datasets:
    datasets: Datasets = {}
    for row in rows:
        datasets.setdefault(row["dataset"], {}).setdefault(row["scene"], {})[row[year.key[-1]]] = pose_of(row)
    return datasets


def pose_of(row: Row) -> np.ndarray:
    return np.hstack([row.numbers(column, count).reshape(3, -1) for column, count in POSE.items()])


def score_2022(year: Year, rows: list[Row], data: Path) -> dict[str, Any]:
    """On the pairs that the entry lists. Of the two rotations that F allows, the better counts."""
    scales, by_scene = read_scales(year, data), defaultdict(list)
    for row in rows:
        scene, *stems = parse_sample_id(row["sample_id"], row.place)
        if scene not in scales:
            raise InputError(f"{row.place}: {scene} is no training scene. Make the entry with --split train")
        by_scene[scene].append((row, stems))
    accuracies, scenes = [], []
    for scene, pairs in by_scene.items():
        name = f"train/{scene}/calibration.csv"
        cameras = indexed(table(year, data, name, ("image_id", "camera_intrinsics", *POSE)), "image_id")
        found, true = [], []
        for row, stems in pairs:
            if unknown := [stem for stem in stems if (stem,) not in cameras]:
                raise InputError(f"{row.place}: {data / name} has no image {unknown[0]}")
            K0, K1 = (cameras[stem,].finite("camera_intrinsics", 9).reshape(3, 3) for stem in stems)
            F = row.finite("fundamental_matrix", 9).reshape(3, 3)
            *rotations, direction = cv2.decomposeEssentialMat(K1.T @ F @ K0)
            found.append([np.hstack([rotation, direction]) for rotation in rotations])
            true.append(relative_pose(*(pose_of(cameras[stem,]) for stem in stems)) * [1, 1, 1, scales[scene]])
        accuracies += [np.maximum(*(accuracy(each, np.array(true), *LIMITS_2022) for each in np.swapaxes(found, 0, 1)))]
        scenes += [scene] * len(pairs)
    return with_interval(accuracies, scenes)


def score_2023(found: Datasets, true: Datasets) -> dict[str, Any]:
    accuracies, groups = [], []
    for dataset, scenes in true.items():
        for scene, poses in scenes.items():
            if scene not in LIMITS_2023:
                log.warning("%s has no published thresholds: it gets those of the haiper scenes", scene)
            pairs = list(combinations(poses, 2))
            motions = (
                np.array([relative_pose(each[a], each[b]) for a, b in pairs]).reshape(-1, 3, 4)
                for each in (found[dataset][scene], poses)
            )
            accuracies.append(accuracy(next(motions), next(motions), *LIMITS_2023.get(scene, LIMITS_2023["bike"])))
            groups += [(dataset, scene)] * len(pairs)
    return with_interval(accuracies, groups)


def accuracy(
    found: np.ndarray, true: np.ndarray, degrees: tuple[float, float], metres: tuple[float, float]
) -> np.ndarray:
    """The share of thresholds that each motion (N, 3, 4) meets. A translation has the true length and either sign."""
    finite = np.isfinite(found).all((1, 2)) & np.isfinite(true).all((1, 2))
    found, true = (np.where(finite[:, None, None], motions, np.eye(3, 4)) for motions in (found, true))
    turns = nearest_rotations(found[..., :3]) @ nearest_rotations(true[..., :3]).mT
    angles = np.degrees(Rotation.from_matrix(turns).magnitude())
    lengths = [np.linalg.norm(motions[..., 3], axis=1, keepdims=True) for motions in (found, true)]
    stretched = found[..., 3] * lengths[1] / (lengths[0] + 1e-15)
    distances = np.minimum(*(np.linalg.norm(true[..., 3] + sign * stretched, axis=1) for sign in (1, -1)))
    met = (angles[:, None] < np.linspace(*degrees, 10)) & (distances[:, None] < np.geomspace(*metres, 10))
    return met.mean(1) * finite


def with_interval(accuracies: list[np.ndarray], groups: list[Any]) -> dict[str, Any]:
    summary = summarise({"score": np.concatenate(accuracies)}, groups)
    return {"score": summary["score"], "interval": summary["intervals"]["score"], "parts": summary.get("scenes", {})}


def score_2024(found: Datasets, true: Datasets) -> dict[str, Any]:
    accuracies, groups = [], []
    for dataset in true:
        ours, theirs = ({n: p for poses in each[dataset].values() for n, p in poses.items()} for each in (found, true))
        thresholds = METRES_2024 / (10 if dataset.startswith("transp_obj") else 1)
        accuracies.append(by_camera(registered(ours, theirs, thresholds), len(theirs) - FREE_CAMERAS))
        groups += [dataset] * len(accuracies[-1])
    return with_interval(accuracies, groups)


def by_camera(counts: np.ndarray, cameras: int) -> np.ndarray:
    """The share of the thresholds that each camera meets, given how many meet each."""
    return (np.arange(max(cameras, 1))[:, None] < counts).mean(1)


def score_2025(year: Year, found: Datasets, true: Datasets, data: Path) -> dict[str, Any]:
    listed = indexed(table(year, data, "train_thresholds.csv", ("dataset", "scene", "thresholds")), "dataset", "scene")
    parts, draws, rng = {}, [], np.random.default_rng(0)
    for dataset, scenes in true.items():
        totals, cameras = np.zeros(4), [np.zeros(0)]
        for scene, poses in scenes.items():
            if scene == OUTLIERS:
                continue
            if (dataset, scene) not in listed:
                raise InputError(f"{data / 'train_thresholds.csv'} has no row for the scene {scene} of {dataset}")
            thresholds = listed[dataset, scene].finite("thresholds")
            if len(thresholds) <= SKIPPED_2025:
                raise InputError(f"{listed[dataset, scene].place}: a scene needs over {SKIPPED_2025} thresholds")
            counts, *sizes = best_cluster(found[dataset], poses, thresholds)
            totals += [counts.mean(), *sizes]
            cameras.append(by_camera(counts, sizes[0]))
        accurate, clustered = 100 * share(totals[0], totals[1]), 100 * share(totals[2], totals[3])
        harmonic = share(2 * accurate * clustered, accurate + clustered)
        parts[dataset] = {"score": harmonic, "mAA": accurate, "clustering": clustered}
        members = np.arange(max(totals[3], 1)) < totals[2]
        a, b = (
            100 * resampled_means(np.r_[each, [0][len(each) :]], rng) for each in (np.concatenate(cameras), members)
        )
        draws.append(2 * a * b / np.maximum(a + b, 1e-12))
    return mean_of(parts) | {"interval": np.quantile(np.mean(draws, 0)[1:], ENDS).tolist()}


def best_cluster(clusters: dict[str, Poses], true: Poses, thresholds: np.ndarray) -> tuple[np.ndarray, int, int, int]:
    """For the cluster that shares most images with a scene: cameras registered, out of; images shared, out of."""
    clusters = clusters | ({OUTLIERS: {}} if OUTLIERS in clusters else {})
    shared = {name: len(poses.keys() & true.keys()) for name, poses in clusters.items()}
    tied = [name for name in clusters if shared[name] == max(shared.values())]
    counts = {name: registered(clusters[name], true, thresholds)[SKIPPED_2025:] for name in tied}
    name = max(tied, key=lambda name: counts[name].mean())
    # A scene that is in no cluster takes the entry's first label. If that is "outliers", the organisers' scorer
    # leaves the scene's images out of the denominator, and so does this.
    return counts[name], (0 if name == OUTLIERS else len(true)) - FREE_CAMERAS, shared[name], len(clusters[name])


def registered(found: Poses, true: Poses, thresholds: np.ndarray) -> np.ndarray:
    """The cameras within each threshold, beyond the free ones."""
    names = [name for name in true if name in found and np.isfinite(true[name]).all()]
    ours, theirs = (np.reshape([camera_centre(each[n]) for n in names], (-1, 3)) for each in (found, true))
    return np.maximum(count_registered(ours, theirs, thresholds) - FREE_CAMERAS, 0)


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0


def mean_of(parts: dict[str, dict[str, float]]) -> dict[str, Any]:
    names = next(iter(parts.values()))
    return {name: float(np.mean([part[name] for part in parts.values()])) for name in names} | {"parts": parts}
