"""Writing files so that a killed run leaves the old content or the new, never a part."""

import hashlib
import io
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from bs4 import UnicodeDammit
from filelock import FileLock, Timeout

from oma_features.core.errors import InputError
from oma_features.core.shortages import writing_to

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
GENERATOR = "oma_features"  # Marks the files that we wrote.
SCRATCH = ".oma-scratch-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder for the block, in `parent` or the temporary folder. Those that killed runs left there go first.

    A lock beside each tells them from the folders of living runs.
    """
    place = parent or Path(tempfile.gettempdir())
    for lock in place.glob(f"{SCRATCH}*.lock"):
        with suppress(OSError), owning(lock, wait=False):  # `Timeout` is one.
            pass
    with owning(place / f"{SCRATCH}{uuid.uuid4().hex}.lock", wait=True) as folder, writing_to(place):
        folder.mkdir(0o777 if parent else 0o700)
        yield folder


@contextmanager
def owning(lock: Path, wait: bool) -> Iterator[Path]:
    """Hold the lock of a scratch folder, and remove both after the block."""
    with ExitStack() as after, FileLock(lock).acquire(blocking=wait):
        after.callback(lock.unlink, missing_ok=True)
        try:
            yield lock.with_suffix("")
        finally:
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path on the disk of `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as folder:
        yield (scratch := folder / path.name)
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())  # A network disk may only now say that it is full.
        scratch.replace(path)


def write_json(path: Path, content: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(folder: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` through links, passing over hidden names. Clear the list of folders to go no deeper."""
    seen = {folder.resolve(), *folder.resolve().parents}  # A link may lead in a circle, or to where another does.
    for parent, folders, files in os.walk(folder, onerror=name_unlisted, followlinks=True):
        paths = sorted((Path(parent, name) for name in folders if name[0] != "."), reverse=True)
        # The last name of a place stays, so a folder's own wins over a link's.
        places = {path.resolve(): path.name for path in sorted(paths, key=Path.is_symlink, reverse=True)}
        folders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen.update(places)
        yield Path(parent), folders, [name for name in files if name[0] != "."]


def name_unlisted(error: OSError) -> None:
    log.warning("Cannot list the folder %s: %s. It is left out", error.filename, error.strerror)


def read_text(path: Path) -> str:
    """As editors and spreadsheets save it. Every line end becomes a line feed."""
    try:
        # It goes by the byte order mark, then this order. Statistical detectors take some valid UTF-8 for Windows-1252.
        found = UnicodeDammit(cast(bytes, path.read_bytes() or ""), user_encodings=["utf-8", "cp1252"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from error
    known = found.original_encoding in (None, "utf-8", "utf-16le", "utf-16be", "cp1252")
    if not known or found.unicode_markup is None or found.contains_replacement_characters:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return io.StringIO(found.unicode_markup, newline=None).read()


@contextmanager
def exclusive(folder: Path, name: str = "") -> Iterator[None]:
    """Make the folder, and keep other runs out of it, or off its file `name`. The lock ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / (f".{name}.lock" if name else ".lock")).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is writing to {folder / name}: wait for it, or give another --out") from error
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}") from error
    with lock, writing_to(folder):
        yield
