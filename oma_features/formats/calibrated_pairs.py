"""Pairs with intrinsics and a true relative pose: the lists of MegaDepth-1500 and ScanNet-1500."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import read_text
from oma_features.formats.pair_lists import NAME, SEPARATORS
from oma_features.geometry.poses import checked_pose, relative_pose
from oma_features.geometry.two_view import camera_matrix

LISTS = ("pairs_calibrated.txt", "*pairs_with_gt.txt", "views.txt")
PAIR_ROW = "two image names, K0 and K1 (9 numbers each), and cam1_from_cam0 (R and t, or a 4×4 matrix)"
VIEW_ROW = "an image name, R (9 numbers), t (3), PINHOLE or SIMPLE_PINHOLE, the width, the height and the parameters"


@dataclass(frozen=True, eq=False)
class CalibratedPair:
    names: tuple[str, str]
    K0: np.ndarray
    K1: np.ndarray
    cam1_from_cam0: np.ndarray  # (3, 4)


def find_list(data: Path) -> Path | None:
    """`data` if it is a file, or else the list in it."""
    found = [data] if data.is_file() else next(filter(None, (sorted(data.glob(pattern)) for pattern in LISTS)), [])
    if found[1:]:
        raise InputError(f"{data} holds the lists {', '.join(path.name for path in found)}: give one of them")
    return found[0] if found else None


def read_calibrated_pairs(path: Path) -> list[CalibratedPair]:
    """Read glue-factory's `pairs_calibrated.txt` or `views.txt` with `pairs.txt`, or SuperGlue's `*_with_gt.txt`."""
    if path.suffix == ".npz":
        raise InputError(f"{path} is no text: give a list such as pairs_calibrated.txt, whose rows hold {PAIR_ROW}")
    if path.name in ("views.txt", "pairs.txt") and path.with_name("views.txt").exists():
        return list(pairs_of_views(path.with_name("views.txt"), path.with_name("pairs.txt")))
    pairs = []
    for place, names, fields in rows(path, 2, PAIR_ROW):
        if len(fields) not in (30, 34, 36):
            raise InputError(f"{place}: expected {PAIR_ROW}, but {len(fields)} numbers follow the names")
        # SuperGlue's lists begin with a hint on how to turn each image, which the pipeline finds for itself.
        K0, K1, pose = np.split(numbers(fields[-34:], place), [9, 18])
        pose = pose.reshape(4, 4)[:3] if len(pose) == 16 else np.column_stack([pose[:9].reshape(3, 3), pose[9:]])
        cameras = camera_matrix(K0, f"{place}: K0"), camera_matrix(K1, f"{place}: K1")
        pairs.append(CalibratedPair((names[0], names[1]), *cameras, checked_pose(pose, place)))
    return pairs


def pairs_of_views(views: Path, pairs: Path) -> Iterator[CalibratedPair]:
    cameras, poses = {}, {}
    for place, (name,), fields in rows(views, 1, VIEW_ROW):
        if (" ".join(fields[12:13]).upper(), len(fields)) not in (("PINHOLE", 19), ("SIMPLE_PINHOLE", 18)):
            raise InputError(f"{place}: expected {VIEW_ROW}")
        pose, (*focals, cx, cy) = numbers(fields[:12], place), numbers(fields[15:], place)
        poses[name] = checked_pose(np.column_stack([pose[:9].reshape(3, 3), pose[9:]]), place)
        K = [focals[0], 0, cx - 0.5, 0, focals[-1], cy - 0.5, 0, 0, 1]  # From COLMAP's pixel frame.
        cameras[name] = camera_matrix(K, f"{place}: the camera")
    for place, (a, b), _ in rows(pairs, 2, "two image names"):
        if missing := {a, b} - poses.keys():
            raise InputError(f"{place}: {min(missing)} is not in {views}")
        yield CalibratedPair((a, b), cameras[a], cameras[b], relative_pose(poses[a], poses[b]))


def rows(path: Path, count: int, expected: str) -> list[tuple[str, list[str], list[str]]]:
    """Each row's place, its `count` names and its further fields. Titles, comments and blank rows are passed over."""
    found: list[tuple[str, list[str], list[str]]] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        names = list(NAME.finditer(line))
        if line.lstrip().startswith("#") or not re.search(f"[^{SEPARATORS}]", line) or not (names or found):
            continue
        if len(names) != count:
            raise InputError(f"{path}, line {number}: expected {expected}, not {line[:80]!r}")
        # Inside quotes, or beside a spreadsheet's other separators, a comma is a decimal mark.
        rest = re.sub(r'"([-+]?\d+),(\d[\deE+-]*)"', r"\1.\2", line[names[-1].end() :])
        fields = re.findall(f"[^{SEPARATORS}]+", rest.replace(",", ".") if re.search(r"\d[;\t|]", rest) else rest)
        found.append((f"{path}, line {number}", [name[0].replace("\\", "/") for name in names], fields))
    if not found:
        raise InputError(f"{path} lists nothing: each row needs {expected}")
    return found


def numbers(fields: list[str], place: str) -> np.ndarray:
    try:
        return np.array(fields, float)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error
