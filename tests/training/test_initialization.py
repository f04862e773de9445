import pytest
import safetensors.torch
import torch
from support import ROOT

from gamma_hloc import InputError
from gamma_hloc.network.trunks import IMAGENET_MEAN
from gamma_hloc.training.config import read_config
from gamma_hloc.training.initialization import initialize_network


def create_timm_model(name):
    """Return a model whose biases, norms and statistics are all random, so that swapped tensors show."""
    timm = pytest.importorskip("timm", reason="timm is not installed")
    torch.manual_seed(0)
    model = timm.create_model(name).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.rand_like(tensor)
    return model


def load_trunk(recipe, weights):
    return initialize_network(read_config(ROOT / f"configs/{recipe}.toml", (f"trunk_weights={weights}",))).trunk


@torch.no_grad()
def test_convnext_loads_from_timm_and_from_the_original_layout(tmp_path, monkeypatch):
    model = create_timm_model("convnextv2_nano")
    from timm.models.convnext import checkpoint_filter_fn

    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    files = {("timm/convnextv2_nano.fcmae_ft_in1k", "model.safetensors"): tmp_path / "model.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    trunk, image = load_trunk("paper", ""), torch.rand(1, 3, 64, 96)
    normalized = (image - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    expected = trunk.to_coarse(model.stages[:2](model.stem(normalized)))
    torch.testing.assert_close(trunk(image).coarse, expected, atol=1e-4, rtol=1e-4)

    original = {name: x for name, x in trunk.state_dict().items() if not name.startswith("to_")}
    for name, tensor in checkpoint_filter_fn(original, model).items():  # timm's own reader of the original layout
        assert torch.equal(tensor, model.state_dict()[name])
    for name, checkpoint in (("meta.pt", {"model": original}), ("jamma_trunk.ckpt", original)):
        torch.save(checkpoint, tmp_path / name)
        torch.testing.assert_close(load_trunk("paper", tmp_path / name).state_dict(), trunk.state_dict())


@torch.no_grad()
def test_resnet_loads_with_fused_batch_norms(tmp_path):
    model = create_timm_model("resnet18")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    trunk, x = load_trunk("shipped_stage1", tmp_path / "model.safetensors"), torch.rand(1, 64, 16, 16)
    actual, expected = (each.layer3(each.layer2(each.layer1(x))) for each in (trunk, model))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    luma = torch.randn(1, 1, 16, 16)  # the two input channels share the summed RGB kernel, with weights 0.3 and 0.5
    expected = model.bn1(model.conv1(0.8 * luma.expand(1, 3, -1, -1)))
    torch.testing.assert_close(trunk.conv1(luma.expand(1, 2, -1, -1)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["other.pt", "list.pt", "text.pt", "text.safetensors", "empty.pt", "missing.pt"])
def test_an_invalid_trunk_file_raises_an_error_with_its_path(tmp_path, name):
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "other.pt")
    torch.save([1], tmp_path / "list.pt")
    for filename, text in (("text.pt", "<html>"), ("text.safetensors", "<html>"), ("empty.pt", "")):
        (tmp_path / filename).write_text(text)
    with pytest.raises(InputError, match=name):
        load_trunk("paper", tmp_path / name)


def test_trunk_weights_are_never_silently_ignored():
    with pytest.raises(InputError, match="trunk_weights needs"):
        load_trunk("finetune", "trunk.pt")
