import functools
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worker_tasks import report_process_id

from gamma_hloc.jobs import workers
from gamma_hloc.jobs.images import ImageLoader
from gamma_hloc.jobs.job import inspect_images
from gamma_hloc.jobs.pair_matching import PairMatcher


@given(st.integers(0, 40), st.lists(st.integers(0, 4), max_size=60))
def test_work_queue_hands_out_each_item_once(item_count, process_indices):
    work = workers.WorkQueue(range(item_count))
    taken = [work.take(index) for index in [*process_indices, *[1] * item_count]]
    assert sorted(taken[:item_count]) == list(range(item_count))
    assert set(taken[item_count:]) <= {None}


def test_work_queue_keeps_runs_contiguous():
    work = workers.WorkQueue(range(8))
    assert [work.take(index) for index in (0, 1, 1, 0, 1)] == [0, 4, 5, 1, 6]


@pytest.mark.parametrize("child_exits", [False, True])
def test_child_process_shares_the_work(tmp_path, monkeypatch, caplog, child_exits):
    monkeypatch.setattr(workers, "MIN_REMAINING_SECONDS", 0)
    task = functools.partial(report_process_id, os.getpid(), tmp_path / "started", child_exits)
    items, process_ids = zip(*workers.map_in_workers(task, range(40), worker_count=6), strict=True)
    assert sorted(items) == list(range(40))
    assert len(set(process_ids)) == (1 if child_exits else 2)
    assert ("worker process exited with status 3" in caplog.text) == child_exits


def test_task_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(workers.map_in_workers(lambda x: 1 / x, range(20), worker_count=2))


def test_pickled_pair_matcher_gives_equal_matches(scene, completed_job, matcher):
    task = PairMatcher(matcher, ImageLoader(inspect_images(completed_job, scene.names), {}), 2**20)
    expected, actual = (each(scene.pairs[0]) for each in (task, pickle.loads(pickle.dumps(task))))
    assert len(expected.matches[0]) > 200
    np.testing.assert_equal(tuple(actual), tuple(expected))
