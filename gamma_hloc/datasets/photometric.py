"""Photometric augmentation, sampled independently for each image of a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.utils.devices import upload_tensor

_BLUR_RADIUS = 4  # pixels


def _sample_noise_field(rng: np.random.Generator, like: Tensor, cells: int) -> Tensor:
    """Return smooth noise with about unit variance."""
    coarse = upload_tensor(rng.normal(0, 1, (len(like), 1, cells, cells)), like.device)
    return F.interpolate(coarse, like.shape[-2:], mode="bilinear", align_corners=True)


def _gaussian_blur(images: Tensor, sigmas_b: np.ndarray) -> Tensor:
    kernel = np.exp(
        -0.5 * (np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1) / sigmas_b.repeat(images.shape[1])[:, None]) ** 2
    )
    weight = upload_tensor(kernel / kernel.sum(1, keepdims=True), images.device)[:, None, None]
    planes = F.pad(images, [_BLUR_RADIUS] * 4, mode="replicate").flatten(0, 1)[None]
    return F.conv2d(F.conv2d(planes, weight, groups=len(weight)), weight.mT, groups=len(weight)).view_as(images)


def augment_photometric(rng: np.random.Generator, images_b3hw: Tensor, strength_b: np.ndarray, color: bool) -> Tensor:
    """Return (B, 3 or 1, H, W) images in [0, 1]. A strength of 1 is about the difference between day and night."""
    count, device = len(images_b3hw), images_b3hw.device

    def upload_per_image(values: np.ndarray) -> Tensor:
        return upload_tensor(values.reshape(count, -1, 1, 1), device)

    def sample_uniform(low: float, high: float, probability: float = np.inf) -> Tensor:
        """Zero for the images to which the augmentation is not applied."""
        return upload_per_image(rng.uniform(low, high, count) * (rng.random(count) < probability * strength_b))

    def sample_normal(std: float, channels: int = 1) -> np.ndarray:
        return rng.normal(0, std * strength_b[:, None], (count, channels))

    if color:
        images = images_b3hw * upload_per_image(np.exp(sample_normal(0.15, 3)))
    else:
        weights = np.array([0.3, 0.5, 0.2]) + sample_normal(0.35, 3) @ (np.eye(3) - 1 / 3)
        images = (images_b3hw * upload_per_image(weights)).sum(1, keepdim=True).clamp(0, 1)
    # Directional light: treat the brightness as a height map, and shade it from one side.
    height_map = _gaussian_blur(images.mean(1, keepdim=True), rng.uniform(0.6, 2, count))
    down, right = torch.gradient(height_map, dim=(2, 3))
    slope = down * upload_per_image(sample_normal(1)) + right * upload_per_image(sample_normal(1))
    images = images * (
        1 + 0.8 * (slope * (sample_uniform(0.1, 0.45, 0.35) / (slope.std((2, 3), keepdim=True) + 3e-3))).tanh()
    )
    # A non-monotonic tone curve, since materials change their order of brightness.
    images = (
        images + sample_uniform(0.04, 0.17, 0.35) * (images * sample_uniform(4, 11) + sample_uniform(0, 7)).sin()
    ).clamp(0, 1)
    images = (images - sample_uniform(0.3, 1.1, 0.06)).abs()  # lit windows, snow, thermal cameras
    shadow_field = (
        _sample_noise_field(rng, images, int(rng.integers(3, 10)))
        + 0.3 * _sample_noise_field(rng, images, 24)
        + sample_uniform(-0.8, 0.4)
    )
    images = images * (
        1 - sample_uniform(0.25, 0.65, 0.3) * (shadow_field * sample_uniform(5, 40)).sigmoid()
    )  # cast shadows
    texture = (
        height_map.roll(1, 0).mT - 0.5
    )  # another image provides the pattern of dappled light, reflections and wear
    exposure = upload_per_image(sample_normal(0.3)) + upload_per_image(abs(sample_normal(0.25))) * _sample_noise_field(
        rng, images, int(rng.integers(2, 9))
    )
    images = images * (exposure + sample_uniform(0.3, 1.3, 0.3) * texture).exp()
    subsampled = images[..., ::8, ::8].flatten(1)  # auto-exposure clips only the highlights
    white_level = subsampled.kthvalue(round(0.92 * subsampled.shape[1])).values.clamp_min(1)[:, None, None, None]
    images = (images / white_level).clamp(1e-4, 1) ** upload_per_image(np.exp(sample_normal(0.3)))
    images = images.lerp(sample_uniform(0, 1), sample_uniform(0.1, 0.75, 0.3))  # haze or dusk
    is_blurred, is_sharpened = rng.random((2, count)) < np.outer((0.25, 0.4), strength_b)
    blur_weight = np.where(is_blurred, 1, -rng.uniform(0.3, 1.2, count) * is_sharpened)
    images = images.lerp(_gaussian_blur(images, rng.uniform(0.5, 1.6, count)), upload_per_image(blur_weight))
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
    noise = torch.randn(images.shape, generator=generator, device=device)
    return images.addcmul(noise, upload_per_image(0.002 + 0.03 * strength_b * rng.random(count) ** 3)).clamp(0, 1)
