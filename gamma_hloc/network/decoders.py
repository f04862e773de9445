"""Decoders from a trunk's feature pyramid to the fine map at 1/2 resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.network.layers import make_conv, upsample
from gamma_hloc.network.trunks import FeaturePyramid


class UpsamplingBlock(nn.Module):
    """Upsample by 2, as the sum of a bilinear interpolation and a transposed convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.smooth = make_conv(in_channels, out_channels)
        self.sharp = nn.ConvTranspose2d(in_channels, out_channels, 2, 2)
        self.blend = nn.Sequential(
            make_conv(out_channels, out_channels), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        deconvolved = self.sharp(x)
        return self.blend(upsample(self.smooth(x), deconvolved) + deconvolved)


class DeepDecoder(nn.Module):
    """JamMa's decoder: six wide convolutions from 1/8 to 1/2 resolution."""

    def __init__(self, quarter_width: int, coarse_width: int, fine_width: int) -> None:
        super().__init__()
        hidden_width = coarse_width // 2
        self.to_quarter = UpsamplingBlock(coarse_width, hidden_width)
        self.at_quarter = nn.Sequential(
            make_conv(quarter_width + hidden_width, hidden_width),
            nn.GELU(),
            make_conv(hidden_width, hidden_width),
            nn.GELU(),
        )
        self.to_half = UpsamplingBlock(hidden_width, fine_width)
        self.at_half = nn.Sequential(make_conv(fine_width, fine_width), nn.GELU(), make_conv(fine_width, fine_width))

    def forward(self, pyramid: FeaturePyramid) -> Tensor:
        quarter = self.at_quarter(torch.cat([pyramid.quarter, self.to_quarter(pyramid.coarse)], 1))
        return self.at_half(self.to_half(quarter))


class LightDecoder(nn.Module):
    """One narrow convolution per level, for a trunk that provides a map at 1/2 resolution."""

    def __init__(self, trunk_width: int, coarse_width: int, fine_width: int) -> None:
        super().__init__()
        self.from_coarse = make_conv(coarse_width, trunk_width, 1)
        self.at_quarter = make_conv(trunk_width, fine_width)
        self.from_half = make_conv(trunk_width, fine_width, 1)
        self.at_half = make_conv(fine_width, fine_width)

    def forward(self, pyramid: FeaturePyramid) -> Tensor:
        assert pyramid.half is not None
        quarter = upsample(self.from_coarse(pyramid.coarse), pyramid.quarter).add_(pyramid.quarter).relu_()
        half = self.from_half(pyramid.half).add_(upsample(self.at_quarter(quarter), pyramid.half))
        return self.at_half(F.relu(half)).add_(half)
