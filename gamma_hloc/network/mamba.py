"""A residual Mamba-1 block, with the parameter names and shapes of `mamba_ssm.Mamba`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.kernels.scan import selective_scan
from gamma_hloc.network.layers import zero_initialize
from gamma_hloc.utils.types import ScanBackend

STATE_SIZE = 16
CONV_KERNEL_SIZE = 4


class Mamba(nn.Module):
    def __init__(self, width: int, scan: ScanBackend) -> None:
        super().__init__()
        inner_width, rank = 2 * width, math.ceil(width / 16)
        self.scan: ScanBackend = scan
        self.in_proj = nn.Linear(width, 2 * inner_width, bias=False)
        self.conv1d = nn.Conv1d(inner_width, inner_width, CONV_KERNEL_SIZE, groups=inner_width)
        self.x_proj = nn.Linear(inner_width, rank + 2 * STATE_SIZE, bias=False)
        self.dt_proj = nn.Linear(rank, inner_width)
        self.A_log = nn.Parameter(torch.arange(1.0, STATE_SIZE + 1).log().repeat(inner_width, 1))
        self.D = nn.Parameter(torch.ones(inner_width))
        self.out_proj = nn.Linear(inner_width, width, bias=False)
        # Step sizes are initialized log-uniformly in [0.001, 0.1], so that the channels cover many time scales.
        step = 10 ** torch.empty(inner_width).uniform_(-3, -1)
        self.dt_proj.bias.data = step.expm1().log()
        zero_initialize(self.out_proj)

    def forward(self, tokens_blc: Tensor) -> Tensor:
        u, gate = self.in_proj(tokens_blc).chunk(2, -1)
        # The causal convolution, as a 2-D one so that it stays channels-last.
        padded = F.pad(u, (0, 0, CONV_KERNEL_SIZE - 1, 0))[:, None].permute(0, 3, 1, 2)
        u = F.silu(F.conv2d(padded, self.conv1d.weight[:, :, None], self.conv1d.bias, groups=u.shape[-1]))[:, :, 0].mT
        step, b, c = self.x_proj(u).split([self.dt_proj.in_features, STATE_SIZE, STATE_SIZE], -1)
        step = F.softplus(F.linear(step, self.dt_proj.weight) + self.dt_proj.bias)
        y = selective_scan(u, step, -self.A_log.exp(), b, c, self.scan)
        return self.out_proj(torch.addcmul(y, u, self.D).to(gate.dtype) * F.silu(gate))


class MambaBlock(nn.Module):
    """Returns the residual update only; the caller adds it to the cells that the tokens came from."""

    def __init__(self, width: int, scan: ScanBackend) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.mixer = Mamba(width, scan)

    def forward(self, tokens_blc: Tensor) -> Tensor:
        return self.mixer(self.norm(tokens_blc.float()))
