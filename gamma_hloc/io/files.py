"""Reading users' text files, and writing files so that a kill leaves either the old or the new version."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gamma_hloc.utils.errors import InputError


def read_text(path: Path, kind: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {kind} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{kind} {path} is not UTF-8 text; save it as UTF-8") from error


def _get_hidden_path(path: Path, suffix: str) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


def _prepare_temporary_path(path: Path) -> Path:
    temporary = _get_hidden_path(path, "partial")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    temporary.unlink(missing_ok=True)
    return temporary


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has finished."""
    temporary = _prepare_temporary_path(path)
    try:
        yield temporary
        _sync_file(temporary)
        temporary.replace(path.resolve())
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def write_transaction(*paths: Path) -> Iterator[list[Path]]:
    """Like `write_atomically` for several files. After a kill, `recover_transaction` replaces all of them or none.

    The commit point is the creation of a file, beside the first path, that lists the files to replace.
    """
    commit_path = _get_hidden_path(paths[0], "commit")
    temporaries = [_prepare_temporary_path(path) for path in paths]
    try:
        yield temporaries
        for temporary in temporaries:
            _sync_file(temporary)
        write_json(commit_path, [os.path.relpath(path.resolve(), commit_path.parent) for path in paths])
    finally:
        recover_transaction(*paths)


def recover_transaction(*paths: Path) -> None:
    """Complete a committed `write_transaction` with the same first path, and delete the temporary files of `paths`."""
    commit_path = _get_hidden_path(paths[0], "commit")
    if commit_path.exists():
        for name in json.loads(commit_path.read_text()):
            if (temporary := _get_hidden_path(commit_path.parent / name, "partial")).exists():
                temporary.replace(commit_path.parent / name)
        commit_path.unlink()
    for path in (*paths, commit_path):
        _get_hidden_path(path, "partial").unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def register_outputs(directory: Path, names: Iterable[str]) -> None:
    """Record that gamma-hloc may replace `names` in `directory`. Refuse a name that exists and is not on record."""
    registry_path = directory / ".gamma-hloc"
    registered, names = set(registry_path.read_text().split() if registry_path.exists() else ()), set(names)
    for name in sorted(names - registered):
        if (directory / name).exists():
            raise InputError(
                f"{directory / name} exists and was not made by gamma-hloc; choose another output directory"
            )
    write_text(registry_path, "\n".join(sorted(registered | names)))
