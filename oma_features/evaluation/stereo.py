"""Two-view pose accuracy: on a COLMAP truth, on the lists of MegaDepth-1500 and ScanNet-1500, and as in IMC 2021."""

import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from oma_features.colmap.native import quiet_colmap
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.evaluation.estimators import ESTIMATORS, Estimator
from oma_features.evaluation.imc.layout import COVISIBILITY, keypoint_budget
from oma_features.evaluation.keypoints import shared_keypoints
from oma_features.evaluation.pose_scores import FAILED, METRICS
from oma_features.evaluation.scenes import planned, total
from oma_features.evaluation.scores import summarise
from oma_features.evaluation.truth import PosedScene, read_scenes
from oma_features.geometry.epipolar import require_degensac
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import for_scenes
from oma_features.sfm.collection import Collection, Pair, Records, matches_of

USUAL_ESTIMATOR = {"exact": "poselib", "calibrated": "opencv", "imc": "degensac"}


class Outcome(NamedTuple):
    found: np.ndarray
    true: np.ndarray
    matches: int
    inliers: int


def evaluate_stereo(
    data: PathLike,
    *,
    protocol: str | None = None,
    estimator: str | None = None,
    subset: str = "all",
    pairs: PathLike = "exhaustive",
    masks: PathLike | None = None,
    images: PathLike | None = None,
    store: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score the pose that each pair's matches give. Pairs that fail count as wrong.

    The layout of `data` chooses the `protocol`, and that the `estimator`:

    - `images/` and a COLMAP model, or a folder of such scenes: "exact" with "poselib". Takes `pairs` and `masks`.
    - A list of calibrated pairs: "calibrated" with "opencv". `images` is their folder, if not beside the list.
    - IMC's `set_100` folders: "imc" with "degensac". `subset` is "all", "val" or "test".

    The matcher sees neither poses nor intrinsics. `store` is a file in which features and matches are kept for later
    calls.
    """
    start, settings = time.perf_counter(), Settings.resolve(options)
    for kind, name, known in (("protocol", protocol, METRICS), ("estimator", estimator, ESTIMATORS)):
        if name is not None and name not in known:
            raise InputError(f"Unknown {kind} {name!r}: give one of {', '.join(known)}")
    with quiet_colmap():
        scenes = read_scenes(Path(data), subset, pairs, masks, images)
        protocol = protocol or scenes[0].protocol
        method = ESTIMATORS[estimator or USUAL_ESTIMATOR[protocol]]
        budget = keypoint_budget(settings.max_keypoints) if protocol == "imc" else None
        if method.is_degensac:
            require_degensac()
        thresholds = {scene.dataset: method.threshold_for(settings, scene.dataset) for scene in scenes}
        job = partial(score_scene, method, thresholds, budget)
        by_scene, records, counts = zip(*for_scenes(job, scenes, PosedScene.files, settings, store), strict=True)

    outcomes = [outcome for each in by_scene for outcome in each]
    groups = [scene.group for scene, each in zip(scenes, by_scene, strict=True) for _ in each]
    found, true, matches, inliers = map(np.array, zip(*outcomes, strict=True))
    samples = METRICS[protocol](found, true)
    listed = f"co-visibility {COVISIBILITY}" if scenes[0].imc else "listed" if scenes[0].listed else str(pairs)
    return {
        **records[0],
        "protocol": {
            "name": protocol,
            **method.record,
            "threshold_px": thresholds if len(thresholds) > 1 else thresholds[scenes[0].dataset],
            "keypoint_budget": budget,
            "subset": subset,
            "pairs": listed,
            "masks": masks is not None,
        },
        "images": sum(len(scene.photos) for scene in scenes),
        "pairs": len(outcomes),
        "failed": int(np.isnan(found[:, 0, 0]).sum()),
        **summarise(samples, groups, seed=settings.seed, digits=2 if protocol == "exact" else None),
        "mean_matches": round(float(matches.mean()), 1),
        "mean_inliers": round(float(inliers.mean()), 1),
        "computed": total(counts),
        "seconds": round(time.perf_counter() - start, 2),
    }


def score_scene(
    method: Estimator,
    thresholds: dict[str, float],
    budget: int | None,
    scene: PosedScene,
    settings: Settings,
    store: Records | None,
) -> tuple[list[Outcome], dict[str, Any], Counter[str]]:
    """The outcomes, how they were made, and what had to be computed."""
    with quiet_colmap(), planned(scene.photos, scene.chooser, settings, store) as (collection, chosen):
        if not chosen:
            raise InputError(f"{'/'.join(scene.group)} has no pair to score: none is listed whose images are posed")
        outcomes = fit_pairs(scene, collection, chosen, method, thresholds[scene.dataset], budget, settings.seed)
    return outcomes, settings.record(collection.chain), collection.computed


def fit_pairs(
    scene: PosedScene,
    collection: Collection,
    pairs: list[Pair],
    method: Estimator,
    threshold_px: float,
    budget: int | None,
    seed: int,
) -> list[Outcome]:
    """With a `budget`, each image has that many keypoints for all its pairs."""
    if budget:
        keypoints, indices = shared_keypoints(collection, collection.for_pairs(matches_of, pairs), budget)

    def fit(here: Collection, pair: Pair) -> Outcome:
        if budget:
            ends = [keypoints[image][rows] for image, rows in zip(pair, indices[pair].T, strict=True)]
        else:
            matches = here.matches(pair)
            ends = [matches.keypoints0.numpy(), matches.keypoints1.numpy()]
        camera0, camera1, true = scene.truth(*(here.photos[image].name for image in pair))
        xy = camera0.undistorted(ends[0]), camera1.undistorted(ends[1])
        found, inliers = method.fit(xy, (camera0.K, camera1.K), threshold_px, seed)
        return Outcome(FAILED if found is None else found, true, len(ends[0]), inliers)

    outcomes = collection.for_pairs(fit, pairs)
    return [outcomes[pair] for pair in pairs]
