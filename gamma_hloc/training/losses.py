"""The four losses of the GamMa paper (coarse, fine, Canny and sub-pixel), and the consensus loss."""

import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry.projective import to_homogeneous
from gamma_hloc.network.config import COARSE_STRIDE, FINE_STRIDE
from gamma_hloc.network.consensus import PutativeMatches
from gamma_hloc.network.layers import gather_tokens, make_grid
from gamma_hloc.network.points import binomial_blur, downsample_to_fine, group_by_cell, make_cell_offsets

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
CANNY_THRESHOLDS = 0.1, 0.2
_HYSTERESIS_RADIUS = 8  # in fine cells: how far a weak edge may extend from a strong one
MAX_EPIPOLAR_ERROR = 1e-4  # larger errors are wrong matches, not imprecise ones


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum() / mask.sum().clamp_min(1)


def bilinear_targets(xy: Tensor, *, width: int, height: int) -> tuple[Tensor, Tensor]:
    """Return the indices and bilinear weights of the four grid cells around each (..., 2) position."""
    x, y = xy[..., 0].clamp(0, width - 1.001), xy[..., 1].clamp(0, height - 1.001)
    top_left = (y.floor() * width + x.floor()).long()
    right, down = x.frac(), y.frac()
    weights = torch.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down], -1)
    return torch.stack([top_left, top_left + 1, top_left + width, top_left + width + 1], -1), weights


def matching_loss(log_probability: Tensor, weights: Tensor, focal: bool) -> Tensor:
    """Focal loss or InfoNCE against a soft target over four cells."""
    cross_entropy = -(weights * log_probability).sum(-1)
    if not focal:
        return FOCAL_ALPHA * cross_entropy
    probability = torch.minimum(log_probability.detach().exp(), weights).sum(-1)
    return FOCAL_ALPHA * (1 - probability) ** FOCAL_GAMMA * cross_entropy


def coarse_loss(
    descriptors0: Tensor, descriptors1: Tensor, target_bn2: Tensor, side: int, focal: bool
) -> tuple[Tensor, Tensor]:
    """Return the loss over rows and columns, and the (B, N, 2) pixel of each cell's nearest neighbor."""
    known = target_bn2[..., 0].isfinite()
    target = target_bn2.nan_to_num() / COARSE_STRIDE
    cells, weights = bilinear_targets(target, width=side, height=side)
    # Two products and no float32 copy: this is memory-bound, and a softmax is fastest along rows.
    with torch.autocast(cells.device.type, enabled=False):
        forward, backward = (
            (a @ b.mT).log_softmax(-1) for a, b in ((descriptors0, descriptors1), (descriptors1, descriptors0))
        )
    cells0 = torch.arange(side**2, device=cells.device)[:, None]
    log_probabilities = (
        forward.gather(2, cells),
        backward.flatten(1).gather(1, (cells * side**2 + cells0).flatten(1)).view_as(cells),
    )
    rows, columns = (matching_loss(x.float(), weights, focal) for x in log_probabilities)
    best = forward.argmax(-1, keepdim=True)
    # Each pair is weighted by the square root of its visible cells, since pairs with little overlap are the hard ones.
    cell_weights = known / known.sum(1, keepdim=True).clamp_min(1).sqrt()
    loss = ((rows + columns) * cell_weights).sum() / cell_weights.sum().clamp_min(1)
    return loss, torch.cat([best % side, best // side], -1) * COARSE_STRIDE


def consensus_loss(putative: PutativeMatches, target_bn2: Tensor, exact_b: Tensor, side: int) -> Tensor:
    """Binary cross-entropy of the putative matches. In an exact pair, a cell without a target has no match."""
    cells0, cells1 = (
        putative.cells.minimum(putative.matched_cells),
        putative.cells.maximum(putative.matched_cells) - side**2,
    )
    residual = (gather_tokens(target_bn2, cells0) - COARSE_STRIDE * make_grid(side, side, cells1.device)[cells1]).norm(
        dim=-1
    )
    loss = F.binary_cross_entropy_with_logits(
        putative.logit, (residual < 1.5 * COARSE_STRIDE).float(), reduction="none"
    )
    return masked_mean(loss, residual.isfinite() | exact_b[:, None])


def canny_edges(image: Tensor) -> Tensor:
    """Return (B, 1, H/2, W/2) gradient magnitudes on the Canny edges, and zero elsewhere."""
    x = F.pad(binomial_blur(binomial_blur(downsample_to_fine(image))), (1, 1, 1, 1), mode="replicate")
    diff_x, down = x[..., 2:] - x[..., :-2], x[..., 2:, :] - x[..., :-2, :]
    dx, dy = (
        diff_x[:, :, :-2] + 2 * diff_x[:, :, 1:-1] + diff_x[:, :, 2:],
        down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:],
    )
    magnitude = torch.hypot(dx, dy)
    neighborhood = F.pad(magnitude, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)
    angle = (dy.atan2(dx) / (torch.pi / 4)).round() * (torch.pi / 4)
    neighbor_offset = (3 * angle.sin().round() + angle.cos().round()).long()[..., None]
    maxima = magnitude * (
        magnitude[..., None] >= neighborhood.gather(-1, torch.cat([4 + neighbor_offset, 4 - neighbor_offset], -1))
    ).all(-1)
    weak, edges = ((maxima > threshold).float() for threshold in CANNY_THRESHOLDS)
    for _ in range(_HYSTERESIS_RADIUS):
        edges = weak * F.max_pool2d(edges, 3, 1, 1)
    return magnitude * edges


def canny_loss(point_logits: Tensor, edges: Tensor, matched_bn: Tensor) -> Tensor:
    """L1 distance, in fine cells, from a cell's expected keypoint to its strongest edge, if it has one."""
    strongest, index = group_by_cell(edges, 0).max(-1)
    offsets = make_cell_offsets(edges.device)
    expected = (point_logits.softmax(-1)[..., None] * offsets).sum(-2)
    return masked_mean((expected - offsets[index]).abs().mean(-1), matched_bn & (strongest > 0))


def fine_loss(log_probability: Tensor, offset: Tensor, known: Tensor, window: int, focal: bool) -> Tensor:
    """`offset` is the true position, in pixels from the centre of the window."""
    cells, weights = bilinear_targets(offset / FINE_STRIDE + window // 2, width=window, height=window)
    in_window = offset.abs().amax(-1) <= FINE_STRIDE * (window // 2)
    return masked_mean(matching_loss(log_probability.gather(-1, cells), weights, focal), known & in_window)


def subpixel_loss(
    xy0: Tensor, xy1: Tensor, true_xy1: Tensor, known: Tensor, inverse_intrinsics: Tensor, essential: Tensor
) -> Tensor:
    """Squared Sampson error in normalized camera coordinates.

    A pair without cameras has no epipolar lines, and uses the distance to the true position instead.
    """
    ray0, ray1, true_ray1 = (
        to_homogeneous(xy) @ inverse_intrinsics[:, i].mT for i, xy in ((0, xy0), (1, xy1), (1, true_xy1))
    )
    line1, line0 = ray0 @ essential.mT, ray1 @ essential
    gradient_norm = line1[..., :2].square().sum(-1) + line0[..., :2].square().sum(-1)
    sampson = (ray1 * line1).sum(-1).square() / gradient_norm.clamp_min(1e-12)
    error = sampson.where(gradient_norm > 0, (ray1 - true_ray1).square().sum(-1) / 4)
    return masked_mean(error, known & (error < MAX_EPIPOLAR_ERROR))
