"""Writing files so that a killed run leaves the old content or the new, never a part."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bs4 import UnicodeDammit
from filelock import FileLock, Timeout

from oma_features.core.errors import InputError

PathLike = str | os.PathLike[str]
GENERATOR = "oma_features"  # Marks the files that we wrote.


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(folder: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """`os.walk` through links, passing over hidden names. Clear the list of folders to go no deeper."""
    seen = {folder.resolve(), *folder.resolve().parents}  # A link may lead in a circle, or to where another does.
    for parent, folders, files in os.walk(folder, followlinks=True):
        paths = sorted((Path(parent, name) for name in folders if name[0] != "."), reverse=True)
        # The last name of a place stays, so a folder's own wins over a link's.
        places = {path.resolve(): path.name for path in sorted(paths, key=Path.is_symlink, reverse=True)}
        folders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen.update(places)
        yield Path(parent), folders, [name for name in files if name[0] != "."]


def read_text(path: Path) -> str:
    """As editors and spreadsheets save it. Every line end becomes a line feed."""
    try:
        # It goes by the byte order mark, then this order. Statistical detectors take some valid UTF-8 for Windows-1252.
        found = UnicodeDammit(path.read_bytes() or "", user_encodings=["utf-8", "cp1252"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from error
    known = found.original_encoding in (None, "utf-8", "utf-16le", "utf-16be", "cp1252")
    if not known or found.unicode_markup is None or found.contains_replacement_characters:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return io.StringIO(found.unicode_markup, newline=None).read()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it for the block. The lock ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is writing to {folder}: wait for it, or use another folder") from error
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}") from error
    with lock:
        yield
