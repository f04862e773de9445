from pathlib import Path

import pytest

from gamma_hloc import InputError
from gamma_hloc.io import files


def write_both(paths, text):
    with files.write_transaction(*paths) as temporaries:
        for temporary in temporaries:
            temporary.write_text(text)


@pytest.mark.parametrize(("rename_count", "expected"), [(0, "old"), (1, "new"), (2, "new")])
def test_interrupted_transaction_replaces_all_files_or_none(tmp_path, monkeypatch, rename_count, expected):
    paths = tmp_path / "a.h5", tmp_path / "other/b.h5"
    write_both(paths, "old")
    replace, renamed = Path.replace, []

    def replace_or_fail(source, target):
        if len(renamed) == rename_count:
            raise KeyboardInterrupt
        renamed.append(replace(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        with pytest.raises(KeyboardInterrupt):
            write_both(paths, "new")
    files.recover_transaction(*paths)
    assert [path.read_text() for path in paths] == [expected, expected]
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(paths)


def test_unregistered_file_is_not_replaced(tmp_path):
    files.register_outputs(tmp_path, ["own.txt"])
    for name in ("own.txt", "user.txt"):
        (tmp_path / name).touch()
    files.register_outputs(tmp_path, ["own.txt"])
    with pytest.raises(InputError, match=r"user\.txt"):
        files.register_outputs(tmp_path, ["own.txt", "user.txt"])
