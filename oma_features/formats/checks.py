"""Reading a data set's files, with errors that say what was expected where."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oma_features.core.errors import InputError
from oma_features.core.files import read_text


@contextmanager
def expected(what: str, where: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"Expected {what} in {where}: {error!r:.200}") from error


def existing(what: str, *choices: Path) -> Path:
    if (found := next((path for path in choices if path.exists()), None)) is None:
        raise InputError(f"Expected {what} at {choices[0]}")
    return found


def listed(what: str, folder: Path, pattern: str) -> list[Path]:
    if not (found := sorted(folder.glob(f"[!.]{pattern}"))):
        raise InputError(f"Expected {what} at {folder / pattern}")
    return found


def read_json(path: Path) -> Any:
    return json.loads(read_text(path))
