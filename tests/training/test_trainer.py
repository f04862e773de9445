import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT, TORCHRUN_ARGUMENTS, run_cli, run_python

from gamma_hloc import Matcher
from gamma_hloc.datasets.image_dataset import ImageDataset
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.weights import read_weights
from gamma_hloc.training.batches import create_sources, sample_batch
from gamma_hloc.training.config import DataConfig, Mix, TrainConfig, read_config
from gamma_hloc.training.initialization import initialize_network
from gamma_hloc.training.objective import Objective
from gamma_hloc.training.optimizer import Optimizer

CPU = torch.device("cpu")
TINY_OVERRIDES = [
    "data.size=64",
    "batch=2",
    "steps=4",
    "warmup_steps=1",
    "validation_pairs=2",
    "data.held_out=['held']",
]
RECIPE_ARGUMENTS = ROOT / "configs/finetune.toml", *(f"--set={change}" for change in TINY_OVERRIDES)


@pytest.mark.parametrize(
    "recipe",
    [
        "paper",
        "shipped",
        "shipped_stage1",
        "ablations/infonce",
        "ablations/no_index_network",
        "ablations/convnext_trunk",
    ],
)
def test_every_parameter_gets_a_gradient_and_the_loss_decreases(training_data, recipe):
    config = read_config(ROOT / f"configs/{recipe}.toml", ("warmup_steps=1", "network.coarse_width=64"))
    config = replace(config, data=DataConfig(size=64, mix=Mix(warps=1, rooms=1)))
    torch.manual_seed(0)
    network = GamMa(config.network).to(memory_format=torch.channels_last)
    objective, optimizer = Objective(network, config.loss, torch.float32), Optimizer(network, config)
    sources = create_sources(ImageDataset([training_data], CPU), config.data, False)
    batch, history = sample_batch(np.random.default_rng(1), sources, config.data, 2, network.trunk.color), []
    for step in range(5):
        history.append(objective(batch, 0))
        history[-1]["loss"].backward()
        assert step < 4 or [name for name, x in network.named_parameters() if x.grad is None or not x.grad.any()] == []
        optimizer.step(step, 0)
    assert history[-1]["loss"] < history[0]["loss"]
    assert {"coarse", "fine", "canny", "subpixel"} <= set(history[0])


def test_a_resumed_run_from_a_packed_file_equals_an_uninterrupted_one(training_data, tmp_path):
    assert run_cli("pack", training_data, "--output", tmp_path / "data.zip") == 0
    arguments = "train", *RECIPE_ARGUMENTS, "--data", tmp_path / "data.zip", "--device", "cpu", "--output"
    assert run_cli(*arguments, tmp_path / "uninterrupted") == 0
    assert run_cli(*arguments, tmp_path / "resumed", "--minutes", 0) == 0
    assert torch.load(tmp_path / "resumed/state.pt")["step"] == 1
    assert run_cli(*arguments, tmp_path / "resumed") == 0
    torch.testing.assert_close(
        *(read_weights(tmp_path / run / "weights.safetensors")[1] for run in ("uninterrupted", "resumed"))
    )
    assert Matcher(weights=tmp_path / "resumed/weights.safetensors").digest != Matcher().digest
    assert {"curves.png", "matches.png", "log.jsonl"} <= {path.name for path in (tmp_path / "resumed").iterdir()}


def test_a_state_of_format_1_resumes_with_its_own_network(training_data, tmp_path):
    arguments = (
        "train",
        *RECIPE_ARGUMENTS,
        "--data",
        training_data,
        "--device",
        "cpu",
        "--output",
        tmp_path,
        "--minutes",
        0,
    )
    old_settings = "merge_width=0", "consensus_width=0", "keep_fraction=0.5"
    assert run_cli(*arguments, *(f"--set=network.{change}" for change in old_settings)) == 0
    assert run_cli(*arguments) == 1
    state = torch.load(tmp_path / "state.pt") | {"format_version": 1}
    del state["network_config"]["merge_width"], state["network_config"]["consensus_width"]
    torch.save(state, tmp_path / "state.pt")
    for _ in range(2):
        assert run_cli(*arguments) == 0
    assert torch.load(tmp_path / "state.pt")["step"] == 3
    assert (
        read_weights(tmp_path / "weights.safetensors")[0] == read_config(ROOT / "configs/shipped_stage2.toml").network
    )


def test_merge_weights_transfer_across_widths_and_modules():
    narrow, unchanged, wide = (
        initialize_network(read_config(RECIPE_ARGUMENTS[0], changes))
        for changes in (("network.merge_width=32",), (), ("network.merge_width=192", "network.consensus_width=0"))
    )
    x = torch.randn(1, 128, 6, 6, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(wide.joint.merge(x), unchanged.context(x), atol=1e-3, rtol=1e-4)
    assert all((unchanged.context.gate.weight == row).flatten(1).all(1).any() for row in narrow.context.gate.weight)


def test_two_processes_train_without_pycolmap_or_kornia(training_data, tmp_path):
    (script := tmp_path / "bare.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['pycolmap', 'kornia', 'poselib']))\n"
        "from gamma_hloc.cli import main; sys.exit(main())"
    )
    run_python(
        *TORCHRUN_ARGUMENTS,
        script,
        "train",
        *RECIPE_ARGUMENTS,
        "--data",
        training_data,
        "--output",
        tmp_path,
        "--device",
        "cpu",
    )
    rows = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(row["step"], row["split"]) for row in rows] == [(4, "train"), (4, "held-out warps")]
    assert np.isfinite(rows[0]["loss"])


def test_non_finite_gradients_do_not_change_the_weights():
    layer = torch.nn.Linear(32, 32)
    optimizer = Optimizer(layer, TrainConfig(optimizer="muon", weight_decay=0))
    before = layer.weight.detach().clone()
    for value in (torch.inf, torch.nan):
        layer(torch.full((1, 32), value)).sum().backward()
        optimizer.step(100, 0)
    torch.testing.assert_close(layer.weight, before)


def test_muon_takes_the_same_step_in_float32_where_bfloat16_is_emulated(monkeypatch):
    steps, addmm, dtypes = [], torch.addmm, set()
    monkeypatch.setattr(torch, "addmm", lambda x, *rest, **more: dtypes.add(x.dtype) or addmm(x, *rest, **more))
    for dtype in (torch.bfloat16, torch.float32):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda dtype=dtype: dtype == torch.bfloat16)
        layer = torch.nn.Linear(64, 32)
        layer.weight.detach().zero_()
        layer.weight.grad = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
        Optimizer(layer, TrainConfig(optimizer="muon")).step(100, 0)
        assert dtypes == {dtype}
        dtypes.clear()
        steps.append(layer.weight.detach())
    assert (steps[0] - steps[1]).norm() < 0.05 * steps[0].norm()
