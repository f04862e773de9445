import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from gamma_hloc import Matches
from gamma_hloc.matching.acceptance import ACCEPTANCE_PATH
from gamma_hloc.network.layers import make_grid
from gamma_hloc.network.semantic import TOKEN_WIDTH, SemanticHead
from gamma_hloc.training.acceptance import Example, classify_matches, fit_logistic_model
from gamma_hloc.training.semantic_head import TokenPair, compute_pair_loss, train_semantic_head


@given(st.floats(-1, 1), st.floats(0.5, 2), st.floats(-50, 50))
def test_the_logistic_fit_recovers_the_generating_model(bias, slope, offset):
    rng = np.random.default_rng(0)
    values, noise = rng.normal(size=(2, 4000))
    labels = rng.random(4000) < 1 / (1 + np.exp(-bias - slope * values))
    examples = [
        Example("trial", {"x": x + offset, "noise": y}, z) for x, y, z in zip(values, noise, labels, strict=True)
    ]
    model = fit_logistic_model(examples)
    assert (model["bias"] + offset * model["x"], model["x"], model.get("noise", 0)) == pytest.approx(
        (bias, slope, 0), abs=0.2
    )


def test_a_statistic_with_a_negative_weight_is_dropped():
    values = np.random.default_rng(0).normal(size=(500, 2))
    assert fit_logistic_model([Example("trial", {"x": x, "y": y}, x > y) for x, y in values]).keys() == {"bias", "x"}


def test_matches_are_classified_by_the_reference_near_them():
    xy = make_grid(10, 10).numpy() * 20
    matches, reference = Matches.from_points(xy, xy + 30, np.ones(100)), np.hstack([xy + 2, xy + 32])
    assert classify_matches(matches, reference, 500) is True
    assert classify_matches(matches, np.hstack([xy, xy]), 500) is False
    assert classify_matches(matches, None, 500) is False
    assert classify_matches(matches, reference + 400, 500) is None


def test_the_semantic_head_learns_to_ignore_nuisance_channels():
    torch.manual_seed(0)

    def make_pair():
        shared, xy = torch.randn(32, 6, 6), make_grid(6, 6)
        return TokenPair(*(torch.cat([shared, 1.5 * torch.randn(TOKEN_WIDTH - 32, 6, 6)]) for _ in range(2)), xy, xy)

    head, held_out = train_semantic_head([make_pair() for _ in range(300)], steps=150), make_pair()
    before, after = (compute_pair_loss(x, held_out, np.random.default_rng(0))[1] for x in (SemanticHead().eval(), head))
    assert before < 0.3 < 0.7 < after


def test_the_pipeline_writes_models_that_replace_the_shipped_ones(training_data, tmp_path, monkeypatch):
    data = shutil.copytree(training_data, tmp_path / "data")
    (labels,) = data.glob("labels/*.npz")
    shutil.copy(labels, labels.with_stem("copy"))
    shutil.copytree(data / "multiview" / labels.stem, data / "multiview/copy")
    (recipe := tmp_path / "recipe.toml").write_text("[data]\nsize = 112\nmix = { warps = 1.0, multiview = 1.0 }")
    for model in ("semantic", "acceptance"):
        arguments = [model, recipe, "--data", data, "--output", tmp_path / model, "--pairs", 2, "--steps", 2]
        monkeypatch.setattr(sys, "argv", ["train_heads.py", *map(str, arguments)])
        assert runpy.run_path(ROOT / "pipelines/train_heads.py")["main"]() == 0
    SemanticHead().load_state_dict(safetensors.torch.load_file(tmp_path / "semantic"))
    fitted, shipped = (json.loads(path.read_text()) for path in (tmp_path / "acceptance", ACCEPTANCE_PATH))
    assert {"trial", "hypothesis"} <= fitted.keys() <= shipped.keys()
    assert all(np.isfinite(list(model.values())).all() and "bias" in model for model in fitted.values())
