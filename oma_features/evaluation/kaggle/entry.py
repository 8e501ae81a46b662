"""Writing an entry. It is complete and legal before any work starts, and is replaced as answers come in."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from oma_features.core.devices import find_device
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, scratch_folder
from oma_features.evaluation.drafts import draft_for
from oma_features.evaluation.kaggle.layouts import LABELS, SAMPLE, Sample, read_samples
from oma_features.evaluation.kaggle.schedule import share_time, solve_in_time
from oma_features.evaluation.kaggle.solving import Solution, solve_folder, solve_pairs
from oma_features.evaluation.kaggle.tables import write_table
from oma_features.evaluation.kaggle.years import OUTLIERS, Year, read_entry
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import opened_store, site_of
from oma_features.sfm.collection import Records
from oma_features.sfm.mapping import MAPPERS
from oma_features.sfm.pairs import METHODS
from oma_features.sfm.store import STORE

log = logging.getLogger(__name__)

USED_SHARE, RESERVE_S = 0.98, 1.0  # The rest of the time budget is for stopping the worker and writing the file.


@dataclass
class Entry:
    year: Year
    samples: list[Sample]
    answers: dict[int, np.ndarray] = field(default_factory=dict)
    clusters: dict[int, int] = field(default_factory=dict)

    def take(self, rows: list[int], solution: Solution) -> None:
        """Pairs stand alone. A folder's poses share a frame, so of two solutions the fuller replaces the other."""
        if self.year.number > 2022:
            if len(solution.answers) < sum(row in self.answers for row in rows):
                return
            for row in rows:
                self.answers.pop(row, None)
                self.clusters.pop(row, None)
        self.answers |= {row: answer for row, answer in solution.answers.items() if np.isfinite(answer).all()}
        self.clusters |= solution.clusters

    def write(self, path: Path) -> None:
        def cells(row: int, sample: Sample) -> dict[str, str]:
            scene = f"cluster{self.clusters[row]}" if row in self.clusters else OUTLIERS
            found = {"scene": scene} if self.year.number == 2025 else {}
            return sample.labels | found | self.year.cells(self.answers.get(row, self.year.blank))

        write_table(path, self.year.columns, (cells(*each) for each in enumerate(self.samples)))

    def counts(self, rows: list[int]) -> dict[str, Any]:
        counts = {"rows": len(rows), "answered": sum(row in self.answers for row in rows)}
        sizes = np.bincount([self.clusters[row] for row in rows if row in self.clusters]).tolist()
        return counts | ({"clusters": sizes, "outliers": len(rows) - sum(sizes)} if self.year.number == 2025 else {})


def write_entry(
    year: Year,
    data: PathLike,
    out: PathLike,
    *,
    split: str = "test",
    time_budget_s: float | None = None,
    pairs: str = "auto",
    mapper: str = "auto",
    store: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Write a year's entry for the competition's folder `data`, within `time_budget_s` seconds. Returns a summary."""
    start, data, out, settings = time.monotonic(), Path(data), Path(out), Settings.resolve(options)
    if time_budget_s is not None and not (isinstance(time_budget_s, int | float) and time_budget_s > 0):
        raise InputError(f"The time budget is a number of seconds above 0, not {time_budget_s!r}")
    for name, value, known in (("way to choose pairs", pairs, METHODS), ("mapper", mapper, MAPPERS)):
        if value not in known:
            raise InputError(f"Unknown {name} {value!r}: give one of {', '.join(known)}")
    entry = Entry(year, read_samples(year, data, split))
    if not any(path.is_file() for sample in entry.samples for path in sample.images):
        raise InputError(f"None of the listed images is there: {year.name} expects {entry.samples[0].images[0]}")
    draft = draft_for(out, lambda path: check_target(year, path, data))
    # On the CPU, which leaves the GPU to the worker. Missing weights are an error now, not a blank entry later.
    record = settings.record(replace(settings, device="cpu").chain())
    record["settings"] |= {"device": str(find_device(settings.device)), "pairs": pairs, "mapper": mapper}
    if store is not None:
        with opened_store(store):  # Likewise for a store that cannot be used.
            pass

    groups: dict[str, list[int]] = {}
    for row, sample in enumerate(entry.samples):
        groups.setdefault(sample.group, []).append(row)
    paths, errors, cut_short = [sample.images for sample in entry.samples], dict[int, str](), set(groups)
    deadline = start + USED_SHARE * (time_budget_s or math.inf) - RESERVE_S

    def job_for(rows: list[int], planned_s: float) -> Callable[[Settings, Any], Solution]:
        images: dict[int, Any] = {row: paths[row] for row in rows}

        def solve(settings: Settings, kept: Path | Records | None) -> Solution:
            until = time.monotonic() + planned_s  # Each machine has its own clock.
            if year.number == 2022:
                return solve_pairs(images, settings, until)
            return solve_folder(images, settings, until, pairs=pairs, mapper=mapper, store=kept)

        return solve

    def solve_here(rows: list[int], until: float) -> Solution:
        return job_for(rows, until - time.monotonic())(settings, kept)

    def attempt(rows: list[int], planned_s: float, allowed_s: float) -> Solution:
        files = [path for row in rows for path in paths[row]]
        return site.perform(job_for(rows, planned_s), files, opened, time.monotonic() + allowed_s)

    with ExitStack() as stack:
        site = stack.enter_context(site_of(settings))
        kept = Path(store or Path(stack.enter_context(scratch_folder()), STORE))
        entry.write(draft)
        if settings.cluster is None:
            solutions = solve_in_time(groups, solve_here, deadline)
        else:
            opened = stack.enter_context(opened_store(kept))
            solutions = share_time(groups, attempt, deadline, site)
        for name, solution in stack.enter_context(closing(solutions)):
            entry.take(groups[name], solution)
            entry.write(draft)
            errors |= solution.errors
            cut_short -= set() if solution.unfinished else {name}
            log.info("%s: %d of %d rows answered", name, entry.counts(groups[name])["answered"], len(groups[name]))
            for cause in dict.fromkeys(solution.errors.values()):
                log.warning("%s: %s", name, cause)
    draft.replace(out)

    parts = {
        name: entry.counts(rows)
        | {"errors": list(dict.fromkeys(errors[row] for row in rows if row in errors)), "cut_short": name in cut_short}
        for name, rows in groups.items()
    }
    totals = {"rows": len(entry.samples), "answered": len(entry.answers), "seconds": round(time.monotonic() - start, 1)}
    return {"challenge": year.name, "out": str(out), "split": split, **record, **totals, "parts": parts}


def check_target(year: Year, out: Path, data: Path) -> None:
    """Only an earlier entry of the same year is replaced. The sample and the labels of 2023 look like one."""
    if out.is_dir():
        raise InputError(f"{out} is a folder: give the entry's file, such as {out / 'submission.csv'}")
    if not out.exists():
        return
    given = [data / SAMPLE, *(data / name for name, _ in LABELS.values())]
    try:
        earlier = read_entry(out)[0] is year and not any(path.is_file() and path.samefile(out) for path in given)
    except InputError:
        earlier = not out.stat().st_size
    if not earlier:
        raise InputError(f"{out} exists and is no earlier entry for {year.name}: give another --out")
