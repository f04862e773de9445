"""A smooth displacement field from weighted matches, encoded as additional descriptor channels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.network.config import COARSE_STRIDE
from gamma_hloc.network.layers import FREQUENCY_COUNT, make_frequencies, make_grid, to_feature_map, to_tokens

_BLOCK_SIZE = 4  # side of a block in cells; each block has one affine fit
_WEIGHT_EXPONENT = 4  # applied to match probabilities, since an outlier costs more than an inlier gains
_REWEIGHTING_ITERATIONS = 2
_MAX_LOGIT = 3.0  # a stronger prior would suppress the few matches at other depths, which constrain the pose
_HALF_AMPLITUDE_WEIGHT = 0.004  # the total weight at which the encoding has half its amplitude
# In pixels:
_KERNEL_RADIUS = 24.0  # the distance at which a match's weight falls to a quarter
_RIDGE = 9.0  # regularizes the Jacobian where the matches' standard deviation is below this
_ROBUST_SCALE = 12.0
_WAVELENGTHS = 600, 48


def _compute_moments(displacement: Tensor, xy: Tensor) -> Tensor:
    """Return the 14 per-cell products whose weighted sums determine an affine fit."""
    x, y, u, v = torch.cat([xy.expand_as(displacement), displacement], 1).split(1, 1)
    moments = [
        x,
        y,
        u,
        v,
        *(a * b for pair in ((x, y), (u, v)) for a in (x, y) for b in pair),
        u * u + v * v,
        torch.ones_like(x),
    ]
    return torch.cat(moments, 1).contiguous(memory_format=torch.channels_last)


def _fit_affine_field(moments: Tensor, weight: Tensor, kernel: Tensor, centers: Tensor) -> Tensor:
    """Fit by moving least squares. Returns (B, 4, H, W): displacement, residual variance and total weight."""
    blocks = F.avg_pool2d(weight * moments, _BLOCK_SIZE, ceil_mode=True, divisor_override=1)
    sums = kernel @ to_tokens(blocks)
    total_weight = sums[..., -1:]
    mean_xy, mean_displacement, xy_moment, cross_moment, square_moment, _ = (sums / total_weight).split(
        [2, 2, 4, 4, 1, 1], -1
    )
    covariance = xy_moment.unflatten(-1, (2, 2)) - mean_xy[..., None] * mean_xy[..., None, :]
    cross_covariance = cross_moment.unflatten(-1, (2, 2)) - mean_xy[..., None] * mean_displacement[..., None, :]
    jacobian = torch.linalg.solve_ex(
        covariance + _RIDGE**2 * torch.eye(2, device=moments.device), cross_covariance
    ).result
    fitted = mean_displacement + ((centers - mean_xy)[..., None] * jacobian).sum(-2)
    variance = (
        square_moment
        - mean_displacement.square().sum(-1, keepdim=True)
        - (jacobian * cross_covariance).sum((-1, -2))[..., None]
    )
    block_fit = to_feature_map(torch.cat([fitted, variance.clamp_min(0), total_weight], -1), blocks)
    return F.interpolate(block_fit, scale_factor=_BLOCK_SIZE, mode="bilinear")[
        ..., : moments.shape[2], : moments.shape[3]
    ]


def encode_expected_positions(displacement_b2hw: Tensor, probability_b1hw: Tensor) -> Tensor:
    """Return (B, 2 FREQUENCY_COUNT, H, W) Fourier features of the midpoint between each cell and its expected match.

    Two cells that predict each other share their midpoint, so their features have a large dot product. High
    frequencies are attenuated where nearby matches disagree, and all frequencies where there are no matches.
    """
    device, (rows, columns) = displacement_b2hw.device, displacement_b2hw.shape[2:]
    with torch.autocast(device.type, enabled=False):
        xy = to_feature_map(COARSE_STRIDE * make_grid(rows, columns, device)[None], displacement_b2hw)
        centers = COARSE_STRIDE * (
            _BLOCK_SIZE * make_grid(-(-rows // _BLOCK_SIZE), -(-columns // _BLOCK_SIZE), device) + (_BLOCK_SIZE - 1) / 2
        )
        kernel = torch.cdist(centers, centers).div_(_KERNEL_RADIUS).square_().add_(1).square_().reciprocal_()
        moments, weight = _compute_moments(displacement_b2hw, xy), probability_b1hw**_WEIGHT_EXPONENT + 1e-12
        fit = _fit_affine_field(moments, weight, kernel, centers)
        for _ in range(_REWEIGHTING_ITERATIONS):
            squared_residual = (fit[:, :2] - displacement_b2hw).square().sum(1, keepdim=True)
            fit = _fit_affine_field(
                moments, weight / (1 + squared_residual / _ROBUST_SCALE**2).square(), kernel, centers
            )
        expected, variance, total_weight = to_tokens(fit).split([2, 1, 1], -1)
        frequencies = make_frequencies(*_WAVELENGTHS, device)
        phases = (to_tokens(xy) + expected / 2) @ frequencies
        amplitude = (
            (_MAX_LOGIT / FREQUENCY_COUNT) ** 0.5
            * total_weight
            / (total_weight + _HALF_AMPLITUDE_WEIGHT)
            / (1 + variance * frequencies.square().sum(0) / 8)
        )
        return to_feature_map(torch.cat([amplitude * phases.cos(), amplitude * phases.sin()], -1), displacement_b2hw)
