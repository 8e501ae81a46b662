"""Whole commands, each in a process of its own: their start-up, and their memory on every photo set."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import score
from speed import race

import oma_features as oma

Row = dict[str, object]
# The kernel's own count for a child includes what its parent held.
MEASURED = """
import atexit, pathlib
from oma_features.cli.app import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
main()
"""


@dataclass
class Commands:
    data: Path
    threads: int

    def tables(self) -> dict[str, dict[str, Callable[[], Row]]]:
        sets = [*sorted(self.data.glob("scenes/*/truth")), *sorted(self.data.glob("objects/*/truth"))]
        return {
            "sets": {truth.parent.name: partial(self.whole, truth.parent) for truth in sets},
            "start-up": {
                f"`{job}`": partial(self.start_up, job) for job in ("oma match", "oma reconstruct", "oma.match")
            },
        }

    def whole(self, folder: Path) -> Row:
        with TemporaryDirectory() as out:
            options = "--out", out, "--intrinsics", folder / "truth", "--threads", self.threads
            seconds, peak = measured("reconstruct", folder / "images", *options)
            scores = score.score(Path(out, "sparse/0"), folder / "truth")
        return {
            "Posed": f"{scores['posed']} of {scores['images']}",
            "AUC@5": f"{scores['auc5']:.1f}",
            "Seconds": f"{seconds:.1f}",
            "Peak memory, GB": f"{peak:.2f}",
        }

    def start_up(self, job: str) -> Row:
        with TemporaryDirectory() as work:
            images = Path(mkdtemp(dir=work))
            for path in sorted((self.data / "scenes/tum-office/images").iterdir())[:4]:
                (images / path.name).symlink_to(path)
            pair, command = sorted(images.iterdir())[:2], partial(python, "-m", "oma_features")
            cold, warm = {
                "oma match": (partial(command, "match", *pair), partial(oma.match, *pair)),
                "oma reconstruct": (
                    lambda: command("reconstruct", images, "--out", mkdtemp(dir=work)),
                    lambda: oma.reconstruct(images, mkdtemp(dir=work), progress=False),
                ),
                "oma.match": (
                    partial(python, "-c", "import sys, oma_features as oma; oma.match(*sys.argv[1:])", *pair),
                    partial(oma.match, *pair),
                ),
            }[job]
            whole, work_alone, torch = race(cold, warm, partial(python, "-c", "import torch")) / 1000
        return {
            "New process, s": f"{whole:.2f}",
            "The work alone, s": f"{work_alone:.2f}",
            "Importing torch, s": f"{torch:.2f}",
            "The rest, s": f"**{whole - work_alone - torch:.2f}**",
        }


def measured(*arguments: object) -> tuple[float, float]:
    """An `oma` command's seconds, and its peak memory in GB."""
    start, status = time.perf_counter(), python("-c", MEASURED, *arguments)
    return time.perf_counter() - start, peak_gb(status)


def peak_gb(status: str) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e6


def python(*arguments: object, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
