"""Writing files so that a killed run leaves the old content or the new, never a part."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from oma_features.core.errors import InputError

PathLike = str | os.PathLike[str]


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
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())  # A link may lead in a circle.
        folders[:] = [name for name in sorted(folders) if name[0] != "." and Path(parent, name).resolve() not in seen]
        yield Path(parent), folders, [name for name in files if name[0] != "."]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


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
