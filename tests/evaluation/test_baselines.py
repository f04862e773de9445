import numpy as np


def test_loftr_returns_stored_pixels(scene, monkeypatch):
    """Its weights may not be downloadable, so a random network with no threshold matches an image to itself."""
    import copy

    import kornia.feature
    import torch
    from kornia.feature.loftr.loftr import default_cfg

    from gamma_hloc.evaluation.baselines import LoftrMatcher

    config, build = copy.deepcopy(default_cfg), kornia.feature.LoFTR
    config["match_coarse"]["thr"] = 0
    torch.manual_seed(0)
    monkeypatch.setattr(kornia.feature, "LoFTR", lambda _: build(None, config))
    matcher = LoftrMatcher("cpu")
    image = matcher.describe(scene.views["view0.png"].pixels[:101, :131])
    matches = matcher.match(image, image)
    assert len(matches) > 10
    assert np.median(abs(matches.xy0 - matches.xy1)) < 4


def test_sparse_baselines_use_the_size_option(scene):
    from gamma_hloc.evaluation.baselines import create_matcher

    path = scene.images / "view0.png"
    small, full = (create_matcher("sift", **options).describe(path).stored_points for options in ({"size": 200}, {}))
    assert 0 < len(small) < 0.6 * len(full)
    assert small[:, 0].max() > 350
