"""Sharing out a time budget among groups of rows, and keeping one group's failure from the others.

The work is done in a second process, since nothing else survives a crash in native code or can stop it on time.
"""

import math
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import closing

from oma_features.core.errors import ClusterError
from oma_features.core.shortages import USE_LESS, lack_of_room
from oma_features.evaluation.kaggle.solving import Solution, reason
from oma_features.evaluation.kaggle.worker import start_worker
from oma_features.pipelines.sites import Site, in_turn

PLANNED_SHARE = 0.85  # Of a group's time: the last adjustment cannot be cut short.
OVERRUN, PATIENCE_S = 3, 60.0  # A group is stopped at that many times its share, but not before that many seconds.

Solver = Callable[[list[int], float], Solution]  # Takes the rows, and a deadline on `time.monotonic`.
Attempt = Callable[[list[int], float, float], Solution]  # Takes the rows, the seconds planned, and those allowed.


def solve_in_time(groups: Mapping[str, list[int]], solver: Solver, deadline: float) -> Generator[tuple[str, Solution]]:
    """`share_time` with one worker process on this machine."""
    worker = start_worker()

    def attempt(rows: list[int], planned: float, allowed: float) -> Solution:
        nonlocal worker
        try:
            future = worker.submit(solver, rows, time.monotonic() + planned)
            return future.result(None if allowed == math.inf else allowed)
        except Exception:
            worker.shutdown(kill_workers=True)  # An error on a GPU spoils the process too.
            worker = start_worker()
            raise

    try:
        yield from share_time(groups, attempt, deadline)
    finally:
        worker.shutdown(kill_workers=True)


def share_time(
    groups: Mapping[str, list[int]], attempt: Attempt, deadline: float, site: Site | None = None
) -> Generator[tuple[str, Solution]]:
    """Each group's solution as it comes, small groups first. What was cut short comes again if time is left."""
    each, width = (in_turn, 1) if site is None else (site.each, site.width)

    def solve(task: tuple[list[int], int]) -> Solution | None:
        rows, rows_left = task
        if (left := deadline - time.monotonic()) <= 0:
            return None
        share = left * min(1, width * len(rows) / rows_left)
        try:
            return attempt(rows, PLANNED_SHARE * share, min(left, max(OVERRUN * share, PATIENCE_S)))
        except ClusterError:
            raise
        except TimeoutError:
            return Solution(unfinished=rows)
        except Exception as error:
            if lack_of_room(error):  # All groups would fail, and their blanks replace an earlier entry.
                raise
            crashed = isinstance(error, BrokenExecutor)
            cause = f"The process crashed, or ran out of memory: {USE_LESS}" if crashed else reason(error)
            return Solution(errors=dict.fromkeys(rows, cause))

    for _ in range(2):
        waiting, groups = sorted(groups.items(), key=lambda item: len(item[1])), {}
        tasks = [(rows, sum(len(later) for _, later in waiting[i:])) for i, (_, rows) in enumerate(waiting)]
        with closing(each(solve, tasks)) as solutions:
            for index, solution in solutions:
                if solution is not None:
                    if solution.unfinished:
                        groups[waiting[index][0]] = solution.unfinished
                    yield waiting[index][0], solution
