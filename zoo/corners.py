"""Every feature on a small and a large input, beside its peer, each in a process of its own."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import torch
from commands import measured, peak_gb, python
from corner_cases import Cases
from corner_inputs import Inputs

Row = dict[str, object]
ENOUGH_S = 3.0  # Both calls are repeated until they have taken this long in all.
MAIN_PATH = "`lanet.oma-small`", "`nearest`", "`match`", "`dense`", "`match_folder`"
# What oneDNN, torch, MKL, Numba, NumPy and OpenCV would find on a laptop from before AVX-512.
OLD_LAPTOP = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_CPU_DISABLE": "AVX512_SKX",
}


@dataclass
class Corners:
    data: Path
    work: Path  # The inputs are kept here.
    weights: Path
    threads: int

    def tables(self) -> dict[str, dict[str, Callable[[], Row]]]:
        names = self.cases().all()
        return {
            "corners": {
                f"{name}, {size}": partial(self.apart, name, size, {}) for name in names for size in ("small", "large")
            },
            "corners-avx2": {f"{name}, small": partial(self.apart, name, "small", OLD_LAPTOP) for name in names}
            | {f"{name}, large": partial(self.apart, name, "large", OLD_LAPTOP) for name in MAIN_PATH},
        }

    def cases(self) -> Cases:
        return Cases(Inputs(self.data, self.work, self.weights))

    def apart(self, name: str, size: str, environment: dict[str, str]) -> Row:
        (scratch := self.work / "scratch").mkdir(parents=True, exist_ok=True)
        next(self.cases().all()[name](size == "large"))  # Makes the inputs.
        environment = environment | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(self.threads)}
        try:
            printed = python(__file__, self.data, self.work, self.weights, name, size, **environment)
            return json.loads(printed.splitlines()[-1])
        finally:
            shutil.rmtree(scratch)

    @torch.no_grad()
    def row(self, name: str, size: str) -> Row:
        ours = next(case := self.cases().all()[name](size == "large"))
        first, peak = seconds(ours.call), peak_gb(Path("/proc/self/status").read_text())
        plain = "ONEDNN_MAX_CPU_ISA" in os.environ
        command = "" if plain or ours.command is None else f"{measured(*ours.command())[0]:.1f}"
        later, theirs = in_turns(ours.call, (peer := next(case)).call)
        timings = {"Ours, ms": shown(later), "Peer, ms": shown(theirs), "Speed": f"**{theirs / later:.2f}×**"}
        if plain:
            return timings
        given = {"Input": ours.label, "Peer": peer.label}
        return given | timings | {"First call, s": f"{first:.2f}", "Command, s": command, "Peak GB": f"{peak:.2f}"}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(ours: Callable[[], object], theirs: Callable[[], object]) -> np.ndarray:
    """The least seconds of each. A slow peer runs once: what its first call sets up is then of no account."""
    times = [(seconds(ours), seconds(theirs))]
    while np.sum(times) < ENOUGH_S and len(times) < 30:
        times.append((seconds(ours), seconds(theirs)))
    return np.min(times, 0)


def shown(time_s: float) -> str:
    return f"{1000 * time_s:.{int(time_s < 0.1)}f}"


if __name__ == "__main__":
    cv2.setNumThreads(torch.get_num_threads())
    pycolmap.logging.minloglevel = 3
    print(json.dumps(Corners(*map(Path, sys.argv[1:4]), torch.get_num_threads()).row(*sys.argv[4:])))
