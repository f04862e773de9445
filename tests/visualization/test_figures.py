import numpy as np
import pytest
from PIL import Image

from gamma_hloc import Matches, draw_matches
from gamma_hloc.visualization.selection import compute_selection_mask

PAIR = "view1.png", "view3.png"


def test_index_network_selects_texture_rather_than_sky(scene, matcher):
    for sky in (np.s_[:152], np.s_[152:]):
        image = scene.views["view2.png"].pixels.copy()
        image[sky] = 200
        mask = np.kron(compute_selection_mask(matcher, image), np.ones((8, 8)))
        assert mask[sky].mean() < 0.15
        assert mask.mean() == pytest.approx(matcher.network.config.keep_fraction, abs=0.01)


def test_match_figure_is_saved(scene, matcher, tmp_path):
    paths = [scene.images / name for name in PAIR]
    figure = draw_matches(*paths, matcher(*paths), tmp_path / "new/figure.png")
    assert Image.open(tmp_path / "new/figure.png").size == figure.size
    assert (np.asarray(figure) != np.asarray(draw_matches(*paths, Matches.empty()))).mean() > 0.01
