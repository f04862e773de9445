"""Backbones, from an image in [0, 1] to feature maps at 1/2, 1/4 and 1/8 resolution."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from gamma_hloc.network.layers import make_conv, max_pool, to_grayscale, upsample

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225
_TIMM_NAME_PATTERNS = {
    r"^stem\.": "downsample_layers.0.",
    r"^stages\.(\d+)\.downsample\.": r"downsample_layers.\1.",
    r"\.blocks\.": ".",
    r"\.conv_dw\.": ".dwconv.",
    r"\.mlp\.fc": ".pwconv",
    r"\.mlp\.grn\.weight": ".grn.gamma",
    r"\.mlp\.grn\.bias": ".grn.beta",
}


class FeaturePyramid(NamedTuple):
    half: Tensor | None
    quarter: Tensor
    coarse: Tensor


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a (B, C, H, W) map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalResponseNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, 1, width))
        self.beta = nn.Parameter(torch.zeros(1, 1, 1, width))

    def forward(self, x_bhwc: Tensor) -> Tensor:
        energy = x_bhwc.square().sum((1, 2), keepdim=True).float().sqrt()
        gain = 1 + self.gamma * energy / (energy.mean(-1, keepdim=True) + 1e-6)
        return torch.addcmul(self.beta.to(x_bhwc.dtype), x_bhwc, gain.to(x_bhwc.dtype))


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = nn.Linear(width, 4 * width)
        self.grn = GlobalResponseNorm(4 * width)
        self.pwconv2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.pwconv1(self.norm(self.dwconv(x).permute(0, 2, 3, 1))))
        return x + self.pwconv2(self.grn(hidden)).permute(0, 3, 1, 2)


class ConvNeXtTrunk(nn.Module):
    """The first two stages of ConvNeXtV2-N, on RGB."""

    color = True
    mean: Tensor
    std: Tensor

    def __init__(self, coarse_width: int) -> None:
        super().__init__()
        self.quarter_width = coarse_width // 2
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)
        self.downsample_layers = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(3, 80, 4, 4), ChannelNorm(80, eps=1e-6)),
                nn.Sequential(ChannelNorm(80, eps=1e-6), nn.Conv2d(80, 160, 2, 2)),
            ]
        )
        self.stages = nn.ModuleList(nn.Sequential(ConvNeXtBlock(width), ConvNeXtBlock(width)) for width in (80, 160))
        self.to_quarter = make_conv(80, self.quarter_width, 1)
        self.to_coarse = make_conv(160, coarse_width, 1)

    def forward(self, image: Tensor) -> FeaturePyramid:
        x = ((image - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        quarter = self.stages[0](self.downsample_layers[0](x))
        eighth = self.stages[1](self.downsample_layers[1](quarter))
        return FeaturePyramid(None, self.to_quarter(quarter), self.to_coarse(eighth))

    def load_pretrained(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the first two stages of a ConvNeXtV2-N, with the tensor names of timm or of the original code."""
        if "stem.0.weight" in tensors:
            tensors = {_convert_timm_name(name): x for name, x in tensors.items()}
        # timm stores the pointwise layers as 1 x 1 convolutions, and the response norm as vectors.
        state = {
            name: tensors[name].reshape(x.shape)
            for name, x in self.state_dict().items()
            if name.startswith(("downsample_layers.", "stages."))
        }
        self.load_state_dict(state, strict=False)


def _convert_timm_name(name: str) -> str:
    for pattern, replacement in _TIMM_NAME_PATTERNS.items():
        name = re.sub(pattern, replacement, name)
    return name


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = make_conv(in_channels, out_channels, stride=stride)
        self.conv2 = make_conv(out_channels, out_channels)
        self.downsample = make_conv(in_channels, out_channels, 1, stride=stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).add_(self.downsample(x)).relu_()


def normalize_local_contrast(image_b1hw: Tensor) -> Tensor:
    """Standardize each pixel by the mean and standard deviation of its 40 x 40 neighborhood."""

    def compute_local_mean(x: Tensor) -> Tensor:
        blocks = F.avg_pool2d(F.avg_pool2d(x, 8), 5, 1, 2, count_include_pad=False)
        return F.interpolate(blocks, x.shape[-2:], mode="bilinear")

    detail = image_b1hw - compute_local_mean(image_b1hw)
    return detail * torch.rsqrt(compute_local_mean(detail.square()) + 0.02**2)


class ResNetTrunk(nn.Module):
    """ResNet-18 up to `layer3`, without batch norms, on luma and local contrast.

    `layer3` is at 1/16 resolution, and gives each coarse cell a receptive field of about 200 pixels.
    """

    color = False
    half_width = quarter_width = 64

    def __init__(self, coarse_width: int) -> None:
        super().__init__()
        self.conv1 = make_conv(2, 64, 7, stride=2)
        self.layer1 = nn.Sequential(ResidualBlock(64, 64), ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(ResidualBlock(64, 128), ResidualBlock(128, 128))
        self.layer3 = nn.Sequential(ResidualBlock(128, 256), ResidualBlock(256, 256))
        self.from_eighth = make_conv(128, coarse_width, 1)
        self.from_sixteenth = make_conv(256, coarse_width, 1)
        self.blend = make_conv(coarse_width, coarse_width)

    def forward(self, image: Tensor) -> FeaturePyramid:
        luma = to_grayscale(image)
        x = torch.empty(len(luma), 2, *luma.shape[2:], device=luma.device, memory_format=torch.channels_last)
        x[:, :1], x[:, 1:] = (luma - 0.45) / 0.225, normalize_local_contrast(luma)
        half = self.conv1(x).relu_()
        quarter = self.layer1(max_pool(half))
        eighth = self.layer2(quarter)
        coarse = self.from_eighth(eighth) + upsample(self.from_sixteenth(self.layer3(eighth)), eighth)
        return FeaturePyramid(half, quarter, coarse + self.blend(F.relu(coarse)))

    def load_pretrained(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a ResNet-18 in torchvision's layout, and fuse each batch norm into the preceding convolution."""
        state: dict[str, Tensor] = {}
        for name, layer in self.named_modules():
            if not (isinstance(layer, nn.Conv2d) and name.startswith(("conv", "layer"))):
                continue
            conv, norm = (name, name.replace("conv", "bn")) if "conv" in name else (f"{name}.0", f"{name}.1")
            mean, variance, gain, shift = (
                tensors[f"{norm}.{x}"] for x in ("running_mean", "running_var", "weight", "bias")
            )
            weight: Tensor
            weight, bias = fuse_conv_bn_weights(tensors[f"{conv}.weight"], None, mean, variance, 1e-5, gain, shift)
            if layer is self.conv1:  # from RGB to luma and local contrast
                weight = weight.sum(1, keepdim=True) * weight.new_tensor([0.3, 0.5])[:, None, None]
            state |= {f"{name}.weight": weight, f"{name}.bias": bias}
        self.load_state_dict(state, strict=False)
