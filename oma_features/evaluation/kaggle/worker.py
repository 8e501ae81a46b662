"""The process in which an entry's groups are solved."""

import os
import signal
import threading
import time

from loky import ProcessPoolExecutor


def start_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, initializer=end_with, initargs=(os.getpid(),))


def end_with(parent: int) -> None:
    """A run that is killed cannot stop its worker, which would keep the GPU and never end."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the run stops this one.
    if os.name == "posix":  # Elsewhere an orphan keeps its parent's id.
        threading.Thread(target=watch, daemon=True).start()
