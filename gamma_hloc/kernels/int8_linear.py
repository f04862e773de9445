"""Linear layers in 8-bit integers on the CPU, as 1 x 1 convolutions."""

import torch
from torch import Tensor, nn

from gamma_hloc.kernels.int8 import Int8Conv

_MIN_FEATURES = 64  # narrower layers gain nothing


class _Int8Linear(nn.Module):
    """Keeps the floating-point layer for other devices."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear, self.convolution = linear, Int8Conv(linear.weight[..., None, None], linear.bias)

    def forward(self, tokens_bnc: Tensor) -> Tensor:
        if not tokens_bnc.is_cpu:
            return self.linear(tokens_bnc)
        return self.convolution(tokens_bnc[:, None].permute(0, 3, 1, 2))[:, :, 0].mT


@torch.no_grad()
def quantize_linear_layers(module: nn.Module) -> None:
    """Replace the wide linear layers of a module that is on the CPU. Their inputs must be (B, N, C)."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _MIN_FEATURES:
            module.set_submodule(name, _Int8Linear(layer))
