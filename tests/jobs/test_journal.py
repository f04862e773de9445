import numpy as np
import pytest

from gamma_hloc.jobs.journal import Journal

ARRAYS = [np.arange(6, dtype=np.float32).reshape(3, 2), np.zeros((0, 2), np.int64), np.ones(1, np.float16)]


def test_entries_survive_an_exception_and_are_visible_to_other_shards(tmp_path):
    def write_and_fail():
        with Journal(tmp_path, 1) as journal:
            journal.put("key", ARRAYS)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_fail()
    with Journal(tmp_path, 0) as journal:
        assert (journal.get_length("key"), journal.get_length("other"), journal.get("other")) == (3, None, None)
        for actual, expected in zip(journal.get("key"), ARRAYS, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_empty_entry_is_computed_once(tmp_path):
    results = [[np.zeros(0)]]
    with Journal(tmp_path) as journal:
        for _ in range(2):
            assert journal.get_or_compute("key", results.pop)[0].shape == (0,)
        assert journal.get_length("key") == 0
