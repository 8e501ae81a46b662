"""Checking an entry for IMC 2021: all that the organisers' validator checks, on every array, and the values too."""

import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from pathlib import Path

import h5py
import numpy as np

from oma_features.core.decoding import opened, upright_size
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import PathLike
from oma_features.evaluation.imc.configuration import CONFIG, TASKS, method_problems, parse_config
from oma_features.evaluation.imc.layout import BUDGETS, TEST_SCENES, scene_images

MIN_DIMENSIONS, MAX_DIMENSIONS, MAX_DESCRIPTOR_BYTES = 64, 2048, 512
PER_KEYPOINT = ("descriptors.h5", "scores.h5", "scales.h5", "orientations.h5")
MATCH_FILES = ({"matches.h5"}, *({"matches_multiview.h5", f"matches_stereo{end}.h5"} for end in ("", "_0")))
KNOWN = {"keypoints.h5", *PER_KEYPOINT}.union(*MATCH_FILES)
UNREADABLE = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError, ValueError, TypeError)

Arrays = dict[str, np.ndarray]


def pair_keys(keys: Iterable[str]) -> list[str]:
    return [f"{b}-{a}" for a, b in combinations(sorted(keys), 2)]


def check_entry(path: PathLike, data: PathLike | None = None) -> list[str]:
    """The problems of the zip, one a line; none if it is fit to send.

    With `data`, the folder that it was made from, the scenes, the image keys and the keypoints' places are checked
    against the images. Every test scene of a data set is needed, unless `data` holds none of them.
    """
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file: give the zip of an entry")
    given = None if data is None else scene_images(Path(data))
    if not zipfile.is_zipfile(path):
        return [f"{path} is not a zip file"]
    try:
        with zipfile.ZipFile(path) as archive:
            return list(archive_problems(archive, given))
    except zipfile.BadZipFile as error:
        return [f"{path} is damaged: {error}"]


def archive_problems(archive: zipfile.ZipFile, given: dict[tuple[str, str], dict[str, Path]] | None) -> Iterator[str]:
    scenes = defaultdict(list)
    for name in archive.namelist():
        *folders, file = name.split("/")
        if len(folders) == 2 and folders[0] in TEST_SCENES and file in KNOWN:
            scenes[folders[0], folders[1]].append(file)
        elif file and name != CONFIG and "__MACOSX" not in folders and file != ".DS_Store":
            yield f"{name} has no place in an entry: expected {CONFIG} and DATASET/SCENE/keypoints.h5 and so on"
    try:
        methods = parse_config(archive.read(CONFIG))
    except UNREADABLE as error:
        yield f"{CONFIG} is missing from the top of the zip, or is not JSON: {error}"
        return
    if not isinstance(methods, list) or not methods:
        yield f"{CONFIG} must hold a list with a method"
        return
    if wrong := [f"{CONFIG}: {problem}" for method in methods for problem in method_problems(method)]:
        yield from wrong
        return

    budget = min(method["config_common"]["num_keypoints"] for method in methods)
    custom = defaultdict(set)
    for method, key in ((method, key) for method in methods for key in TASKS if key in method):
        custom[TASKS[key][0]].add(method[key]["use_custom_matches"])
    for dataset in sorted({dataset for dataset, _ in scenes} - custom.keys()):
        yield f"{CONFIG} has no task for {dataset}, whose files are in the entry"
    for dataset in list(custom):
        needed = {scene for each, scene in given or () if each == dataset}
        if not needed or needed & set(TEST_SCENES[dataset]):
            needed |= set(TEST_SCENES[dataset])
        if missing := sorted(scene for scene in needed if (dataset, scene) not in scenes):
            yield f"{dataset} lacks the scenes {', '.join(missing)}"
    for scene, names in scenes.items():
        place, files = "/".join(scene), {}
        if given is not None and scene not in given:
            yield f"{place} is not in the data"
        try:
            for name in names:
                files[name] = read_arrays(archive.read(f"{place}/{name}"))
        except UNREADABLE as error:
            yield f"{place}/{name} is not an HDF5 file of arrays: {error}"
            continue
        images, limit = (given or {}).get(scene), budget if budget > 0 else BUDGETS[-1]
        yield from (f"{place}: {problem}" for problem in scene_problems(files, images, limit, custom[scene[0]]))


def read_arrays(content: bytes) -> Arrays:
    with h5py.File(io.BytesIO(content)) as file:
        return {key: np.asarray(file[key][()]) for key in file}


def scene_problems(
    files: dict[str, Arrays], images: dict[str, Path] | None, budget: int, custom: set[bool]
) -> Iterator[str]:
    """`custom` holds, for the scene's tasks, whether they use the entry's own matches."""
    if not (keypoints := files.get("keypoints.h5")):
        yield "keypoints.h5 is missing or empty"
        return
    matching = {name for name in files if name.startswith("matches")}
    if (matching or True in custom) and matching not in MATCH_FILES:
        yield "custom matches need matches.h5 alone, or matches_stereo.h5 with matches_multiview.h5"
    if "descriptors.h5" not in files and (False in custom or not matching):
        yield "descriptors.h5 is missing, and the benchmark's matcher needs it"

    def of_keypoints(key: str, xy: np.ndarray) -> str | None:
        if "-" in key:
            return "has a hyphen, which joins the keys of a pair"
        if xy.ndim != 2 or xy.shape[1] != 2 or not finite(xy):
            return f"must be finite numbers (N, 2), not {xy.dtype} {xy.shape}"
        if len(xy) > budget:
            return f"has {len(xy)} keypoints, over the budget of {budget}"
        size = size_of(images[key]) if images else np.inf
        return "has keypoints outside the image" if ((xy < -1) | (xy > size)).any() else None

    if wrong := list(file_problems("keypoints.h5", keypoints, images or keypoints, of_keypoints)):
        yield from wrong  # The other files are judged against this one.
        return

    def of_values(key: str, values: np.ndarray) -> str | None:
        fits = values.shape in ((len(keypoints[key]),), (len(keypoints[key]), 1)) and finite(values)
        return None if fits else f"must be {len(keypoints[key])} finite numbers, not {values.dtype} {values.shape}"

    def of_descriptors(key: str, rows: np.ndarray) -> str | None:
        first = next(iter(files["descriptors.h5"].values()))
        if rows.ndim != 2 or len(rows) != len(keypoints[key]) or not finite(rows):
            return f"must be finite numbers ({len(keypoints[key])}, D), not {rows.dtype} {rows.shape}"
        if (rows.shape[1:], rows.dtype) != (first.shape[1:], first.dtype):
            return "differs in length or type from the first image's"
        if not MIN_DIMENSIONS <= rows.shape[1] <= MAX_DIMENSIONS:
            return f"has {rows.shape[1]} numbers a row, not {MIN_DIMENSIONS} to {MAX_DIMENSIONS}"
        if rows.shape[1] * rows.itemsize > MAX_DESCRIPTOR_BYTES and not matching:
            return f"has rows of over {MAX_DESCRIPTOR_BYTES} bytes, which need custom matches"
        return "is empty, which stops the organisers' validator" if rows is first and not len(rows) else None

    def of_matches(key: str, rows: np.ndarray) -> str | None:
        if rows.ndim != 2 or len(rows) != 2 or (rows.size and rows.dtype.kind not in "iu"):
            return f"must be integers (2, M), not {rows.dtype} {rows.shape}"
        counts = np.array([[len(keypoints[image])] for image in key.split("-")])
        return "points outside the keypoints" if rows.size and ((rows < 0) | (rows >= counts)).any() else None

    for name in sorted(files.keys() - {"keypoints.h5"}):
        if name in matching:
            yield from file_problems(name, files[name], pair_keys(keypoints), of_matches)
        else:
            yield from file_problems(
                name, files[name], keypoints, of_descriptors if name == PER_KEYPOINT[0] else of_values
            )


def file_problems(
    name: str, arrays: Arrays, keys: Iterable[str], judge: Callable[[str, np.ndarray], str | None]
) -> Iterator[str]:
    """The first of each kind, and how many there are."""
    wanted = set(keys)
    missing, surplus = sorted(wanted - arrays.keys()), sorted(arrays.keys() - wanted)
    hint = ": a pair's key is A-B with A > B" if name.startswith("matches") else ""
    if missing:
        yield f"{name} lacks {len(missing)} keys, such as {missing[0]}{hint}"
    if surplus:
        yield f"{name} has {len(surplus)} keys too many, such as {surplus[0]}{hint}"
    if wrong := [f"{key} {fault}" for key, each in arrays.items() if key in wanted and (fault := judge(key, each))]:
        yield f"in {name}, {wrong[0]}" + (f" ({len(wrong) - 1} more keys are wrong)" if wrong[1:] else "")


def finite(values: np.ndarray) -> bool:
    return values.dtype.kind in "fiu" and bool(np.isfinite(values).all())


def size_of(image: Path) -> np.ndarray:
    try:
        with opened(image) as file:
            return np.array(upright_size(file))
    except ImageError:  # The entry is not at fault.
        return np.full(2, np.inf)
