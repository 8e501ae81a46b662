"""The driver's end of one worker, and how many workers each machine gets."""

import logging
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

from oma_features.core.cluster import actor
from oma_features.core.cluster.actor import Actor, installed, packed
from oma_features.core.errors import ClusterError, OmaError
from oma_features.core.parallel import Result

WORKERS_A_MACHINE = 8  # Unless `threads` asks for more. Each holds a model and its recent pictures.
PLACING_S = 60.0
POLL_S = 0.2


class WorkerLostError(OmaError):
    """A worker's process has ended."""


class Desk:
    """What a job may ask of the driver. Subclasses add to it."""

    def log(self, name: str, level: int, message: str) -> None:
        logging.getLogger(name).log(level, "%s", message)


@dataclass(eq=False)
class Worker:
    node: str
    machine: str
    device: str
    threads: int
    stopping: Event  # Set to give up all jobs.
    handle: Any = field(default=None, repr=False)  # None until it is started, and once it has ended.

    def start(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray.cloudpickle.register_pickle_by_value(actor)
        place = NodeAffinitySchedulingStrategy(self.node, soft=False)
        needs = ray.remote(num_cpus=self.threads, num_gpus=int(self.device == "cuda"), scheduling_strategy=place)
        self.handle = needs(Actor).remote(self.device, self.threads, self.machine)
        try:
            theirs = self.wait(self.handle.version.remote(), time.monotonic() + PLACING_S)
            if theirs != (ours := installed()):
                raise ClusterError(f"{self.machine} has {theirs}, and this machine {ours}: install the same on all")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        import ray

        if self.handle is not None:
            ray.kill(self.handle)
        self.handle = None

    def perform(self, job: Callable[[Actor], Result], desk: Desk, deadline: float = math.inf) -> Result:
        """Raises what the job raises, `WorkerLostError`, or `TimeoutError` past the deadline."""
        call = self.handle.begin.remote(packed(job), str(Path.cwd()))
        try:
            while True:
                notes, kind, body = pickle.loads(self.wait(call, deadline))
                for name, *arguments in map(pickle.loads, notes):
                    getattr(desk, name)(*arguments)
                content = pickle.loads(body)
                if kind != "question":
                    break
                call = self.handle.resume.remote(packed(getattr(desk, content[0])(*content[1:])))
        except BaseException:
            self.stop()  # It is in the middle of the job.
            raise
        if kind == "done":
            return content
        error, trace = content
        if not isinstance(error, OmaError):
            self.stop()  # An error on a GPU spoils the process too.
            error.add_note(trace)
        raise error

    def wait(self, call: Any, deadline: float) -> Any:
        import ray

        while not self.stopping.is_set() and time.monotonic() < deadline:
            try:
                return ray.get(call, timeout=POLL_S)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:
                raise WorkerLostError(f"A worker on {self.machine} crashed, or ran out of memory") from error
        raise TimeoutError(f"A worker on {self.machine} did not answer in time")


def plan_workers(nodes: list[dict[str, Any]], device: str, threads: int | None, stopping: Event) -> list[Worker]:
    """One for each GPU of a machine, or else for each group of `threads` cores. `nodes` is from `ray.nodes()`."""
    workers, cuda = [], device.startswith("cuda")
    for node in nodes:
        cores, gpus = (int(node["Resources"].get(name, 0)) if node["Alive"] else 0 for name in ("CPU", "GPU"))
        if not cores or (cuda and not gpus):
            continue
        if gpus and (cuda or device == "auto"):
            count = min(gpus, cores)
            kind, each = "cuda", min(threads or cores, cores // count)
        else:
            each = min(threads or math.ceil(cores / WORKERS_A_MACHINE), cores)
            kind, count = "cpu" if device == "auto" else device, cores // each
        workers += [Worker(node["NodeID"], node["NodeManagerHostname"], kind, each, stopping) for _ in range(count)]
    return workers
