"""What runs in a worker's process.

This module is sent there whole and imports nothing of ours, so that it can report a missing or different oma_features.
"""

import hashlib
import logging
import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

PACKAGE = "oma_features"


def installed() -> str:
    """The version, with a hash of the code, since checkouts of one version differ."""
    try:
        package = import_module(PACKAGE)
    except ImportError:
        return f"no {PACKAGE}"
    sources = sorted(path.read_text(encoding="utf-8") for path in Path(package.__path__[0]).rglob("[!.]*.py"))
    return f"{PACKAGE} {package.__version__} (code {hashlib.sha256(''.join(sources).encode()).hexdigest()[:8]})"


def packed(content: object) -> bytes:
    """As bytes, because the arrays that Ray unpacks are read-only."""
    return import_module("ray.cloudpickle").dumps(content)


class Actor:
    """Runs one job at a time on a thread. A job is a function of the actor, through which it talks to the driver.

    Ray cannot call a driver. So each call from there returns when the job has a question or has ended, and the next
    call brings the answer.
    """

    def __init__(self, device: str, threads: int, machine: str) -> None:
        self.device, self.threads, self.machine = device, threads, machine
        self.memory: dict[str, Any] = {}  # What jobs keep for later ones.
        self.answers, self.messages, self.notes = SimpleQueue[bytes](), SimpleQueue[bytes](), SimpleQueue[Any]()
        self.asking = Lock()
        handler, log = logging.Handler(), logging.getLogger(PACKAGE)
        handler.emit = lambda r: self.tell("log", r.name, r.levelno, r.getMessage())  # type: ignore[assignment]
        log.addHandler(handler)
        log.setLevel(logging.INFO)

    def version(self) -> str:
        return installed()

    def begin(self, job: bytes, folder: str) -> bytes:
        with suppress(OSError):  # Relative paths hold where the driver's folder is shared.
            os.chdir(folder)
        Thread(target=self.run, args=(job,), daemon=True).start()
        return self.messages.get()

    def resume(self, answer: bytes) -> bytes:
        self.answers.put(answer)
        return self.messages.get()

    def run(self, job: bytes) -> None:
        try:
            work: Callable[[Actor], object] = pickle.loads(job)
            self.send("done", work(self))
        except BaseException as error:
            trace = f"On {self.machine}:\n{traceback.format_exc()}"
            try:
                pickle.loads(packed(error))
            except Exception:
                self.send("failed", (RuntimeError(repr(error)), trace))
            else:
                self.send("failed", (error, trace))

    def ask(self, *call: Any) -> Any:
        """Call a method of the driver's `Desk`, by its name and arguments."""
        with self.asking:
            self.send("question", call)
            return pickle.loads(self.answers.get())

    def tell(self, *call: Any) -> None:
        """Likewise, but without waiting: the call goes with the next message."""
        self.notes.put(packed(call))

    def send(self, kind: str, content: object) -> None:
        body = packed(content)
        self.messages.put(pickle.dumps(([self.notes.get() for _ in range(self.notes.qsize())], kind, body)))
