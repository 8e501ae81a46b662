"""The output folder of a reconstruction. New results are staged, and replace the old only once they are whole."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oma_features.core.errors import InputError
from oma_features.core.files import GENERATOR, PathLike, exclusive, sha256, walk, write_json

if TYPE_CHECKING:
    from oma_features.colmap.results import Pose

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESULTS = ("summary.json", "sparse", "poses.json", "points.ply", "database.db")
EXTRAS = ("images", "masks", "preview.png", "keyframes.safetensors", "mesh.ply")  # Of a scan.
REPORTS = ("report.html", "oma-report.html")  # The second serves where the user has a file of the first name.
WHOLE = "whole"  # Marks that all old results have been set aside, so that any in their place are new.


@dataclass
class Stopwatch:
    seconds: dict[str, float] = field(default_factory=dict)
    last: float = field(default_factory=time.perf_counter)

    def lap(self, stage: str) -> None:
        start, self.last = self.last, time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0) + self.last - start

    def record(self) -> dict[str, float]:
        return {stage: round(s, 3) for stage, s in (self.seconds | {"total": sum(self.seconds.values())}).items()}


def pose_records(poses: Mapping[str, "Pose"]) -> dict[str, Any]:
    return {
        name: vars(pose)
        | {"cam_from_world": pose.cam_from_world.tolist(), "K": pose.K.tolist(), "time_s": None, "measured": True}
        for name, pose in poses.items()
    }


def check_output(out: Path, extras: Sequence[str] = ()) -> None:
    """Refuse a folder in which we would replace another program's results, or ours that the user has changed."""
    summary = summary_in(out)
    others = [name for name in (*RESULTS, *extras) if not summary or name not in (*RESULTS, *summary.get("files", ()))]
    present = [name for name in others if (out / name).exists()]
    present = [name for name in present if not (out / name).is_dir() or any((out / name).iterdir())]
    if kept := [name for name in present if name in summary.get("earlier_files", ())]:
        raise InputError(f"{out / kept[0]} may be the last run's input: move it away, or give another --out")
    if present:
        raise InputError(f"{out} holds {', '.join(present)} that oma_features did not write: give another --out")
    for name, digest in summary.get("files", {}).items():
        replaced = name in extras or not (out / name).is_dir()
        if replaced and (out / name).exists() and digest_of(out / name) != digest:
            keep = f"give --masks {out / name} to use them, " * (name == "masks")
            raise InputError(
                f"{out / name} was changed since the last run wrote it: {keep}move it away, or give another --out"
            )
    report_path(out)


def digest_of(path: Path) -> str:
    """Of a file, or of the names and content of a folder's files."""
    files = sorted(parent / name for parent, _, names in walk(path) for name in names) if path.is_dir() else [path]
    return hashlib.sha256(json.dumps([(str(f.relative_to(path)), sha256(f)) for f in files]).encode()).hexdigest()


def report_path(out: Path) -> Path:
    """Where the report is, or will be."""
    for path in (out / name for name in REPORTS):
        if is_our_report(path) or not path.exists():
            return path
    raise InputError(f"{out} holds {' and '.join(REPORTS)} that oma_features did not write: move one away")


def is_our_report(path: Path) -> bool:
    return path.is_file() and f'<meta name="generator" content="{GENERATOR}">'.encode() in path.read_bytes()[:200]


def is_ours(path: Path) -> bool:
    """Whether this is a JSON file that oma_features wrote."""
    try:
        return bool(json.loads(path.read_bytes())["generator"] == GENERATOR)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def summary_in(folder: Path) -> dict[str, Any]:
    """Empty if there is none of ours."""
    return json.loads((folder / "summary.json").read_bytes()) if is_ours(folder / "summary.json") else {}


def input_folders(images: PathLike, masks: PathLike | None) -> dict[str, str | None]:
    """For summary.json, so that `oma export` finds the pictures."""
    return {"image_folder": str(Path(images).resolve()), "mask_folder": str(Path(masks).resolve()) if masks else None}


@contextmanager
def staged(out: Path, extras: Sequence[str] = ()) -> Iterator[Path]:
    """Lock `out` and yield an empty folder. If the block succeeds, the results in it move to `out`.

    `extras` are those of `EXTRAS` that the job will write, and will list under "files" in its summary.
    """
    staging, previous = out / ".staging", out / ".previous"
    if not previous.exists():
        check_output(out, extras)
    with exclusive(out):
        shutil.rmtree(staging, ignore_errors=True)
        roll_back(out, previous)
        check_output(out, extras)
        staging.mkdir()
        try:
            yield staging
            if (staging / REPORTS[0]).exists() and (report := report_path(out)).name != REPORTS[0]:
                log.warning("%s is not ours, so it stays, and the report is %s", out / REPORTS[0], report)
                (staging / REPORTS[0]).rename(staging / report.name)
            for journal in ("database.db-wal", "database.db-shm"):  # SQLite would replay them into the new database.
                (out / journal).unlink(missing_ok=True)
            spared = {"images", "masks"} - {*extras}  # They may be this job's input.
            note_earlier_files(out, staging, spared)
            move_results(out, previous, spared)
            (previous / WHOLE).touch()
            move_results(staging, out)
            previous.rename(staging / "replaced")
        finally:
            shutil.rmtree(staging, ignore_errors=True)  # First, since rolling back needs some room.
            roll_back(out, previous)


def note_earlier_files(out: Path, staging: Path, spared: Collection[str]) -> None:
    """Frames and masks that outlive their summary would be taken for the user's photos.

    They are not listed under "files", which `roll_back` would remove with an unfinished result.
    """
    old = summary_in(out)
    listed = {*old.get("files", ()), *old.get("earlier_files", ())}
    if names := sorted(name for name in spared if name in listed and (out / name).exists()):
        write_json(staging / "summary.json", summary_in(staging) | {"earlier_files": names})


def move_results(source: Path, target: Path, spared: Collection[str] = ()) -> None:
    """Other things in `sparse/` than numbered models are the user's, and stay."""
    models = [path for path in source.glob("sparse/*") if path.name.isdigit()]
    reports = filter(is_our_report, (source / name for name in REPORTS))
    listed = (summary_in(source) or summary_in(target)).get("files", ())
    names = [name for name in (*RESULTS, *EXTRAS) if name in (*RESULTS, *listed) and name not in ("sparse", *spared)]
    (target / "sparse").mkdir(parents=True, exist_ok=True)
    for path in [*(source / name for name in names), *models, *reports]:
        if path.exists():
            path.rename(target / path.relative_to(source))


def roll_back(out: Path, previous: Path) -> None:
    """Undo a replacement that was interrupted, in this run or a killed one."""
    if not previous.exists():
        return
    if (previous / WHOLE).exists():
        move_results(out, previous / "unfinished")
        (previous / WHOLE).unlink()
    move_results(previous, out)
    shutil.rmtree(previous)
