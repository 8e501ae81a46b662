"""The multiview protocol of IMC 2021: COLMAP on small bags of a scene's photos."""

import logging
import time
from collections import Counter, defaultdict
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from oma_features.colmap import plain
from oma_features.colmap.mapping import MAPPER_ERRORS
from oma_features.colmap.native import quiet_colmap
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.progress import progress_bar
from oma_features.evaluation.imc.layout import keypoint_budget, ordered
from oma_features.evaluation.keypoints import shared_keypoints
from oma_features.evaluation.pose_scores import FAILED, average_accuracies
from oma_features.evaluation.scenes import ListedPairs, planned, total
from oma_features.evaluation.scores import summarise
from oma_features.evaluation.truth import PosedScene, read_scenes
from oma_features.geometry.poses import relative_pose
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import for_scenes
from oma_features.sfm.collection import Records, matches_of

log = logging.getLogger(__name__)

BAG_SIZES = (5, 10, 25)
DRAWN_BAGS = 10

Poses = dict[str, np.ndarray]


def evaluate_multiview(
    data: PathLike,
    *,
    subset: str = "all",
    bags: int | None = None,
    masks: PathLike | None = None,
    store: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score the poses that plain COLMAP finds from the matches of each bag. A photo without a pose counts as wrong.

    `data` is in the IMC layout, which lists its bags, or has a COLMAP truth, from which ten bags of each size are
    drawn. `bags` is the most of each size. The other arguments are those of `evaluate_stereo`.
    """
    start, settings = time.perf_counter(), Settings.resolve(options)
    budget = keypoint_budget(settings.max_keypoints)
    if bags is not None and bags < 1:
        raise InputError(f"bags must be at least 1, not {bags}")
    with quiet_colmap():
        scenes = [(scene, *choose_bags(scene, bags)) for scene in read_scenes(Path(data), subset, masks=masks)]
        results = for_scenes(partial(score_scene, budget), scenes, lambda each: each[0].files(), settings, store)
    by_scene, records, counts = zip(*results, strict=True)
    rows = [row for each in by_scene for row in each]
    groups = [(*scene.group, f"{len(bag)}bag") for scene, chosen, _ in scenes for bag in chosen]
    return {
        **records[0],
        "protocol": {"name": "imc", **plain.RECORD, "keypoint_budget": budget, "subset": subset, "masks": bool(masks)},
        "bags": dict(Counter(group[-1] for group in groups)),
        **summarise({name: [row[name] for row in rows] for name in rows[0]}, groups, seed=settings.seed),
        "computed": total(counts),
        "seconds": round(time.perf_counter() - start, 2),
    }


def score_scene(
    budget: int,
    bagged: tuple[PosedScene, list[list[str]], list[tuple[str, str]]],
    settings: Settings,
    store: Records | None,
) -> tuple[list[dict[str, float]], dict[str, Any], Counter[str]]:
    """A row for each bag, how they were made, and what had to be computed."""
    (scene, chosen, names), rows = bagged, []
    used = {name for bag in chosen for name in bag}
    photos = [photo for photo in scene.photos if photo.name in used]
    with quiet_colmap(), planned(photos, ListedPairs(names), settings, store) as (collection, pairs):
        keypoints, indices = shared_keypoints(collection, collection.for_pairs(matches_of, pairs), budget)
        if scene.imc:  # The benchmark hands COLMAP the keypoints without moving them to its pixel frame.
            keypoints = [xy - 0.5 for xy in keypoints]
        with progress_bar("Mapping bags", len(chosen), settings.progress) as advance:
            for bag in chosen:
                members = [i for i, photo in enumerate(photos) if photo.name in bag]
                place = {image: number for number, image in enumerate(members)}
                inside = {(place[i], place[j]): m for (i, j), m in indices.items() if {i, j} <= place.keys()}
                given = [photos[i] for i in members], [keypoints[i] for i in members], inside
                try:
                    found = plain.map_raw_matches(*given, torch.get_num_threads(), settings.seed)
                except MAPPER_ERRORS as error:
                    log.warning("The bag of %s counts as wrong: %s", ", ".join(bag), error)
                    found = {}
                rows.append(score_bag(found, {name: scene.poses[name] for name in bag}))
                advance()
    return rows, settings.record(collection.chain), collection.computed


def score_bag(found: Poses, true: Poses) -> dict[str, float]:
    """The mAA over all pairs of the bag, and the share of its images that have a pose."""
    motions = (
        np.array([relative_pose(poses.get(a, FAILED), poses.get(b, FAILED)) for a, b in combinations(true, 2)])
        for poses in (found, true)
    )
    scores = {name: float(values.mean()) for name, values in average_accuracies(*motions).items()}
    return scores | {"registered": len(found) / len(true)}


def choose_bags(scene: PosedScene, most: int | None) -> tuple[list[list[str]], list[tuple[str, str]]]:
    """The bags, and the pairs in them that are matched."""
    if len(scene.poses) < plain.MIN_MODEL_SIZE:
        raise InputError(
            f"{'/'.join(scene.group)} poses {len(scene.poses)} images in one frame, and a bag needs three: "
            "score pairs with `oma evaluate stereo`"
        )
    by_size = defaultdict(list)
    for bag in scene.imc.bags() if scene.imc else drawn_bags(scene.poses, most or DRAWN_BAGS):
        by_size[len(bag)].append(bag)
    bags = [bag for size in sorted(by_size) for bag in by_size[size][:most]]
    pairs = {pair for bag in bags for pair in combinations(bag, 2)}
    return bags, sorted({ordered(*pair) for pair in pairs} & scene.imc.overlapping() if scene.imc else pairs)


def drawn_bags(poses: Poses, count: int) -> list[list[str]]:
    """Different bags, each from the cameras nearest to one, so that its photos overlap. Every run draws the same."""
    names, rng = list(poses), np.random.default_rng(0)
    centres = np.array([-pose[:, :3].T @ pose[:, 3] for pose in poses.values()])
    bags = []
    for size in [size for size in BAG_SIZES if size <= len(names)] or [len(names)]:
        for centre in centres[rng.integers(len(names), size=count)]:
            nearest = np.linalg.norm(centres - centre, axis=1).argsort(kind="stable")[: 2 * size]
            bags.append(tuple(sorted(rng.choice(nearest, size, replace=False))))
    return [[names[i] for i in bag] for bag in dict.fromkeys(bags)]
