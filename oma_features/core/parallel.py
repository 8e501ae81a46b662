"""Running independent jobs on threads. The libraries that do the work release the GIL."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

import torch

from oma_features.core.devices import using_threads
from oma_features.core.progress import progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8  # Each holds one image's feature maps; further threads work inside the jobs.


def run_all(job: Callable[[Item], Result], items: Sequence[Item], title: str, progress: bool) -> list[Result]:
    """Do the job for each item, on as many threads in all as torch is set to use."""
    threads = torch.get_num_threads()
    workers = max(1, min(threads, len(items), MAX_WORKERS))
    with progress_bar(title, len(items), progress) as advance, using_threads(threads // workers) as each:

        def counted(item: Item) -> Result:
            result = job(item)
            advance()
            return result

        if workers == 1:
            return [counted(item) for item in items]
        results: list[Any] = [None] * len(items)
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(each,)) as pool:
            for index, result in as_finished(pool, counted, items, 2 * workers):
                results[index] = result
        return results


def as_finished(
    pool: Executor, job: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[tuple[int, Result]]:
    """Each item's position and result. Only `ahead` jobs are submitted at once, and none after an error or Ctrl-C."""
    waiting, submitted = enumerate(items), dict[Future[Result], int]()
    try:
        while True:
            for index, item in islice(waiting, ahead - len(submitted)):
                submitted[pool.submit(job, item)] = index
            if not submitted:
                return
            for future in sorted(wait(submitted, return_when=FIRST_COMPLETED).done, key=submitted.__getitem__):
                yield submitted.pop(future), future.result()
    finally:
        for future in submitted:
            future.cancel()
