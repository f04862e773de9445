"""Fine and sub-pixel matching, in windows of the fine maps."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gamma_hloc.network.config import FINE_STRIDE, NetworkConfig
from gamma_hloc.network.layers import (
    compute_descriptor_scales,
    gather_tokens,
    make_grid,
    normalize_descriptors,
    to_tokens,
    zero_initialize,
)


class FineMatches(NamedTuple):
    xy0: Tensor  # (B, M, 2), pixels
    xy1: Tensor  # (B, M, 2), pixels
    confidence: Tensor  # (B, M)
    log_probability: Tensor  # (B, M, W * W), over the positions in window 1 of the center of window 0


def round_to_fine_cell(xy: Tensor) -> Tensor:
    """Return the fine cell on which the window around pixel `xy` is centered."""
    return (xy / FINE_STRIDE).round()


class MixerLayer(nn.Module):
    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.across_tokens = nn.Sequential(
            nn.Linear(token_count, token_count), nn.GELU(), nn.Linear(token_count, token_count)
        )
        self.across_channels = nn.Sequential(
            nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width)
        )
        zero_initialize(self.across_tokens[-1])
        zero_initialize(self.across_channels[-1])

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across_tokens(x.mT.contiguous()).mT
        return x + self.across_channels(x)


class FineMatcher(nn.Module):
    window_offsets: Tensor

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        width, side = config.fine_width, config.window
        self.register_buffer("window_offsets", make_grid(side, side) - side // 2, persistent=False)
        self.mixer = nn.Sequential(*(MixerLayer(2 * side**2, width) for _ in range(config.mixer_layers)))
        # Without a mixer, a projection would be redundant with the decoder's last linear layer.
        self.project = nn.Linear(width, width, bias=False) if config.mixer_layers else nn.Identity()
        self.subpixel = nn.Sequential(
            nn.Linear(2 * width, 2 * width, bias=False), nn.ReLU(), nn.Linear(2 * width, 4, bias=False)
        )
        zero_initialize(self.subpixel[-1])
        if config.anchored:
            self.trust = nn.Sequential(nn.Linear(2 * width + 4, width), nn.ReLU(), nn.Linear(width, 1))
            zero_initialize(self.trust[-1])

    def forward(self, fine0: Tensor, fine1: Tensor, xy0: Tensor, xy1: Tensor) -> FineMatches:
        """Refine (B, M, 2) initial matches. An anchored network returns `xy0` unchanged."""
        config, center_index = self.config, len(self.window_offsets) // 2
        center0, center1 = round_to_fine_cell(xy0), round_to_fine_cell(xy1)
        center_only = config.anchored and not config.mixer_layers
        windows0 = _gather_windows(
            fine0, center0, self.window_offsets[center_index : center_index + 1] if center_only else self.window_offsets
        )
        windows1 = _gather_windows(fine1, center1, self.window_offsets)
        if config.mixer_layers:
            windows0, windows1 = self.mixer(torch.cat([windows0, windows1], 2)).chunk(2, 2)
            if config.anchored:
                windows0 = windows0[:, :, center_index : center_index + 1]
        descriptors0 = normalize_descriptors(self.project(windows0), config.cosine, config.fine_temperature)
        projected1 = self.project(windows1)
        logits = (descriptors0 @ projected1.mT) * compute_descriptor_scales(
            projected1, config.cosine, config.fine_temperature
        ).mT
        log_probability = logits.log_softmax(-1)
        best_score, index = (
            (log_probability if config.anchored else log_probability + logits.log_softmax(-2)).flatten(2).max(-1)
        )
        index0, index1 = index // len(self.window_offsets), index % len(self.window_offsets)
        peak_features = [
            gather_tokens(w.flatten(0, 1), i.reshape(-1, 1)) for w, i in ((windows0, index0), (windows1, index1))
        ]
        subpixel0, subpixel1 = (
            (self.subpixel(torch.cat(peak_features, -1)).float().tanh() / 2).view(*index.shape, 2, 2).unbind(2)
        )
        if not config.anchored:
            refined = (
                center0 + self.window_offsets[index0] + subpixel0,
                center1 + self.window_offsets[index1] + subpixel1,
            )
            return FineMatches(
                refined[0] * FINE_STRIDE,
                refined[1] * FINE_STRIDE,
                best_score.exp(),
                log_probability[:, :, center_index],
            )

        peak_neighborhood = (self.window_offsets[:, None] - self.window_offsets).abs().amax(-1) <= 1
        weights = log_probability[:, :, 0].exp() * peak_neighborhood[index1]
        peak_mass = weights.sum(-1)
        expected_offset = (weights[..., None] * self.window_offsets).sum(-2) / peak_mass[..., None]
        # Both sub-pixel offsets, and the offset of xy0 from its fine cell, are applied to xy1.
        refined_xy1 = (center1 + expected_offset + subpixel1 - subpixel0 - center0) * FINE_STRIDE + xy0
        # The confidence is predicted from the two descriptors and the sharpness of the correlation peak.
        descriptor0 = descriptors0[:, :, 0]
        descriptor1 = normalize_descriptors(
            self.project(peak_features[1]), config.cosine, config.fine_temperature
        ).view_as(descriptor0)
        similarity = logits[:, :, 0] * config.fine_temperature
        statistics = torch.stack(
            [similarity.amax(-1), similarity.mean(-1), peak_mass, expected_offset.abs().amax(-1) / config.window], -1
        )
        confidence_logit = self.trust(
            torch.cat([descriptor0, descriptor0 * descriptor1, 3 * statistics.to(descriptor0.dtype)], -1)
        ).float()[..., 0]
        return FineMatches(
            xy0, refined_xy1, (confidence_logit + peak_mass.logit(0.01)).sigmoid(), log_probability[:, :, 0]
        )


def _gather_windows(fine_bchw: Tensor, centers_bm2: Tensor, offsets_w2: Tensor) -> Tensor:
    """Return the (B, M, W, C) features around each center, with replicate padding."""
    height, width = fine_bchw.shape[-2:]
    x, y = (centers_bm2[:, :, None] + offsets_w2).long().unbind(-1)
    index = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    return gather_tokens(to_tokens(fine_bchw), index.flatten(1)).unflatten(1, index.shape[1:])
