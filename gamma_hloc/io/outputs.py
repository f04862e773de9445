"""An output directory that remembers what was written to it, so that a user's edits are never lost."""

import hashlib
import itertools
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from gamma_hloc.io.files import write_json
from gamma_hloc.utils.digests import compute_digest, compute_file_digest
from gamma_hloc.utils.errors import InputError

logger = logging.getLogger(__name__)
_SQLITE_HEADER_BYTES = 100  # COLMAP changes them whenever it opens a database


def compute_content_digest(path: Path) -> str:
    """Return the digest of a file, or of a directory's files other than hidden ones."""
    if path.suffix == ".db":
        with path.open("rb") as file:
            file.seek(_SQLITE_HEADER_BYTES)
            return hashlib.file_digest(file, "sha256").hexdigest()
    if not path.is_dir():
        return compute_file_digest(path)
    files = sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    return compute_digest([(file.relative_to(path).as_posix(), compute_file_digest(file)) for file in files])


class OutputDirectory:
    """Records, for each output, a digest of its content and of the inputs that it was computed from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state_path = path / ".gamma-hloc.json"
        self._state = json.loads(self._state_path.read_text("utf-8")) if self._state_path.exists() else {}

    @classmethod
    @contextmanager
    def lock(cls, path: Path) -> Iterator["OutputDirectory"]:
        """Open the directory, after waiting for any other process that has it open."""
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".gamma-hloc.lock")
        try:
            acquired_lock = lock.acquire(blocking=False)
        except filelock.Timeout:
            logger.info("Waiting for another job that writes to %s", path)
            acquired_lock = lock.acquire()
        with acquired_lock:
            yield cls(path)

    @contextmanager
    def stage(self, task_name: str, input_digest: str) -> Iterator[Path]:
        """Yield a scratch directory. After an interruption it is kept, for the next run with the same inputs."""
        root = self.path / f".{task_name}.unfinished"
        directory = root / compute_digest(input_digest)
        if root.exists() and not directory.exists():
            shutil.rmtree(root)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            yield directory
        except InputError:  # the same inputs would fail again
            shutil.rmtree(root)
            raise
        shutil.rmtree(root)

    def get_input_digest(self, name: str) -> str | None:
        """Return the digest that the output `name` was published with, or None if it does not exist."""
        return self._state.get(name, {}).get("inputs") if (self.path / name).exists() else None

    def is_edited(self, name: str) -> bool:
        path, log_path = self.path / name, self.path / f"{name}-wal"
        if path.exists() and log_path.exists() and log_path.stat().st_size:  # edits that SQLite has not yet merged
            return True
        return path.exists() and compute_content_digest(path) != self._state.get(name, {}).get("content")

    def publish(self, name: str, staged_path: Path, input_digest: str) -> None:
        """Move a finished file or directory from `staged_path`, on the same file system, to the output `name`."""
        self.remove(name, staged_path.parent)
        self._state[name] = {"content": compute_content_digest(staged_path), "inputs": input_digest}
        write_json(self._state_path, self._state)
        staged_path.rename(self.path / name)

    def remove(self, name: str, scratch_directory: Path) -> None:
        """Delete an output. One that differs from what was published is renamed to a backup instead."""
        path = self.path / name
        if self.is_edited(name):
            candidates = (path.with_name(f"{path.stem}.backup-{index}{path.suffix}") for index in itertools.count(1))
            backup_path = next(candidate for candidate in candidates if not candidate.exists())
            path.rename(backup_path)
            logger.warning("%s may have been edited, so it is kept as %s", path, backup_path)
            if (log_path := path.with_name(f"{path.name}-wal")).exists():
                log_path.rename(backup_path.with_name(f"{backup_path.name}-wal"))
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(trash_path := scratch_directory / "removed", ignore_errors=True)
            shutil.rmtree(path.rename(trash_path))  # a kill must not leave a partial directory under `name`
        else:
            path.unlink(missing_ok=True)
