"""The completed work of a job that has not yet written its h5 files.

An HDF5 file that is open for writing does not survive a kill; SQLite does. Each shard writes a database of its own, and
reads them all. A key is a digest of everything that its value depends on, so an entry is never stale.
"""

import io
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

_COMMIT_SECONDS = 2.0


class Journal:
    def __init__(self, directory: Path, shard_index: int = 0) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        own_path = directory / f"{shard_index}.sqlite"
        self._databases = []
        for path in (own_path, *sorted(set(directory.glob("*.sqlite")) - {own_path})):
            database = sqlite3.connect(path, timeout=600)
            database.execute("CREATE TABLE IF NOT EXISTS work (key TEXT PRIMARY KEY, size INTEGER, arrays BLOB)")
            self._databases.append(database)
        self._commit_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.commit()
        finally:
            for database in self._databases:
                database.close()

    def _select_column(self, column: str, key: str) -> Any:
        for database in self._databases:
            if rows := database.execute(f"SELECT {column} FROM work WHERE key = ?", (key,)).fetchall():
                return rows[0][0]
        return None

    def get_length(self, key: str) -> int | None:
        """Return the length of an entry's first array, or None if there is no entry."""
        return self._select_column("size", key)

    def get(self, key: str) -> list[np.ndarray] | None:
        if (content := self._select_column("arrays", key)) is None:
            return None
        stream, arrays = io.BytesIO(content), []
        while stream.tell() < len(content):
            arrays.append(np.load(stream))
        return arrays

    def put(self, key: str, arrays: list[np.ndarray]) -> None:
        stream = io.BytesIO()
        for array in arrays:
            np.save(stream, array)
        self._databases[0].execute("REPLACE INTO work VALUES (?, ?, ?)", (key, len(arrays[0]), stream.getvalue()))
        if time.monotonic() - self._commit_time > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        self._databases[0].commit()
        self._commit_time = time.monotonic()

    def get_or_compute(self, key: str, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        if (arrays := self.get(key)) is None:
            self.put(key, arrays := compute())
        return arrays
