"""Tensor operations that several stages share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FREQUENCY_COUNT = 16


def make_conv(in_channels: int, out_channels: int, size: int = 3, *, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=bias)


def zero_initialize(layer: nn.Module) -> None:
    """Zero the last layer of a residual branch, so that the block starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def upsample(map_bchw: Tensor, like: Tensor) -> Tensor:
    """Upsample by 2, and crop to the spatial size of `like`."""
    with torch.autocast("cuda", enabled=False):  # autocast would promote the result to float32
        upsampled = F.interpolate(map_bchw, scale_factor=2.0, mode="bilinear")
    return upsampled[..., : like.shape[-2], : like.shape[-1]]


def to_tokens(map_bchw: Tensor) -> Tensor:
    """Reshape (B, C, H, W) to (B, HW, C), without a copy for a channels-last map."""
    return map_bchw.permute(0, 2, 3, 1).flatten(1, 2)


def to_feature_map(tokens_bnc: Tensor, like: Tensor) -> Tensor:
    return tokens_bnc.unflatten(1, like.shape[-2:]).permute(0, 3, 1, 2)


def gather_tokens(tokens_bnc: Tensor, index_bk: Tensor) -> Tensor:
    """Return the (B, K, C) tokens that `index_bk` selects in each batch item."""
    batch_offsets = torch.arange(len(index_bk), device=index_bk.device)[:, None] * tokens_bnc.shape[1]
    return tokens_bnc.flatten(0, 1).index_select(0, (index_bk + batch_offsets).flatten()).unflatten(0, index_bk.shape)


def make_grid(height: int, width: int, device: torch.device | str = "cpu") -> Tensor:
    """Return the (x, y) of each cell in row-major order, as float32 (HW, 2)."""
    xs, ys = (torch.arange(size, device=device, dtype=torch.float32) for size in (width, height))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1)


def make_frequencies(max_wavelength: float, min_wavelength: float, device: torch.device | str = "cpu") -> Tensor:
    """Return (2, FREQUENCY_COUNT) frequencies in radians per pixel, with directions spaced by the golden angle."""
    index = torch.arange(FREQUENCY_COUNT, device=device)
    wavelengths = max_wavelength * (min_wavelength / max_wavelength) ** (index / (FREQUENCY_COUNT - 1))
    return torch.stack([(2.39996 * index).cos(), (2.39996 * index).sin()]) * 2 * torch.pi / wavelengths


def to_grayscale(image_bchw: Tensor) -> Tensor:
    """Return the (B, 1, H, W) luma of a grayscale or RGB image."""
    if image_bchw.shape[1] == 1:
        return image_bchw
    red, green, blue = image_bchw.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def compute_descriptor_scales(features: Tensor, cosine: bool, temperature: float) -> Tensor:
    """Return the (..., 1) factors that make the dot product of two (..., C) features their matching logit."""
    if not cosine:
        return torch.full_like(features[..., :1], (features.shape[-1] * temperature) ** -0.5, dtype=torch.float32)
    return temperature**-0.5 / torch.linalg.vector_norm(features, dim=-1, keepdim=True).float().clamp_min(1e-6)


def normalize_descriptors(features: Tensor, cosine: bool, temperature: float) -> Tensor:
    return features * compute_descriptor_scales(features, cosine, temperature).to(features.dtype)


def max_pool(map_bchw: Tensor) -> Tensor:
    """3 x 3 max pooling with stride 2, for a non-negative map with even height and width."""
    if map_bchw.requires_grad or not map_bchw.is_cpu:
        return F.max_pool2d(map_bchw, 3, 2, 1)
    # Non-negative floats sort like their bits. This is 3x as fast as F.max_pool2d, which also computes indices.
    x = map_bchw.view(torch.int16 if map_bchw.itemsize == 2 else torch.int32)
    for _ in range(2):
        pooled = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        pooled[:, :, 1:].clamp_min_(x[:, :, 1:-1:2])
        x = pooled.mT
    return x.view(map_bchw.dtype)
