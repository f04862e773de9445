import json

import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from gamma_hloc.network.expectation import encode_expected_positions
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.layers import make_grid, to_tokens
from gamma_hloc.network.weights import DEFAULT_WEIGHTS_PATH, load_network, save_network
from gamma_hloc.training.config import read_config

ROWS, COLUMNS = 22, 30


@given(st.integers(0, 10**6), st.integers(-6, 6), st.integers(-6, 6))
def test_sparse_inliers_predict_the_match_of_every_cell(seed, right, down):
    generator = torch.Generator().manual_seed(seed)
    encodings = []
    for sign in (1, -1):
        is_inlier = torch.rand(1, 1, ROWS, COLUMNS, generator=generator) < 0.15
        noise = 100 * torch.randn(1, 2, ROWS, COLUMNS, generator=generator)
        displacement = (8.0 * sign * torch.tensor([right, down])[:, None, None]).where(is_inlier, noise)
        encodings.append(to_tokens(encode_expected_positions(displacement, 0.1 + 0.8 * is_inlier))[0])
    cells = make_grid(ROWS, COLUMNS)
    expected = cells + torch.tensor([right, down])
    visible = ((expected >= 0) & (expected < torch.tensor([COLUMNS, ROWS]))).all(1)
    residuals = (cells[(encodings[0] @ encodings[1].T).argmax(1)] - expected)[visible].abs().amax(1)
    assert (residuals <= 1).float().mean() > 0.95


def test_the_encoding_is_zero_without_inliers():
    assert encode_expected_positions(torch.ones(1, 2, 4, 6), torch.zeros(1, 1, 4, 6)).abs().max() < 1e-6


@torch.no_grad()
def test_the_default_weights_classify_putative_matches(scene):
    network = load_network(DEFAULT_WEIGHTS_PATH)
    image = torch.tensor(scene.views["view0.png"].pixels[..., 1])[None, None] / 255
    first = network.extract_features(image[..., :288, :368])
    shifted, other = (network.extract_features(x) for x in (image[..., 16:, 32:], image.flip(-1, -2)))
    overlapping, unrelated = (network.match_coarse(first, x).putative for x in (shifted, other))
    correct = (overlapping.displacement.abs() - torch.tensor([32, 16])).norm(dim=-1) < 12
    assert (overlapping.logit > 0).float().mean() > 0.5 > 2 * (unrelated.logit > 0).float().mean()
    assert correct[overlapping.logit > 0].float().mean() > 0.95


def test_a_header_without_consensus_fields_loads_with_their_defaults(tmp_path):
    network = GamMa(read_config(ROOT / "configs/shipped_stage2.toml").network)
    save_network(network, path := tmp_path / "weights.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["gamma_hloc"])
    del header["network"]["consensus_width"], header["network"]["merge_width"]
    path.write_bytes(safetensors.torch.save(safetensors.torch.load_file(path), {"gamma_hloc": json.dumps(header)}))
    torch.testing.assert_close(load_network(path).state_dict(), network.state_dict(), atol=1e-3, rtol=1e-3)
