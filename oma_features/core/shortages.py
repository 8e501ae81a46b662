"""Recognising a full disk and too little memory, which each library reports in its own way."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oma_features.core.errors import InputError, OmaError

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# SQLite's words for a full disk and for a quota, and COLMAP's if that happens while it opens a database.
DISK_WORDS = "database or disk is full", "disk i/o error", "no registered database factory"
# Those of torch on a CPU and on a GPU, OpenCV, C++, Python's threads and the loader of libraries.
MEMORY_WORDS = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "insufficient memory",
    "bad_alloc",
    "can't start new thread",
    "failed to map segment",
)
USE_LESS = "lower --max-size, --max-keypoints or --threads"


def full_disk(path: Path | None) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path and str(path))


def lack_of_room(error: BaseException) -> OSError | None:
    """The full disk, quota or limit on a file's size behind an error, if there is one."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return cause
        if says(cause, DISK_WORDS):
            return full_disk(None)
    return None


def lacks_memory(error: BaseException) -> bool:
    if isinstance(error, InputError):  # A damaged file may claim any size.
        return False
    return any(
        isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM or says(cause, MEMORY_WORDS)
        for cause in causes(error)
    )


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Whatever a full disk causes in the block becomes an `OSError` that names a place."""
    try:
        yield
    except Exception as error:
        if (lack := lack_of_room(error)) is None or (lack is error and lack.filename):
            raise
        raise OSError(lack.errno, lack.strerror, lack.filename or str(path)) from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Also the errors that were being handled: a writer whose write failed often fails again in closing."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    quotes_input = isinstance(error, OmaError | OSError)
    return not quotes_input and any(phrase in str(error).lower() for phrase in phrases)
