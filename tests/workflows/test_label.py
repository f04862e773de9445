import itertools

import numpy as np
import pytest
from support import SMALL_FLAGS, SMALL_OPTIONS, run_cli

from gamma_hloc import Matcher
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.workflows.chaining import chain_pairs


@pytest.mark.parametrize("flags", [["--two-view"], []], ids=["two-view", "sfm"])
def test_labels_without_a_model_are_accurate(scene, images, tmp_path, flags):
    assert run_cli("label", images, "--output", tmp_path / "data", "--pairs-an-image", 0.4, *SMALL_FLAGS, *flags) == 0
    labels = np.load(next((tmp_path / "data/labels").iterdir()))
    xy = labels["matches"][: labels["counts"][0]] / 2**16 * (400, 304, 400, 304) - 0.5
    assert 2 <= len(labels["pairs"]) <= 4
    assert np.median(scene.compute_errors(labels["names"][labels["pairs"][0]], xy[:, :2], xy[:, 2:])) < 0.3


def test_chained_pairs_are_accurate_and_new(scene):
    matcher, names = Matcher(**SMALL_OPTIONS), scene.names[:4]
    direct = {(a, b): matcher(scene.images / a, scene.images / b) for a, b in itertools.pairwise(names)}
    chained = chain_pairs(direct, lambda _: 1, 9)
    assert set(chained) == set(itertools.combinations(names, 2)) - set(direct)
    for pair, matches in chained.items():
        assert np.median(scene.compute_errors(pair, matches.xy0, matches.xy1)) < 0.6
    assert list(chain_pairs(direct, lambda _: 1, 1)) == [(names[0], names[3])]
    wrong = direct[names[1], names[2]]
    direct[names[1], names[2]] = Matches.from_points(wrong.xy0, wrong.xy1[::-1], wrong.confidence)
    assert not chain_pairs(direct, lambda _: 1, 9)
