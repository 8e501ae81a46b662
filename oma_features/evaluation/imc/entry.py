"""Writing an entry for IMC 2021: a zip of keypoints with descriptors or matches, and its configuration.

`oma submit imc2021 DATA --out FILE.zip` is `write_entry`, with `--features-only`, `--name`, `--authors`, `--email`,
`--description`, `--time-budget`, `--store` and the shared options. `oma validate FILE.zip [--data DIR]` is
`check_entry`, which returns the problems.
"""

import hashlib
import json
import logging
import math
import time
import zipfile
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from oma_features.core.cluster.workers import WorkerLostError
from oma_features.core.devices import using_threads
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike, atomic, scratch_folder
from oma_features.core.images import load_picture
from oma_features.core.parallel import run_all
from oma_features.core.photos import read_photo
from oma_features.core.shortages import USE_LESS, lack_of_room, lacks_memory
from oma_features.evaluation.drafts import draft_for
from oma_features.evaluation.estimators import ESTIMATORS
from oma_features.evaluation.imc.configuration import CONFIG, make_config
from oma_features.evaluation.imc.layout import keypoint_budget, scene_images
from oma_features.evaluation.imc.validation import MAX_DESCRIPTOR_BYTES, MIN_DIMENSIONS, pair_keys
from oma_features.evaluation.imc.validation import check_entry as check_entry
from oma_features.evaluation.keypoints import shared_keypoints
from oma_features.evaluation.scenes import ListedPairs
from oma_features.formats.hdf5 import open_to_write
from oma_features.geometry.epipolar import DEGENSAC, degensac, require_degensac
from oma_features.matchers.chain import MatchingChain
from oma_features.pipelines.outputs import GENERATOR
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import opened_store, site_of
from oma_features.sfm.collection import BLOCK, Collection, Pair, Records
from oma_features.sfm.store import Arrays, key_of
from oma_features.sfm.turns import plan_pairs

log = logging.getLogger(__name__)

MATCHING_SHARE = 0.7  # Of a scene's time. The rest is for merging keypoints and for DEGENSAC.

Files = dict[str, Arrays]  # By file name, then by key.


class OutOfTimeError(Exception):
    """Work was not begun, because the time budget is spent."""


@dataclass
class TimedStore:
    """After its deadline, it only gives what it has."""

    store: Records
    deadline: float

    def __contains__(self, key: str) -> bool:
        return key in self.store

    def remember(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        if time.monotonic() > self.deadline and key not in self:
            raise OutOfTimeError("The time budget was spent")
        return self.store.remember(key, compute)


@dataclass
class Outcome:
    """Of one scene."""

    files: Files = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    unfinished: int = 0  # Pairs.
    failure: str | None = None


def write_entry(
    data: PathLike,
    out: PathLike,
    *,
    features_only: bool = False,
    name: str | None = None,
    authors: str = "",
    email: str = "",
    description: str | None = None,
    time_budget_s: float | None = None,
    store: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Write the zip `out` for every scene in `data`, which holds `DATASET/SCENE/*.jpg` or `DATASET/SCENE/set_100`.

    The entry has the pipeline's matches, or with `features_only` descriptors for the benchmark to match. Without
    `authors` it is anonymous. A whole, legal zip is on disk from the start, and is replaced as scenes finish. What
    fails or does not fit into `time_budget_s` stays empty: the summary has it under `failed` (scenes), `left_out`
    (images) and `unfinished_pairs`.
    """
    start, out, settings = time.monotonic(), Path(out), Settings.resolve(options)
    if time_budget_s is not None and not time_budget_s > 0:
        raise InputError(f"The time budget must be above 0 seconds, not {time_budget_s}")
    draft = draft_for(out, check_target)
    if features_only:
        if settings.matcher != "nearest":
            raise InputError("The benchmark matches an entry of features by nearest neighbours: leave out --matcher")
        settings = replace(settings, refine=False)
    else:
        require_degensac()
    scenes, budget, chain = scene_images(Path(data)), keypoint_budget(settings.max_keypoints), settings.chain()
    blank = blank_descriptor(chain) if features_only else None
    thresholds = {dataset: ESTIMATORS["degensac"].threshold_for(settings, dataset) for dataset, _ in scenes}
    config = make_config(chain, budget, thresholds, features_only, name, authors, email, description)
    report: dict[str, dict[str, Any]] = {"failed": {}, "left_out": {}, "unfinished_pairs": {}}
    sizes = [len(images) ** 2 for images in scenes.values()]

    with (
        site_of(settings) as site,
        scratch_folder() as folder,
        using_threads(settings.threads),
        opened_store(store) if store else nullcontext() as kept,
    ):
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        for scene, images in scenes.items():
            write_scene(folder.joinpath(*scene), list(images), {}, blank)
        packed, packing_s = pack(folder, draft)

        def attempt(task: tuple[int, tuple[str, str]]) -> Outcome:
            number, scene = task
            left_s = start + (time_budget_s or math.inf) - 2 * packing_s - time.monotonic()
            share = min(1, site.width * sizes[number] / sum(sizes[number:]))
            job = partial(solve_scene, scenes[scene], left_s, share, budget, thresholds[scene[0]], blank)
            try:
                return site.perform(job, scenes[scene].values(), kept)
            except WorkerLostError as error:
                return Outcome(failure=str(error))

        with closing(site.each(attempt, enumerate(scenes))) as outcomes:
            for done, (index, outcome) in enumerate(outcomes, 1):
                label = "/".join(scene := list(scenes)[index])
                report["left_out"] |= {f"{label}/{key}": cause for key, cause in outcome.unreadable.items()}
                report["unfinished_pairs"] |= {label: outcome.unfinished} if outcome.unfinished else {}
                if outcome.failure:
                    log.warning("%s stays empty: %s", label, outcome.failure)
                    report["failed"][label] = outcome.failure
                if outcome.files:
                    write_scene(folder.joinpath(*scene), list(scenes[scene]), outcome.files, blank)
                if done == len(scenes) or time.monotonic() - packed > 10 * packing_s:
                    packed, packing_s = pack(folder, draft)
    draft.replace(out)

    about = {"out": str(out), "scenes": len(scenes), "keypoint_budget": budget, "threshold_px": thresholds}
    return settings.record(chain) | about | report | {"seconds": round(time.monotonic() - start, 2)}


def solve_scene(
    images: dict[str, Path],
    left_s: float,
    share: float,
    budget: int,
    threshold_px: float,
    blank: np.ndarray | None,
    settings: Settings,
    store: Records | None,
) -> Outcome:
    outcome = Outcome()
    with opened_store(store) as opened:
        timed = TimedStore(opened, time.monotonic() + left_s)
        try:
            collection = extracted(images, settings.chain(), timed, settings.progress)
            outcome.unreadable = collection.unreadable
            if blank is not None:
                outcome.files = described(collection, blank.dtype)
            else:
                outcome.files, outcome.unfinished = matched(
                    collection, timed, share, budget, threshold_px, settings.seed
                )
        except Exception as error:  # Whatever it is, the other scenes still count.
            if lack_of_room(error):  # They would all fail too, and their blanks replace an earlier entry.
                raise
            outcome.failure = (
                f"Out of memory: {USE_LESS}" if lacks_memory(error) else str(error) or type(error).__name__
            )
    return outcome


def check_target(out: Path) -> None:
    if out.suffix.lower() != ".zip":
        raise InputError(f"An entry for IMC 2021 is a zip file: end {out} in .zip")
    if out.is_file() and zipfile.is_zipfile(out):
        with zipfile.ZipFile(out) as archive:
            if archive.comment == GENERATOR.encode():
                return
    if out.exists():
        raise InputError(f"{out} exists and is not an entry from oma_features: give another --out")


def blank_descriptor(chain: MatchingChain) -> np.ndarray:
    """A row of zeros in the widest type that the challenge's limit allows."""
    size = chain.extract(load_picture(np.zeros((64, 64), np.uint8))).descriptors.shape[1]
    if not MIN_DIMENSIONS <= size <= MAX_DESCRIPTOR_BYTES // 2:
        raise InputError(
            f"{chain.extractor.checkpoint.name} has descriptors of {size} numbers, and an entry of features needs "
            f"{MIN_DIMENSIONS} to {MAX_DESCRIPTOR_BYTES // 2}: leave out --features-only"
        )
    return np.zeros((1, size), np.float32 if 4 * size <= MAX_DESCRIPTOR_BYTES else np.float16)


def extracted(images: dict[str, Path], chain: MatchingChain, store: Records, progress: bool) -> Collection:
    photos, unreadable = [], {}
    for path in images.values():
        try:
            photos.append(read_photo(path.parent, path.name))
        except ImageError as error:
            unreadable[path.name] = str(error)
    return Collection(photos, unreadable, chain, store, progress)


def described(collection: Collection, dtype: np.dtype) -> Files:
    features = {photo.path.stem: collection.features(photo, 0) for photo in collection.photos}
    features = {key: each for key, each in features.items() if len(each)}
    return {
        "keypoints": {key: each.keypoints.numpy() for key, each in features.items()},
        "descriptors": {key: each.descriptors.numpy().astype(dtype) for key, each in features.items()},
        "scores": {key: each.scores.numpy() for key, each in features.items()},
    }


def matched(
    collection: Collection, store: TimedStore, share: float, budget: int, threshold_px: float, seed: int
) -> tuple[Files, int]:
    """The scene's files, made in a `share` of the time that is left, and how many pairs did not fit into it."""
    names = {photo.path.stem: photo.name for photo in collection.photos}
    keys, listed = list(names), (key.split("-") for key in pair_keys(list(names)))
    pairs = plan_pairs(collection, ListedPairs([(names[a], names[b]) for a, b in listed]))
    begun = time.monotonic()
    allowed = share * (store.deadline - begun)
    store.deadline = begun + MATCHING_SHARE * allowed

    def in_time(job: Callable[[Pair], Any], pairs: list[Pair], title: str) -> dict[Pair, Any]:
        done = {}

        def attempt(pair: Pair) -> None:
            with suppress(OutOfTimeError):
                done[pair] = job(pair)

        run_all(attempt, pairs, title, collection.progress)
        return {pair: done[pair] for pair in pairs if pair in done}

    blocks = sorted(pairs, key=lambda pair: (pair[0] // BLOCK, pair[1] // BLOCK))
    matches = in_time(collection.matches, blocks, "Matching")
    store.deadline = begun + allowed
    keypoints, indices = shared_keypoints(collection, matches, budget)

    def verify(pair: Pair) -> np.ndarray:
        xy0, xy1 = (keypoints[image][rows] for image, rows in zip(pair, indices[pair].T, strict=True))
        key = key_of("degensac", hashlib.sha256(np.r_[xy0, xy1].tobytes()).hexdigest(), DEGENSAC, threshold_px, seed)
        found = store.remember(key, lambda: {"inliers": degensac(xy0, xy1, threshold_px, seed)[1]})
        return indices[pair][found["inliers"]]

    # Pairs with many matches come first: they are the likeliest to score.
    inliers = in_time(verify, sorted(indices, key=lambda pair: -len(indices[pair])), "Verifying")
    files = {"keypoints": dict(zip(keys, keypoints, strict=True))}
    for file, found in (("matches_stereo", inliers), ("matches_multiview", indices)):
        files[file] = {f"{keys[i]}-{keys[j]}": rows.T for (i, j), rows in found.items() if len(rows)}
    return files, len(pairs) - len(inliers)


def write_scene(folder: Path, keys: list[str], files: Files, blank: np.ndarray | None) -> None:
    """Write every key of every file. Those that `files` lacks get an empty result."""
    layout: dict[str, tuple[list[str], np.ndarray]]
    if blank is None:
        nothing, pairs = np.empty((2, 0), np.int32), pair_keys(keys)
        layout = {"keypoints": (keys, np.empty((0, 2), np.float32))}
        layout |= {"matches_stereo": (pairs, nothing), "matches_multiview": (pairs, nothing)}
    else:  # The organisers' validator reads a first descriptor, so an empty image gets one that matches nothing.
        fillers = {"keypoints": np.zeros((1, 2), np.float32), "descriptors": blank, "scores": np.zeros(1, np.float32)}
        layout = {name: (keys, filler) for name, filler in fillers.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, (needed, filler) in layout.items():
        with open_to_write(folder / f"{name}.h5") as file:
            empty, found = file.create_dataset(None, data=filler), files.get(name, {})
            for key in needed:
                file[key] = found.get(key, empty)  # A link, which is far quicker than a dataset.


def pack(folder: Path, out: Path) -> tuple[float, float]:
    """Replace `out` by a zip of the folder. Returns the time after, and the seconds that it took."""
    start = time.monotonic()
    with atomic(out) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.comment = GENERATOR.encode()
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    return time.monotonic(), time.monotonic() - start
