"""The output folder of a reconstruction. New results are staged, and replace the old only once they are whole."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, exclusive

log = logging.getLogger(__name__)

GENERATOR = "oma_features"
FORMAT_VERSION = 1
RESULTS = ("summary.json", "sparse", "poses.json", "points.ply", "database.db")
REPORTS = ("report.html", "oma-report.html")  # The second serves where the user has a file of the first name.
WHOLE = "whole"  # Marks that all old results have been set aside, so that any in their place are new.


def check_output(out: Path) -> None:
    """Refuse a folder in which we would replace another program's results."""
    present = [name for name in RESULTS if (out / name).exists()]
    present = [name for name in present if not (out / name).is_dir() or any((out / name).iterdir())]
    if present and not is_ours(out / "summary.json"):
        raise InputError(f"{out} holds {', '.join(present)} that oma_features did not write: give another --out")
    report_path(out)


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


def input_folders(images: PathLike, masks: PathLike | None) -> dict[str, str | None]:
    """For summary.json, so that `oma export` finds the pictures."""
    return {"image_folder": str(Path(images).resolve()), "mask_folder": str(Path(masks).resolve()) if masks else None}


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Lock `out` and yield an empty folder. If the block succeeds, the results in it move to `out`."""
    staging, previous = out / ".staging", out / ".previous"
    if not previous.exists():
        check_output(out)
    with exclusive(out):
        roll_back(out, previous)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            if (staging / REPORTS[0]).exists() and (report := report_path(out)).name != REPORTS[0]:
                log.warning("%s is not ours, so it stays, and the report is %s", out / REPORTS[0], report)
                (staging / REPORTS[0]).rename(staging / report.name)
            for journal in ("database.db-wal", "database.db-shm"):  # SQLite would replay them into the new database.
                (out / journal).unlink(missing_ok=True)
            move_results(out, previous)
            (previous / WHOLE).touch()
            move_results(staging, out)
            previous.rename(staging / "replaced")
        finally:
            roll_back(out, previous)
            shutil.rmtree(staging, ignore_errors=True)


def move_results(source: Path, target: Path) -> None:
    """Other things in `sparse/` than numbered models are the user's, and stay."""
    models = [path for path in source.glob("sparse/*") if path.name.isdigit()]
    reports = filter(is_our_report, (source / name for name in REPORTS))
    (target / "sparse").mkdir(parents=True, exist_ok=True)
    for path in [*(source / name for name in RESULTS if name != "sparse"), *models, *reports]:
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
