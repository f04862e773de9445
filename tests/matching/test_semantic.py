"""These tests download facebook/dinov2-small once."""

import os

import numpy as np
import pytest
import torch
from support import run_python

from gamma_hloc import InputError, Matcher
from gamma_hloc.geometry.coordinates import transform_points
from gamma_hloc.matching.coarse_views import ViewTransform
from gamma_hloc.matching.search.options import DEFAULT_SEARCH_OPTIONS
from gamma_hloc.matching.search.proposals import UPRIGHT, propose_hypotheses
from gamma_hloc.matching.trials import run_trial
from gamma_hloc.network.semantic import MODEL_VARIABLE, SemanticEncoder, resolve_semantic_model

POINTS = np.mgrid[40:260:20, 40:220:20].reshape(2, -1).T.astype(np.float32)


@pytest.fixture(scope="module")
def semantic_matcher():
    return Matcher(size=400, device="cpu")


def sample_descriptors(matcher, image, xy, rotation=0):
    features = matcher.describe(image)
    geometry = ViewTransform(0.5, rotation).make_geometry(features.image)
    with matcher.inference_context():
        return features.sample_semantic(geometry, transform_points(geometry.from_image, xy))


def test_descriptors_identify_points_in_an_inverted_image(semantic_matcher, scene):
    pixels = scene.views["view0.png"].pixels
    first, second = (sample_descriptors(semantic_matcher, x, POINTS) for x in (pixels, 255 - pixels))
    errors = np.linalg.norm(POINTS[(first @ second.T).argmax(1)] - POINTS, axis=1)
    assert np.mean(errors < 25) > 0.8


def test_a_rotated_view_gets_the_descriptors_of_the_upright_image(semantic_matcher, scene):
    pixels = scene.views["view0.png"].pixels
    rotated_points = np.column_stack([POINTS[:, 1], pixels.shape[1] - 1 - POINTS[:, 0]])
    upright = sample_descriptors(semantic_matcher, pixels, POINTS)
    similarities = [
        (upright * sample_descriptors(semantic_matcher, np.rot90(pixels), rotated_points, rotation)).sum(1).mean()
        for rotation in (90, 0)
    ]
    assert similarities[0] > 0.93
    assert similarities[0] > similarities[1] + 0.1


def test_int8_descriptors_agree_with_float32(scene):
    image = torch.tensor(scene.views["view0.png"].pixels[:224, :280]).reshape(224, 280, -1)[None, None, ..., 0] / 255
    exact, quantized = (SemanticEncoder(resolve_semantic_model(), int8)(image) for int8 in (False, True))
    assert exact.shape == (1, 128, 16, 20)
    assert torch.cosine_similarity(exact, quantized).mean() > 0.93


def test_an_easy_pair_does_not_run_the_model(scene, monkeypatch):
    monkeypatch.setattr(SemanticEncoder, "__call__", None)
    assert len(Matcher(size=400)(*(scene.images / name for name in scene.pairs[0]))) > 200


def test_the_model_loads_from_a_named_directory(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").symlink_to(resolve_semantic_model())
    assert Matcher(semantic_model=tmp_path).digest == Matcher().digest
    monkeypatch.setenv(MODEL_VARIABLE, str(tmp_path))
    assert resolve_semantic_model() == tmp_path / "model.safetensors"


@pytest.mark.parametrize("content", [None, b"another model"])
def test_a_directory_without_the_model_is_refused(tmp_path, content):
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="facebook/dinov2-small"):
        Matcher(semantic_model=tmp_path)


def test_without_the_model_a_job_stops_before_matching(scene, tmp_path):
    code = f"""
from gamma_hloc import Matcher, cli
Matcher("gamma_fast"), Matcher(semantic=False), Matcher(search=False)
raise SystemExit(cli.main(["match", {str(scene.images)!r}, "--output", {str(tmp_path / "out")!r}]))"""
    result = run_python(
        "-c", code, check=False, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert MODEL_VARIABLE in line
    assert "semantic=false" in line
    assert not list(tmp_path.glob("out/*.h5*"))


def test_a_hard_pair_is_matched_in_bfloat16(scene, monkeypatch):
    monkeypatch.setattr("gamma_hloc.matching.features._SEMANTIC_SCALE", 0.27)  # emulated bfloat16 is slow
    monkeypatch.setattr("gamma_hloc.matching.matcher.choose_dtype", lambda *_: torch.bfloat16)
    matcher, pixels = Matcher(size=208, device="cpu"), scene.views["view0.png"].pixels
    features = matcher.describe(pixels), matcher.describe(255 - pixels)
    with matcher.inference_context():
        hypothesis = propose_hypotheses(features, DEFAULT_SEARCH_OPTIONS, UPRIGHT, use_semantic=True)[0]
        geometries = features[0].view.geometry, features[1].view.geometry
        trial = run_trial(*features, matcher.config, DEFAULT_SEARCH_OPTIONS, geometries, hypothesis.matches, True)
    for matches in (hypothesis.matches, trial.matches):
        assert np.median(np.linalg.norm(matches.xy0 - matches.xy1, axis=1)) < 4
