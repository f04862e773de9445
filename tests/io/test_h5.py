import subprocess
import sys

import numpy as np
import pytest

from gamma_hloc import InputError, Matches
from gamma_hloc.io import h5

HOLD_OPEN = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"


def test_locked_file_is_not_reported_as_damaged(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    path = tmp_path / "matches.h5"
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_OPEN, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="locked by another program") as error:
            h5.read_match_counts(path)
    assert "move it away" not in str(error.value)
    assert h5.read_match_counts(path) == {}


def test_newer_format_is_refused(tmp_path):
    with h5.open_for_writing(tmp_path / "matches.h5", {"format_version": h5.FORMAT_VERSION + 1}):
        pass
    with pytest.raises(InputError, match="newer gamma-hloc"):
        h5.read_match_counts(tmp_path / "matches.h5")


@pytest.mark.parametrize("pair", [("a/x.jpg", "b.jpg"), ("b.jpg", "a/x.jpg")])
def test_pair_round_trip(tmp_path, pair):
    dense = Matches.from_table(np.arange(27, dtype=np.float32).reshape(3, 9))
    with h5.open_for_writing(tmp_path / "matches.h5", {}) as file:
        h5.write_pair(file, h5.Record(*pair, "", "", None), dense, np.array([-1, 4]), np.array([0, 1.0]))
        np.testing.assert_array_equal(h5.read_dense_matches(file, pair).to_table(), dense.to_table())
        np.testing.assert_array_equal(file[h5.get_group_name(pair)]["keypoints0"], h5.orient_matches(pair, dense).xy0)
        assert h5.read_matches(file, pair).tolist() == [[1, 4]]
        assert h5.read_matches(file, pair[::-1]).tolist() == [[4, 1]]
    assert h5.read_match_counts(tmp_path / "matches.h5") == {pair: 3}
