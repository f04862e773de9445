"""Jobs on a sequence, whose distant pairs are chained."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import IMAGE_SIZE, Scene, assert_same_files, make_job

from gamma_hloc.datasets.synthetic.demo import render_demo_views, save_views
from gamma_hloc.io import h5
from gamma_hloc.jobs.chaining import ChainGraph
from gamma_hloc.jobs.driver import run_job
from gamma_hloc.jobs.pair_matching import PairMatcher

ALL_PAIRS = list(itertools.combinations([f"frame{index}" for index in range(5, 15)], 2))


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    directory, views = tmp_path_factory.mktemp("sequence"), render_demo_views(8, IMAGE_SIZE)
    return Scene(directory, dict(zip(save_views(views, directory / "images"), views, strict=True)))


def run_and_record(job, matcher):
    """Run the job, and return the pairs that went to the network."""
    pairs, match_pair = [], PairMatcher.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PairMatcher, "__call__", lambda self, pair: pairs.append(pair) or match_pair(self, pair))
        run_job(job, matcher)
    return pairs


@pytest.fixture(scope="module")
def chained_run(sequence, matcher, tmp_path_factory):
    job = make_job(sequence.images, sequence.pairs, tmp_path_factory.mktemp("chained"))
    return job, run_and_record(job, matcher)


def test_chained_pairs_are_accurate(sequence, chained_run):
    job, network_pairs = chained_run
    chained_pairs = set(job.pairs) - set(network_pairs)
    assert len(chained_pairs) >= 5
    with h5.open_for_reading(job.matches) as file:
        for pair in chained_pairs:
            dense = h5.read_dense_matches(file, pair)
            assert np.median(sequence.compute_errors(pair, dense.xy0, dense.xy1)) < 0.3
            sequence.assert_matched(job, pair)


def test_shards_in_any_order_equal_one_run(chained_run, matcher, tmp_path):
    expected = chained_run[0]
    job = make_job(expected.images, expected.pairs[::-1], tmp_path, shard_count=3)
    assert [run_job(replace(job, shard_index=index), matcher) for index in (2, 0, 1)][-1]
    assert_same_files(job, expected)


def test_pair_without_a_chain_goes_to_the_network(sequence, matcher, tmp_path):
    images = shutil.copytree(sequence.images, tmp_path / "images")
    save_views(render_demo_views(3, IMAGE_SIZE, seed=1), images)
    shutil.copy(sequence.images / "view2.png", images / "view0.png")
    pairs = [("view0.png", "view1.png"), ("view1.png", "view3.png"), ("view0.png", "view3.png")]
    job = make_job(
        images, [*pairs, ("view2.png", "view4.png"), ("view5.png", "view6.png"), ("view6.png", "view7.png")], tmp_path
    )
    assert run_and_record(job, matcher)[2:].count(pairs[2]) == 1
    assert h5.read_match_counts(job.matches)[pairs[2]] > 200


@given(st.sets(st.sampled_from(ALL_PAIRS), min_size=20), st.data())
def test_dependencies_precede_their_pairs(pairs, data):
    requested = data.draw(st.sets(st.sampled_from(sorted(pairs))))
    neighbor_pairs, chained_pairs = ChainGraph(sorted(pairs)).find_dependencies(requested)
    assert all(int(name1[5:]) - int(name0[5:]) <= 2 for name0, name1 in neighbor_pairs)
    available = set(neighbor_pairs)
    for name0, name1 in chained_pairs:
        assert any(first == name0 and (middle, name1) in available for first, middle in neighbor_pairs)
        available.add((name0, name1))
    assert available <= pairs
