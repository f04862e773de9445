"""Device and precision selection."""

import os

import torch
from numpy.typing import ArrayLike

from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Precision


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        # Under torchrun, each local process uses its own GPU.
        return torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
        )
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {str(name)!r} is not available") from error


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """ "auto" is bfloat16 where the hardware has native instructions for it, and otherwise float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    # torch.ops.mkldnn._is_mkldnn_bf16_supported is also true where bfloat16 is emulated, which is slower.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def upload_tensor(
    values: ArrayLike | torch.Tensor, device: torch.device, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Copy host values to `device`, without waiting for its queued work."""
    host_tensor = torch.as_tensor(values, dtype=dtype)
    return (host_tensor.pin_memory() if device.type == "cuda" else host_tensor).to(device, non_blocking=True)


def make_autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)
