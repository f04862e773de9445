import kornia
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from gamma_hloc.network.consensus import PutativeMatches
from gamma_hloc.network.layers import make_grid
from gamma_hloc.network.points import downsample_to_fine
from gamma_hloc.training import losses


def test_canny_edges_agree_with_kornia(scene):
    image = torch.tensor(scene.views["view0.png"].pixels).permute(2, 0, 1)[None] / 255
    edges, expected = losses.canny_edges(image) > 0, kornia.filters.canny(downsample_to_fine(image), 0.1, 0.2)[1] > 0
    assert (edges & expected).sum() > 0.85 * max(edges.sum(), expected.sum())


def test_canny_loss_is_zero_on_the_edge_and_ignores_cells_without_one():
    edges, logits = torch.zeros(1, 1, 8, 8), torch.zeros(1, 4, 16, requires_grad=True)
    edges[0, 0, 5, 3] = 1  # in the last coarse cell, one fine cell left of its centre and one below
    losses.canny_loss(logits, edges, torch.ones(1, 4, dtype=torch.bool)).backward()
    assert not logits.grad[0, :3].any()
    exact = torch.zeros(1, 4, 16)
    exact[0, 3, 3 * 4 + 1] = 50
    assert losses.canny_loss(exact, edges, torch.ones(1, 4, dtype=torch.bool)) == pytest.approx(0, abs=1e-6)


def test_subpixel_loss_is_sampsons_error():
    essential = torch.tensor([[[0.0, -0.2, 0.1], [0.3, 0, -1], [-0.1, 1, 0]]])
    xy0 = torch.rand(1, 30, 2, generator=torch.Generator().manual_seed(0)) * 0.02
    xy1, known = xy0 + 0.003, torch.ones(1, 30, dtype=torch.bool)
    loss = losses.subpixel_loss(xy0, xy1, xy1, known, torch.eye(3).expand(1, 2, 3, 3), essential)
    torch.testing.assert_close(
        loss, kornia.geometry.sampson_epipolar_distance(xy0, xy1, essential).mean(), rtol=1e-3, atol=0
    )


def test_focal_loss_with_a_one_hot_target_matches_its_definition():
    probabilities, weights = torch.tensor([0.3, 0.1, 0.1, 0.1]), torch.tensor([1.0, 0, 0, 0])
    expected = -0.25 * 0.7**2 * torch.tensor(0.3).log()
    torch.testing.assert_close(losses.matching_loss(probabilities.log(), weights, focal=True), expected)


@given(st.integers(0, 999))
def test_coarse_loss_is_the_two_way_cross_entropy_of_the_visible_cells(seed):
    generator = torch.Generator().manual_seed(seed)
    descriptors0, descriptors1 = torch.randn(2, 1, 16, 8, generator=generator)
    true_cells, centers = torch.randperm(16, generator=generator), 8 * make_grid(4, 4)
    target = centers[true_cells][None]
    target[:, 10:] = torch.nan
    loss, nearest_xy = losses.coarse_loss(descriptors0, descriptors1, target, 4, focal=False)
    logits = descriptors0[0] @ descriptors1[0].T
    cross_entropy = F.cross_entropy(logits[:10], true_cells[:10]) + F.cross_entropy(
        logits.T[true_cells[:10]], torch.arange(10)
    )
    torch.testing.assert_close(loss, losses.FOCAL_ALPHA * cross_entropy, rtol=5e-3, atol=0)
    assert torch.equal(nearest_xy[0].float(), centers[logits.argmax(1)])


def test_fine_loss_interpolates_its_target_and_ignores_offsets_outside_the_window():
    log_probability = torch.randn(1, 3, 25, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    offsets, known = torch.tensor([[[1.0, -2], [5, 0], [0, 0]]]), torch.tensor([[True, True, False]])
    expected = -losses.FOCAL_ALPHA * log_probability[0, 0].view(5, 5)[1, 2:4].mean()
    torch.testing.assert_close(losses.fine_loss(log_probability, offsets, known, 5, focal=False), expected)


@pytest.mark.parametrize("exact", [False, True])
def test_consensus_loss_labels_matches_by_their_distance_to_the_target(exact):
    target = 8 * make_grid(4, 4)[None]
    target[0, 5] = torch.nan
    # A correct match from each image, a wrong match, and a match of a cell without a target.
    cells, matched_cells = torch.tensor([[[0, 16 + 2, 3, 5]], [[16 + 0, 2, 16 + 12, 16 + 5]]])
    logits, count = torch.tensor([[0.5, -1, 2, 3]]), 4 if exact else 3
    loss = losses.consensus_loss(PutativeMatches(cells, matched_cells, None, logits), target, torch.tensor([exact]), 4)
    labels = torch.tensor([1.0, 1, 0, 0])
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(logits[0, :count], labels[:count]))
