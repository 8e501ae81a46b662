"""Keypoints, descriptors and matches against true homographies."""

import time
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from scipy.spatial import KDTree

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.photos import read_photo
from oma_features.core.types import Size
from oma_features.evaluation.keypoints import detected
from oma_features.evaluation.scenes import ListedPairs, name_of, planned
from oma_features.evaluation.scores import areas_under_curve, summarise
from oma_features.formats.sequences import ImageSequence, read_sequences
from oma_features.geometry.two_view import estimate, transformed
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import for_scenes
from oma_features.sfm.collection import Collection, Pair, Records
from oma_features.zoo.matchers import ImageMatcher

CORRECT_PX = 3.0
LIMITS_PX = (1, 3, 5)
RANSAC: dict[str, Any] = {"threshold_px": 3.0, "min_inliers": 4, "min_rounds": 500, "rounds": 5000}
SUBSETS = {"illumination": "i_", "viewpoint": "v_"}
# The largest images of HPatches, which published results leave out.
LARGE = {"i_contruction", "i_crownnight", "i_dc", "i_pencils", "i_whitebuilding"}
LARGE |= {"v_artisans", "v_astronautis", "v_talent"}


def evaluate_homography(
    data: PathLike, *, all_sequences: bool = False, store: PathLike | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """Score the first image of each sequence against the others. A pair without a homography counts as wrong.

    `data` is a sequence of HPatches or the Oxford set, or a folder of them. Distances are in working pixels, after
    shrinking to `max_size`. `all_sequences` keeps the eight large sequences of HPatches. `store` is a file in which
    features and matches are kept for later calls.
    """
    start, settings, found = time.perf_counter(), Settings.resolve(options), read_sequences(Path(data))
    left_out = [] if all_sequences else [each.folder.name for each in found if each.folder.name in LARGE]
    if len(left_out) == len(found):
        raise InputError(f"{data} holds only sequences that are left out for their size: give --all-sequences")
    sequences = [each for each in found if each.folder.name not in left_out]
    by_sequence, records = zip(*for_scenes(measure_sequence, sequences, images_of, settings, store), strict=True)
    rows = [row for each in by_sequence for row in each]
    names = [name_of(sequence.folder) for sequence in sequences for _ in sequence.homographies]

    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    errors, matches = columns.pop("corner_error"), columns.pop("matches")
    columns |= {f"accuracy{limit}": 100.0 * (errors <= limit) for limit in LIMITS_PX}
    columns |= areas_under_curve(errors, LIMITS_PX)

    def summary(prefix: str) -> dict[str, Any]:
        kept = [i for i, name in enumerate(names) if name.startswith(prefix)]
        samples = {name: values[kept] for name, values in columns.items()}
        return summarise(samples, [names[i] for i in kept], seed=settings.seed, digits=3)

    subsets = {kind: prefix for kind, prefix in SUBSETS.items() if any(name.startswith(prefix) for name in names)}
    return {
        **records[0],
        "protocol": {"estimator": "PoseLib homography", **RANSAC, "correct_px": CORRECT_PX, "left_out": left_out},
        "sequences": len(set(names)),
        "pairs": len(rows),
        **summary(""),
        **{kind: summary(prefix) for kind, prefix in subsets.items()},
        "mean_matches": round(float(matches.mean()), 1),
        "seconds": round(time.perf_counter() - start, 2),
    }


def images_of(sequence: ImageSequence) -> list[Path]:
    return [sequence.folder / name for name in (sequence.first, *sequence.homographies)]


def measure_sequence(
    sequence: ImageSequence, settings: Settings, store: Records | None
) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """A row for each pair, and how they were made."""
    photos = [read_photo(sequence.folder, name) for name in (sequence.first, *sequence.homographies)]
    chooser = ListedPairs([(sequence.first, name) for name in sequence.homographies])
    seed = settings.seed
    with planned(photos, chooser, settings, store) as (collection, pairs):

        def measure(here: Collection, pair: Pair) -> dict[str, float]:
            return measure_pair(here, pair, sequence.homographies[photos[pair[1]].name], seed)

        return list(collection.for_pairs(measure, pairs).values()), settings.record(collection.chain)


def measure_pair(collection: Collection, pair: Pair, H: np.ndarray, seed: int) -> dict[str, float]:
    pictures = [collection.picture(collection.photos[i], 0) for i in pair]
    size0, size1 = ((picture.pixels.shape[1], picture.pixels.shape[0]) for picture in pictures)
    to_image0, to_image1 = (np.block([[np.diag(p.zoom), (p.zoom[:, None] - 1) / 2], [0, 0, 1]]) for p in pictures)
    H = np.linalg.inv(to_image1) @ H @ to_image0

    (xy0, features0), (xy1, features1) = (detected(collection, i) for i in pair)
    xy = pictures[0].to_working(xy0), pictures[1].to_working(xy1)
    measures = measure_keypoints(*xy, (features0.descriptors @ features1.descriptors.T).numpy(), H, size0, size1)
    if isinstance(collection.chain.matcher, ImageMatcher):  # It never sees the extractor's keypoints.
        measures = dict.fromkeys(measures, np.nan)

    matches = collection.matches(pair)
    ends = pictures[0].to_working(matches.keypoints0.numpy()), pictures[1].to_working(matches.keypoints1.numpy())
    found = estimate("homography", ends[0].astype(float), ends[1].astype(float), None, seed=seed, **RANSAC)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * (np.array(size0) - 1)
    error = (
        np.inf
        if found.H is None
        else np.linalg.norm(transformed(corners, found.H) - transformed(corners, H), axis=1).mean()
    )
    return measures | {"corner_error": float(np.nan_to_num(error, nan=np.inf)), "matches": len(matches)}


def measure_keypoints(
    xy0: np.ndarray, xy1: np.ndarray, similarity: np.ndarray, H: np.ndarray, size0: Size, size1: Size
) -> dict[str, float]:
    """Repeatability, localisation error and matching score, of the keypoints that both images can see."""
    if not similarity.size:
        return {"repeatability": 0.0, "localisation_error_px": np.nan, "matching_score": 0.0}
    warped0, warped1 = transformed(xy0, H), transformed(xy1, np.linalg.inv(H))
    seen0, seen1 = (
        ((xy >= 0) & (xy <= np.array(size) - 1)).all(1) for xy, size in ((warped0, size1), (warped1, size0))
    )
    shared = warped0[seen0], xy1[seen1]
    gaps = np.concatenate([KDTree(shared[1]).query(shared[0])[0], KDTree(shared[0]).query(shared[1])[0]])
    repeated = gaps[gaps <= CORRECT_PX]
    misses = (warped0 - xy1[similarity.argmax(1)])[seen0], (warped1 - xy0[similarity.argmax(0)])[seen1]
    shares = [np.sum(np.linalg.norm(miss, axis=1) < CORRECT_PX) / max(len(miss), 1) for miss in misses]
    return {
        "repeatability": 100 * len(repeated) / max(len(gaps), 1),
        "localisation_error_px": float(repeated.mean()) if len(repeated) else np.nan,
        "matching_score": 100 * float(np.mean(shares)),
    }
