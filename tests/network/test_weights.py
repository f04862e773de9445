import dataclasses
import json

import pytest
import safetensors.torch
import torch

from gamma_hloc import InputError, Matcher
from gamma_hloc.network.weights import DEFAULT_WEIGHTS_PATH, load_network, save_network


def test_weights_from_a_hugging_face_repository(monkeypatch):
    requests = []

    def download(repository, file):
        requests.append((repository, file))
        if repository == "no/such":
            raise RuntimeError("404 Client Error\nmore")
        return str(DEFAULT_WEIGHTS_PATH)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert (
        Matcher(weights="hf://owner/name").digest
        == Matcher(weights="hf://owner/name/sub/w.safetensors").digest
        == Matcher().digest
    )
    assert requests == [("owner/name", "gamma.safetensors"), ("owner/name", "sub/w.safetensors")]
    with pytest.raises(InputError, match=r"hf://no/such: 404 Client Error$"):
        Matcher(weights="hf://no/such")


def test_weights_round_trip(tmp_path):
    network = load_network(DEFAULT_WEIGHTS_PATH)
    save_network(network, tmp_path / "copy.safetensors")
    reloaded = load_network(tmp_path / "copy.safetensors")
    assert reloaded.config == network.config
    torch.testing.assert_close(reloaded.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("defect", ["empty", "truncated", "foreign", "incomplete", "nan", "newer"])
def test_invalid_weights_raise_an_error_with_the_path(tmp_path, defect):
    path, network = tmp_path / "bad.safetensors", load_network(DEFAULT_WEIGHTS_PATH)
    tensors = dict(network.state_dict())
    header = {"format_version": 99 if defect == "newer" else 1, "network": dataclasses.asdict(network.config)}
    if defect == "incomplete":
        del tensors["project.bias"]
    if defect == "nan":
        tensors["project.bias"] = tensors["project.bias"] * torch.nan
    data = safetensors.torch.save(tensors, None if defect == "foreign" else {"gamma_hloc": json.dumps(header)})
    path.write_bytes({"empty": b"", "truncated": data[:100_000]}.get(defect, data))
    with pytest.raises(InputError, match=r"bad\.safetensors"):
        load_network(path)
