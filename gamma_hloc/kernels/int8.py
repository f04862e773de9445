"""Int8 convolutions, which x86 processors run two to four times as fast as float ones.

Each input is quantized dynamically by its own range, so any weights work without calibration.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from gamma_hloc.kernels.jit import f32, from_ordered_int, get_float_bits, i32, jit_kernel, to_ordered_int

_MIN_CHANNELS = 32  # narrower layers gain nothing, and the first layer reads the image itself


@jit_kernel
def _quantize_to_uint8(bits: np.ndarray, shift: int, out: np.ndarray) -> tuple[float, int]:
    """Map the range of the values, extended to zero, to 0..255. Returns the step size and the zero point."""
    min_bits, max_bits = i32(0), i32(0)
    for k in range(len(bits)):
        value = to_ordered_int(i32(bits[k] << shift))
        min_bits, max_bits = min(min_bits, value), max(max_bits, value)
    low, high = from_ordered_int(min_bits), from_ordered_int(max_bits)
    step = max(float(high - low), 1e-12) / 254
    zero_point = np.ceil(-low / step)
    gain, offset = f32(1 / step), f32(zero_point + 0.5)
    for k in range(len(bits)):
        out[k] = i32(i32(bits[k] << shift).view(f32) * gain + offset)
    return step, int(zero_point)


class Int8Conv:
    """A convolution for CPU inference. The output has the input's dtype, float32 or bfloat16."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0, max_weight: int = 0
    ) -> None:
        self.bias = None if bias is None else bias.clone()
        self.conv_parameters = ([stride] * 2, [padding] * 2, [1, 1], 1)
        weight = weight.float()
        self.scales = weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / (max_weight or _get_max_weight())
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        quantized = (weight / self.scales[:, None, None, None]).round_().to(torch.int8)
        self.packed = torch.ops.onednn.qconv_prepack(quantized, self.scales, 1.0, 0, *self.conv_parameters)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) > 1:  # a map's quantization must not depend on the other maps in its batch
            return torch.cat([self(item) for item in x.split(1)])
        values = x.permute(0, 2, 3, 1).contiguous()
        quantized = torch.empty(values.shape, dtype=torch.uint8)
        step, zero_point = _quantize_to_uint8(*get_float_bits(values.flatten()), quantized.numpy().ravel())
        inputs = quantized.permute(0, 3, 1, 2), step, zero_point, self.packed, self.scales, self.zero_points, self.bias
        return torch.ops.onednn.qconv_pointwise(*inputs, *self.conv_parameters, 1.0, 0, x.dtype, "none", [], "")


@cache
def _get_max_weight() -> int:
    """Without VNNI, two products are summed in 16 bits, which weights with the full 8-bit range would overflow."""
    ones = torch.ones(1, _MIN_CHANNELS, 1, 1)
    return 127 if Int8Conv(ones, max_weight=127)(ones).item() > 0.99 * _MIN_CHANNELS else 63


class _Int8OnCpu(nn.Module):
    """Keeps the float layer, since the network may still move to another device."""

    def __init__(self, float_layer: nn.Conv2d) -> None:
        super().__init__()
        self.float_layer, self.int8 = (
            float_layer,
            Int8Conv(float_layer.weight, float_layer.bias, float_layer.stride[0], int(float_layer.padding[0])),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.int8(x) if x.is_cpu else self.float_layer(x)


def is_int8_supported() -> bool:
    return torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()


def quantize_convolutions(module: nn.Module) -> None:
    """Replace the wide convolutions of a module that is on the CPU."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Conv2d) and layer.groups == 1 and min(layer.weight.shape[:2]) >= _MIN_CHANNELS:
            module.set_submodule(name, _Int8OnCpu(layer))
