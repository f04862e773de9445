"""The configs have the keys of the toolbox's own, and the checks follow its benchmarks."""

from argparse import Namespace

import numpy as np
import pytest
from PIL import Image

from gamma_hloc import InputError
from gamma_hloc.adapters.immatch import ToolboxMatcher

CONFIG = {"class": "GamMa", "conf": "gamma_fast", "ckpt": None, "no_match_upscale": False, "eval_coarse": False}


@pytest.fixture
def paths(scene):
    return [str(scene.images / name) for name in scene.pairs[0]]


def test_matches_are_in_stored_pixels(scene, paths):
    matcher = ToolboxMatcher(Namespace(**CONFIG, imsize=320, match_threshold=0.3, qt_psize=48, pairs=["a.txt"]))
    assert (matcher.imsize, matcher.no_match_upscale) == (320, False)
    matches, points0, points1, scores = matcher.match_pairs(*paths)
    np.testing.assert_array_equal(matches, np.hstack([points0, points1]))
    assert len(scores) > 200
    assert scores.min() >= 0.3
    assert np.median(scene.compute_errors(scene.pairs[0], points0, points1)) < 0.4


@pytest.mark.parametrize(
    ("options", "expected_size"),
    [
        ({"imsize": [320, 256]}, (320, 256)),
        ({"imsize": 240, "value_to_scale": "min"}, (312, 240)),
        ({"imsize": 1024}, (400, 304)),
        ({"imsize": -1, "size": 400}, (400, 304)),
    ],
)
def test_no_match_upscale_returns_resized_coordinates_and_their_scale(scene, paths, options, expected_size):
    matcher = ToolboxMatcher(CONFIG | options | {"no_match_upscale": True})
    matches, points0, points1, scores, scale = matcher.match_pairs(*paths)
    np.testing.assert_allclose(scale, np.tile(np.divide(Image.open(paths[0]).size, expected_size), 2))
    np.testing.assert_array_equal(matches, np.hstack([points0, points1]))
    assert len(scores) > 200
    assert (matches.max(0) < np.tile(expected_size, 2)).all()
    assert np.median(scene.compute_errors(scene.pairs[0], points0 * scale[:2], points1 * scale[2:])) < 0.4


def test_eval_coarse_returns_points_of_the_coarse_grid(scene, paths):
    matches = ToolboxMatcher(CONFIG | {"imsize": 400, "eval_coarse": True}).match_pairs(*paths)[0]
    assert not (matches % 8).any()
    assert 1 < np.median(scene.compute_errors(scene.pairs[0], matches[:, :2], matches[:, 2:])) < 8


@pytest.mark.parametrize(
    "options", [{"imsize": [640]}, {"imsize": "640"}, {"imsize": [640, 0]}, {"value_to_scale": "mean"}, {"imsizes": 1}]
)
def test_invalid_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ToolboxMatcher(options)
