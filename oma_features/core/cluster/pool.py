"""A cluster's workers, and sharing out jobs among them."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue
from threading import Event, Timer
from typing import Self

import torch

from oma_features.core.cluster.actor import Actor
from oma_features.core.cluster.connection import connected
from oma_features.core.cluster.workers import POLL_S, Desk, Worker, WorkerLostError, plan_workers
from oma_features.core.errors import ClusterError, InputError
from oma_features.core.parallel import Item, Result, as_finished

log = logging.getLogger(__name__)

ATTEMPTS = 3  # A job that ends that many workers is itself the cause.
GRACE_S = 2.0  # After an error, for jobs to end by themselves, which keeps their workers.


class Cluster:
    """Workers on Ray, for a `with` block. Give it as `cluster=` to one job after another, and they start only once.

    `address` is `local`, `auto` or `HOST:PORT`. Each worker has one GPU or none, and `threads` cores.
    """

    def __init__(self, address: str = "local", *, threads: int | None = None, device: str = "auto") -> None:
        if threads is not None and (type(threads) is not int or threads < 1):
            raise InputError(f"threads must be a whole number from 1, not {threads!r}")
        self.address, self.threads, self.device = address, threads, str(device)
        self.workers: list[Worker] = []
        self.stopping, self.pool = Event(), ThreadPoolExecutor(1)

    def __repr__(self) -> str:
        return f"Cluster({self.address}, {len(self.workers)} workers)"

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            cores = max(torch.get_num_threads(), self.threads or 1)
            stack.enter_context(connected(self.address, cores, torch.cuda.device_count()))
            import ray

            self.idle = SimpleQueue[Worker]()
            self.workers = plan_workers(ray.nodes(), self.device, self.threads, self.stopping)
            stack.callback(self.dismiss)
            self.on_each(lambda _: None, Desk())
            for worker in self.workers:
                self.idle.put(worker)
            self.exits = stack.pop_all()
        log.info("Workers: %d, on %s", len(self.workers), ", ".join(sorted({each.machine for each in self.workers})))
        return self

    def __exit__(self, *_: object) -> None:
        self.exits.close()

    def halt(self) -> None:
        """End all jobs. A thread that used Ray after we have left it would start a new one."""
        self.stopping.set()
        self.pool.shutdown()
        self.stopping.clear()

    def dismiss(self) -> None:
        self.halt()
        while self.workers:
            self.workers.pop().stop()

    def require_workers(self) -> None:
        if not self.workers:
            raise ClusterError(
                f"The cluster {self.address} has no free worker for the device {self.device}: see `ray status`. "
                "In Python, an oma.Cluster works only inside its `with` block"
            )

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[tuple[int, Result]]:
        """Positions and results as they come, of a function that calls `perform`, with a thread for each worker."""
        self.require_workers()
        self.halt()
        self.pool, grace = ThreadPoolExecutor(width := len(self.workers)), GRACE_S
        try:
            with closing(as_finished(self.pool, function, items, width)) as results:
                yield from results
        except KeyboardInterrupt:
            grace = 0
            raise
        finally:
            (timer := Timer(grace, self.stopping.set)).start()
            self.pool.shutdown()
            timer.cancel()

    def on_each(self, job: Callable[[Actor], Result], desk: Desk) -> list[Result]:
        """Do the job once on every worker that lives."""

        def perform(worker: Worker) -> list[Result]:
            with suppress(WorkerLostError):
                return [worker.perform(job, desk)] if self.started(worker) else []
            return []

        results = [result for _, found in self.each(perform, list(self.workers)) for result in found]
        self.require_workers()
        return results

    def perform(self, job: Callable[[Actor], Result], desk: Desk, deadline: float = math.inf) -> Result:
        """Do the job on the next free worker, and on another if that one dies."""
        losses = 0
        while True:
            worker = self.free_worker(deadline)
            try:
                return worker.perform(job, desk, deadline)
            except WorkerLostError as error:
                if (losses := losses + 1) == ATTEMPTS:
                    raise WorkerLostError(
                        f"{error}, as did those before: lower --max-size, or raise --threads"
                    ) from None
                log.warning("%s. Its work goes to another", error)
            finally:
                self.idle.put(worker)

    def free_worker(self, deadline: float) -> Worker:
        while not self.stopping.is_set() and time.monotonic() < deadline:
            self.require_workers()
            with suppress(Empty):
                worker, ready = self.idle.get(timeout=POLL_S), False
                try:
                    if ready := worker in self.workers and self.started(worker):
                        return worker
                finally:
                    if not ready and worker in self.workers:
                        self.idle.put(worker)
        raise TimeoutError("No worker was free in time")

    def started(self, worker: Worker) -> bool:
        """Start it, if it has not begun or has ended. Where that fails, the work goes on with the others."""
        try:
            if worker.handle is None:
                worker.start()
        except (WorkerLostError, TimeoutError):
            if not self.stopping.is_set():
                log.warning("No worker starts on %s: it is gone, or busy with other jobs", worker.machine)
                self.workers.remove(worker)
        return worker.handle is not None
