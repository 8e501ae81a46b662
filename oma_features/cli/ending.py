"""How a command ends early: with one line on stderr, and an exit status."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

from oma_features.core.errors import OmaError
from oma_features.core.shortages import USE_LESS, lack_of_room, lacks_memory

SIGNALS = signal.SIGINT, signal.SIGTERM
GRACE_S = 5.0  # For tidying up. After it the process just ends, which its files survive as they do any kill.
KEPT = "Finished work is kept"
USE_LESS_IN = {
    "train": "lower batch_size or the crop in the recipe",
    "object": "lower --preset or --threads, or give smaller frames",
    "track": "lower --max-size or --threads",
}


@contextmanager
def explaining_errors(command: str) -> Iterator[None]:
    """Exit with 1. An error that neither the input nor the machine explains is a bug, and keeps its traceback."""
    try:
        yield
    except Exception as error:
        if lack := lack_of_room(error):
            message = f"Cannot write {lack.filename or 'a file'}: {lack.strerror}. Make room, and run again. {KEPT}"
        elif lacks_memory(error):
            message = f"Out of memory: {USE_LESS_IN.get(command, USE_LESS)}. {KEPT}"
        elif isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        elif isinstance(error, OmaError | OSError):
            message = str(error)
        else:
            raise
        typer.echo(f"Error: {' '.join(message.splitlines())}", err=True)
        sys.exit(1)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM raise `KeyboardInterrupt`, and exit with 128 plus the signal's number.

    Python runs a handler only between native calls, and a mapper's may take hours. So a thread hears of the signal too.
    """
    received: list[int] = []
    ended, (reader, writer) = threading.Event(), socket.socketpair()

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def watch() -> None:
        with reader:
            while heard := reader.recv(1):
                if heard[0] in SIGNALS and not ended.wait(GRACE_S):
                    Console(stderr=True).show_cursor()  # A progress bar hides it.
                    os._exit(stopped_by(heard[0]))

    writer.setblocking(False)
    threading.Thread(target=watch, daemon=True).start()
    wakeup = signal.set_wakeup_fd(writer.fileno())
    before = {each: signal.signal(each, interrupt) for each in SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        ended.set()
        for each, handler in before.items():
            signal.signal(each, handler)
        signal.set_wakeup_fd(wakeup)
        writer.close()
        if received:  # Whatever the libraries have made of the interrupt on its way here.
            sys.exit(stopped_by(received[0]))


def stopped_by(number: int) -> int:
    typer.echo(f"Stopped by {'Ctrl-C' if number == signal.SIGINT else 'SIGTERM'}. {KEPT}", err=True)
    return 128 + number
