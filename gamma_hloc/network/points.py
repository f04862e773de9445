"""Keypoint detection: the two strongest corners of each coarse cell, with a learned bias towards Canny edges."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.network.config import COARSE_STRIDE, FINE_STRIDE
from gamma_hloc.network.layers import make_conv, make_grid, to_grayscale, to_tokens, zero_initialize

CELL_SIDE = COARSE_STRIDE // FINE_STRIDE  # fine cells along the side of a coarse cell
_PADDING_LOGIT = -50.0  # for positions outside the image


class CellPoints(NamedTuple):
    """The strongest point of each of the N cells, followed by the second strongest of each."""

    xy: Tensor  # (B, 2 N, 2), pixels
    strength: Tensor  # (B, 2 N), the log of the smaller eigenvalue of the structure tensor
    logits: Tensor  # (B, N, CELL_SIDE ** 2), over the fine cells of each coarse cell


def downsample_to_fine(image: Tensor) -> Tensor:
    """Return the luma at the fine resolution, low-pass filtered with (1, 2, 1)."""
    return binomial_blur(to_grayscale(image))[..., ::FINE_STRIDE, ::FINE_STRIDE]


def group_by_cell(fine_b1hw: Tensor, padding_value: float) -> Tensor:
    """Group a one-channel fine map by coarse cell, as (B, N, CELL_SIDE ** 2)."""
    half = CELL_SIDE // 2
    return to_tokens(F.pixel_unshuffle(F.pad(fine_b1hw, (half, -half, half, -half), value=padding_value), CELL_SIDE))


def make_cell_offsets(device: torch.device) -> Tensor:
    """Return the offsets of the entries of `group_by_cell` from their cell's center, in fine cells."""
    return make_grid(CELL_SIDE, CELL_SIDE, device) - CELL_SIDE // 2


def binomial_blur(x: Tensor) -> Tensor:
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = (x[..., :-2, :] + x[..., 2:, :]).add_(x[..., 1:-1, :], alpha=2)
    return (x[..., :-2] + x[..., 2:]).add_(x[..., 1:-1], alpha=2).div_(16)


def _compute_corner_response(image: Tensor) -> Tensor:
    """Return the log of the Shi-Tomasi response at the fine resolution."""
    x = F.pad(downsample_to_fine(image), (1, 1, 1, 1), mode="replicate")
    dx, dy = x[..., 1:-1, 2:] - x[..., 1:-1, :-2], x[..., 2:, 1:-1] - x[..., :-2, 1:-1]
    xx, yy, xy = binomial_blur(torch.cat([dx * dx, dy * dy, dx * dy], 1)).split(1, dim=1)
    return ((xx + yy - torch.hypot(xx - yy, 2 * xy)) / 2).clamp_min(1e-8).log()


class PointHead(nn.Module):
    def __init__(self, fine_width: int, learned: bool) -> None:
        super().__init__()
        self.preference = make_conv(fine_width, 1, 1) if learned else None
        if self.preference:
            zero_initialize(self.preference)

    def forward(self, image: Tensor, fine: Tensor) -> CellPoints:
        response = _compute_corner_response(image)
        padded = F.pad(response, (1, 1, 1, 1), mode="replicate")
        previous = torch.cat([padded[..., 1:-1, :-2], padded[..., :-2, 1:-1]], 1)
        following = torch.cat([padded[..., 1:-1, 2:], padded[..., 2:, 1:-1]], 1)
        is_peak = response >= torch.maximum(previous, following).amax(1, keepdim=True)
        # The bias is bounded, so that it ranks corners but cannot select a straight edge over a corner.
        preference = self.preference(fine.detach()).float().tanh() if self.preference else 0
        logits = group_by_cell(response + is_peak + 0.5 * preference, _PADDING_LOGIT)

        height, width = response.shape[-2:]
        offsets = make_cell_offsets(image.device)
        best = logits.argmax(-1)
        is_adjacent = (offsets[:, None] - offsets).abs().amax(-1) <= 1
        second = logits.masked_fill(is_adjacent[best], _PADDING_LOGIT + 1).argmax(-1)
        xy = (
            CELL_SIDE * make_grid(height // CELL_SIDE, width // CELL_SIDE, image.device).repeat(2, 1)
            + offsets[torch.cat([best, second], 1)]
        )
        index = (xy[..., 1] * width + xy[..., 0]).long()[:, None]
        center, low, high = (x.flatten(2).take_along_dim(index, 2).mT for x in (response, previous, following))
        subpixel = ((high - low) / (2 * (2 * center - low - high)).clamp_min(1e-3)).clamp(-0.49, 0.49)
        return CellPoints((xy + subpixel).clamp_min(0) * FINE_STRIDE, center[..., 0], logits)
