from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.matching.views import Cells
from gamma_hloc.network.config import JAMMA_CONFIG, NetworkConfig
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.layers import make_grid
from gamma_hloc.network.scanning import compute_scan_indices, make_fixed_scores
from gamma_hloc.network.weights import DEFAULT_WEIGHTS_PATH, load_network

shapes = st.tuples(st.integers(2, 12), st.integers(2, 12))


def count_parameters(config):
    return sum(parameter.numel() for parameter in GamMa(config).parameters())


def test_parameter_counts_match_the_papers():
    assert round(count_parameters(NetworkConfig()) / 1e6, 1) == 5.7
    assert count_parameters(JAMMA_CONFIG) == 5_657_440
    assert DEFAULT_WEIGHTS_PATH.stat().st_size <= 12e6


def test_blocks_have_the_parameter_names_of_mamba_ssm():
    names = set(GamMa(JAMMA_CONFIG).joint.blocks[0].mixer.state_dict())
    assert names == {"A_log", "D", "conv1d.bias", "dt_proj.bias"} | {
        f"{n}.weight" for n in ("in_proj", "conv1d", "x_proj", "dt_proj", "out_proj")
    }


def test_the_joint_stage_starts_as_the_identity_on_images_of_different_sizes():
    network = GamMa(NetworkConfig(coarse_width=32, fine_width=16))
    features = [network.extract_features(torch.rand(2, 3, *size)) for size in ((40, 72), (64, 24))]
    for fused, original in zip(network.match_coarse(*features)[:2], features, strict=True):
        torch.testing.assert_close(fused.coarse, original.coarse)


def test_coarse_descriptors_depend_on_the_other_image():
    network = load_network(DEFAULT_WEIGHTS_PATH)
    first, *others = (network.extract_features(torch.rand(1, 1, 64, 64)) for _ in range(3))
    assert not torch.allclose(*(network.match_coarse(first, x).features0.descriptors for x in others), atol=1e-4)


@torch.no_grad()
def test_forward_matches_a_batch_of_translated_images(scene):
    network = load_network(DEFAULT_WEIGHTS_PATH)
    image = torch.tensor(scene.views["view0.png"].pixels).permute(2, 0, 1) / 255
    translations = (19, 10), (4, 37)
    images1 = torch.stack([image[:, y : y + 160, x : x + 208] for x, y in translations])
    output = network(*map(network.extract_features, (image[:, :192, :224].expand(2, -1, -1, -1), images1)))
    errors = (output.xy0 - output.xy1 - torch.tensor(translations)[:, None]).norm(dim=-1)
    for pair_errors, is_mutual in zip(errors, output.is_mutual, strict=True):
        assert is_mutual.sum() > 300
        assert pair_errors[is_mutual].median() < 1
    assert output.confidence[errors < 1].mean() > output.confidence[errors > 8].mean() + 0.3


@pytest.mark.parametrize("consensus_width", [0, 16])
def test_forward_never_reads_tensor_values_on_the_host(consensus_width, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it rejects the meta device
    network = GamMa(NetworkConfig(coarse_width=32, fine_width=16, consensus_width=consensus_width), "reference")
    network.to("meta")  # its tensors have no values, so any synchronization raises
    images = (torch.rand(2, 3, *size, device="meta") for size in ((32, 48), (16, 32)))
    output = network(*map(network.extract_features, images))
    assert output.xy1.shape == (2, 24, 2)


@torch.no_grad()
def test_fine_matches_do_not_depend_on_the_chunk_size():
    network = load_network(DEFAULT_WEIGHTS_PATH)
    fused = network.match_coarse(*network.extract_features(torch.rand(2, 1, 64, 64)).split_pair())[:2]
    xy0, xy1 = 60 * torch.rand(2, 1, 50, 2)
    chunked, expected = (network.match_fine(*fused, xy0, xy1, chunk_size) for chunk_size in (7, None))
    torch.testing.assert_close(chunked, expected, atol=1e-3, rtol=1e-3)


@given(shapes, shapes, st.integers(0, 999))
def test_scans_keep_half_of_each_image_and_no_cell_twice(shape0, shape1, seed):
    count0, count1 = shape0[0] * shape0[1], shape1[0] * shape1[1]
    offsets = torch.rand(1, count0 + count1, generator=torch.Generator().manual_seed(seed))
    kept = torch.cat(compute_scan_indices(offsets, (shape0, shape1), NetworkConfig()), 1)[0]
    assert len(kept.unique()) == len(kept)
    assert abs(int((kept < count0).sum()) - count0 / 2) <= 2
    assert abs(int((kept >= count0).sum()) - count1 / 2) <= 2


def test_selection_follows_the_offsets_in_the_top_rows():
    offsets = torch.zeros(2, 8, 8)
    offsets[:, :4] = 0.01
    scans = compute_scan_indices(offsets.view(1, -1), ((8, 8), (8, 8)), NetworkConfig())
    assert (torch.cat(scans, 1) % 64 < 32).all()
    assert (scans[0][0] // 64).tolist() == ([0] * 4 + [1] * 4) * 2  # a scan alternates between the images


def test_offsets_reorder_the_scan_locally():
    offsets, config = torch.zeros(1, 128), NetworkConfig(keep_fraction=1)
    unshifted = compute_scan_indices(offsets, ((8, 8), (8, 8)), config)[0][0].tolist()
    offsets[0, unshifted[5]] = 0.6
    assert compute_scan_indices(offsets, ((8, 8), (8, 8)), config)[0][0].tolist().index(unshifted[5]) == 7


@pytest.mark.parametrize("consensus", [True, False])
def test_the_sequence_gradient_reaches_the_offsets_of_kept_cells(consensus):
    network = load_network(DEFAULT_WEIGHTS_PATH) if consensus else GamMa(NetworkConfig(coarse_width=128))
    maps, offsets = torch.randn(2, 1, 128, 8, 8), torch.rand(1, 128, requires_grad=True)
    for block in () if consensus else network.joint.blocks:
        torch.nn.init.normal_(block.mixer.out_proj.weight)
    outputs = [network.joint.match_putative(*maps, offsets).logit] if consensus else network.joint(*maps, offsets)
    sum(x.square().sum() for x in outputs).backward()
    kept = torch.cat(compute_scan_indices(offsets.detach(), ((8, 8), (8, 8)), network.config), 1)[0]
    assert offsets.grad[0].nonzero()[:, 0].tolist() == sorted(kept.tolist())


def test_random_selection_is_spatially_uniform():
    coarse = torch.zeros(1, 1, 60, 80)
    cells = Cells(torch.arange(4800), make_grid(60, 80).numpy())
    kept = cells.select_top(make_fixed_scores(coarse, NetworkConfig(selection="random"))[0], 0.5)
    block_fractions = torch.zeros(4800).index_fill(0, kept.indices, 1).view(6, 10, 8, 10).mean((1, 3))
    assert len(kept.indices) == 2400
    assert 0.3 < block_fractions.min() < block_fractions.max() < 0.7
    assert len(cells.select_top(make_fixed_scores(coarse, JAMMA_CONFIG)[0], 0.5).indices) == 4800
