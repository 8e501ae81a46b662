"""Sharing out a time budget among groups of rows, and keeping one group's failure from the others.

The work is done in a second process, since nothing else survives a crash in native code or can stop it on time.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor

from oma_features.core.shortages import USE_LESS, lack_of_room
from oma_features.evaluation.kaggle.solving import Solution, reason
from oma_features.evaluation.kaggle.worker import start_worker

PLANNED_SHARE = 0.85  # Of a group's time: the last adjustment cannot be cut short.
OVERRUN, PATIENCE_S = 3, 60.0  # A group is stopped at that many times its share, but not before that many seconds.

Solver = Callable[[list[int], float], Solution]  # Takes the rows, and a deadline on `time.monotonic`.


def solve_in_time(groups: Mapping[str, list[int]], solver: Solver, deadline: float) -> Iterator[tuple[str, Solution]]:
    """Each group's solution as it comes, small groups first. What was cut short comes again if time is left."""
    worker = start_worker()
    try:
        for _ in range(2):
            waiting, groups = dict(sorted(groups.items(), key=lambda item: len(item[1]))), {}
            rows_left = sum(map(len, waiting.values()))
            for name, rows in waiting.items():
                if (left := deadline - time.monotonic()) <= 0:
                    return
                share, rows_left = left * len(rows) / rows_left, rows_left - len(rows)
                limit = min(left, max(OVERRUN * share, PATIENCE_S))
                try:
                    future = worker.submit(solver, rows, time.monotonic() + PLANNED_SHARE * share)
                    solution = future.result(None if limit == math.inf else limit)
                except Exception as error:
                    if lack_of_room(error):  # All groups would fail, and their blanks replace an earlier entry.
                        raise
                    crashed = isinstance(error, BrokenExecutor)
                    cause = f"The process crashed, or ran out of memory: {USE_LESS}" if crashed else reason(error)
                    late = isinstance(error, TimeoutError)
                    solution = Solution(unfinished=rows) if late else Solution(errors=dict.fromkeys(rows, cause))
                    worker.shutdown(kill_workers=True)  # An error on a GPU spoils the process too.
                    worker = start_worker()
                if solution.unfinished:
                    groups[name] = solution.unfinished
                yield name, solution
    finally:
        worker.shutdown(kill_workers=True)
