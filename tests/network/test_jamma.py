"""The comparison with the authors' code runs where JAMMA_SOURCE and MAMBA_SOURCE name checkouts of
leoluxxx/JamMa and state-spaces/mamba."""

import os
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import make_job, read_h5_datasets
from torch.nn import functional as F

from gamma_hloc import InputError, Matcher
from gamma_hloc.jobs.driver import run_job
from gamma_hloc.network.jamma import read_checkpoint


class FileToucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_cannot_run_code(tmp_path):
    torch.save(
        {"state_dict": {"backbone.lin_4.bias": torch.ones(2)}, "extra": FileToucher(tmp_path / "ran")},
        tmp_path / "a.ckpt",
    )
    with pytest.raises(InputError, match=r"a\.ckpt"):
        Matcher("jamma", weights=tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


def test_non_tensor_checkpoint_entries_are_ignored(tmp_path):
    extras = {"callbacks": {FileToucher: {"best": torch.tensor(0.5)}}, "options": types.SimpleNamespace(rate=1)}
    torch.save({"state_dict": {"backbone.lin_4.bias": torch.ones(2)}, **extras}, tmp_path / "a.ckpt")
    assert list(read_checkpoint(tmp_path / "a.ckpt")) == ["trunk.to_quarter.bias"]


def test_missing_weights_error_gives_the_download_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="leoluxxx/JamMa"):
        Matcher("jamma")


def load_reference_model():
    """The authors' network with seeded random weights, on mamba-ssm's own reference scan."""
    package = types.ModuleType("mamba_ssm")
    package.__path__ = [str(Path(os.environ["MAMBA_SOURCE"], "mamba_ssm"))]
    cuda_only = [
        "selective_scan_cuda",
        "mamba_ssm.ops.triton.layer_norm",
        "mamba_ssm.ops.triton.selective_state_update",
    ]
    stubs = {name: mock.MagicMock() for name in [*cuda_only, "src.utils.profiler"]}
    norms = types.SimpleNamespace(RMSNorm=torch.nn.RMSNorm, LayerNorm=torch.nn.LayerNorm)
    sys.modules.update(stubs | {"mamba_ssm": package, "mamba_ssm.ops.triton.layernorm_gated": norms})
    sys.path.insert(0, os.environ["JAMMA_SOURCE"])
    from mamba_ssm.modules import mamba_simple
    from mamba_ssm.ops.selective_scan_interface import selective_scan_ref

    package.Mamba, mamba_simple.selective_scan_fn = mamba_simple.Mamba, selective_scan_ref
    from demo.utlis import JamMa, cfg

    torch.manual_seed(0)
    with mock.patch("torch.hub.load_state_dict_from_url"), mock.patch("torch.nn.Module.load_state_dict"):
        model = JamMa(cfg, pretrained=None).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (
            tensor.ndim == 1 or "grn" in name
        ):  # constant tensors would hide swapped names
            tensor += 0.02 * torch.randn_like(tensor)
    model.matcher.coarse_matching.final_proj.weight *= 100  # random features are too similar to pass the thresholds
    model.matcher.fine_matching.fine_proj.weight *= 6
    return model


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    if not (os.environ.get("JAMMA_SOURCE") and os.environ.get("MAMBA_SOURCE")):
        pytest.skip("JAMMA_SOURCE and MAMBA_SOURCE do not name the authors' code")
    model, path = load_reference_model(), tmp_path_factory.mktemp("jamma") / "jamma.ckpt"
    torch.save({"state_dict": model.state_dict()}, path)
    yield model, path
    for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
        del sys.modules[name]


@pytest.mark.parametrize("height", [192, 128])
def test_matches_equal_those_of_the_authors_code(reference_model, scene, height):
    model, path = reference_model
    pixels = [scene.views[name].pixels[50 : 50 + height, 100:292] for name in scene.names[:2]]
    data = {}
    for side, image in enumerate(pixels):
        normalized = (torch.tensor(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        data[f"imagec_{side}"] = F.pad(normalized.permute(2, 0, 1)[None], (0, 0, 0, 192 - height))
        data[f"mask{side}"] = (torch.arange(24) < height // 8)[None, :, None].expand(1, 24, 24)
    model(data)
    expected = torch.cat([data["mkpts0_f"], data["mkpts1_f"]], 1).numpy()
    matches = Matcher("jamma", weights=path, size=192, precision="float32")(*pixels)
    assert len(matches) == len(expected) > 30
    assert abs(expected[:, None] - np.hstack([matches.xy0, matches.xy1])).max(2).min(1).max() < 0.01


def test_the_conf_runs_in_a_job(reference_model, scene, tmp_path):
    job = make_job(scene.images, scene.pairs[:2], tmp_path)
    assert run_job(job, Matcher("jamma", weights=reference_model[1], size=192))
    features, matches = read_h5_datasets(job.features), read_h5_datasets(job.matches)
    for name0, name1 in job.pairs:
        assert len(matches[f"{name0}/{name1}/scores"]) > 30
        assert len(matches[f"{name0}/{name1}/matches0"]) == len(features[f"{name0}/keypoints"]) > 0
