"""The store of finished work: features, matches and verifications, each under a hash of all that decided it."""

import hashlib
import json
import sqlite3
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
import safetensors.numpy

from oma_features.core.errors import InputError
from oma_features.core.shortages import writing_to

STORE = "oma-store.sqlite"
FORMAT_VERSION = 1
APPLICATION_ID = 0x4F4D4146  # "OMAF"
PATIENCE_S = 60  # With another run that is writing.

Arrays = dict[str, np.ndarray]


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Store:
    """One SQLite file; each record is one transaction, so a killed run loses at most the record it was writing.

    Without a path, the store is a temporary file. Several processes on one machine may share a store.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.lock = path, Lock()
        try:
            self.connection = sqlite3.connect(path or "", timeout=0, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise InputError(f"Cannot open the store {path}: {error}") from error
        try:
            self.initialise()
        except BaseException:
            self.connection.close()
            raise

    def initialise(self) -> None:
        # In one statement, since another run may be making the same store.
        owner, version, tables = self.query(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and tables:
            raise InputError(f"{self.path} is another program's database: move it away")
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer oma_features: upgrade, or delete it to start afresh")
        self.query("PRAGMA journal_mode = WAL")
        self.query("PRAGMA synchronous = NORMAL")
        if owner != APPLICATION_ID:
            self.query(f"PRAGMA user_version = {FORMAT_VERSION}")
            self.query(f"PRAGMA application_id = {APPLICATION_ID}")
        self.query("CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, arrays BLOB NOT NULL)")

    def query(self, statement: str, *values: object) -> Any:
        try:
            with self.lock, writing_to(self.path or Path(tempfile.gettempdir())):
                return self.patiently(statement, values)
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot use the store {self.path}: {error}. Finished work is kept") from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"The store {self.path} is damaged ({error}): delete it to start afresh") from error

    def patiently(self, statement: str, values: tuple[object, ...]) -> Any:
        """SQLite's own timeout does not cover two runs that turn a new file to WAL at once."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                return self.connection.execute(statement, values).fetchone()
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def __contains__(self, key: str) -> bool:
        return self.query("SELECT 1 FROM records WHERE key = ?", key) is not None

    def prefixes(self, size: int) -> bytes:
        """The first bytes of all keys, each padded with spaces to `size`."""
        statement = "SELECT CAST(group_concat(printf(?, key), '') AS BLOB) FROM records"
        return self.query(statement, f"%-{size}.{size}s")[0] or b""

    def remember(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """The record under `key`, computed and stored first if there is none."""
        if row := self.query("SELECT arrays FROM records WHERE key = ?", key):
            return safetensors.numpy.load(row[0])
        arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        self.query("INSERT OR REPLACE INTO records VALUES (?, ?)", key, safetensors.numpy.save(arrays))
        return arrays

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
