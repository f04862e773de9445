"""Mamba's selective scan: the reference implementation, and the selection of an optimized backend.

B is the batch size, L the sequence length, D the channels and N the state size.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import ScanBackend


def scan_reference(u_bld: Tensor, step_bld: Tensor, a_dn: Tensor, b_bln: Tensor, c_bln: Tensor) -> Tensor:
    """h[t] = exp(step[t] a) h[t-1] + step[t] b[t] u[t], and y[t] = c[t] . h[t], for step >= 0 and a <= 0."""
    state_bdn = u_bld.new_zeros(len(u_bld), *a_dn.shape)
    outputs = []
    for u, step, b, c in zip(*(x.unbind(1) for x in (u_bld, step_bld, b_bln, c_bln)), strict=True):
        state_bdn = torch.exp(step[..., None] * a_dn) * state_bdn + (step * u)[..., None] * b[:, None]
        outputs.append((state_bdn * c[:, None]).sum(-1))
    return torch.stack(outputs, 1)


class _ScanFunction(torch.autograd.Function):
    """Connects a backend's forward and backward kernels to autograd."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.backward_kernel = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *ctx.backward_kernel(*ctx.saved_tensors, gradient.contiguous())


def _scan_mamba_ssm(u_bld: Tensor, step_bld: Tensor, a_dn: Tensor, b_bln: Tensor, c_bln: Tensor) -> Tensor:
    if not (u_bld.is_cuda and find_spec("mamba_ssm")):
        raise InputError("scan 'mamba_ssm' needs a CUDA device and the extra [mamba]")
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    return selective_scan_fn(u_bld.mT, step_bld.mT, a_dn, b_bln.mT, c_bln.mT).mT


def selective_scan(
    u_bld: Tensor, step_bld: Tensor, a_dn: Tensor, b_bln: Tensor, c_bln: Tensor, backend: ScanBackend = "auto"
) -> Tensor:
    """Compute `scan_reference` in float32 with `backend`. "auto" is Triton on CUDA, and otherwise Numba."""
    inputs = [x.float().contiguous() for x in (u_bld, step_bld, a_dn, b_bln, c_bln)]
    if backend == "auto":
        backend = "triton" if u_bld.is_cuda and find_spec("triton") else "numba"
    if backend == "reference":
        return scan_reference(*inputs)
    if backend == "mamba_ssm":
        return _scan_mamba_ssm(*inputs)
    if backend == "triton":
        from gamma_hloc.kernels import scan_triton

        return _ScanFunction.apply(scan_triton.forward, scan_triton.backward, *inputs)
    from gamma_hloc.kernels import scan_numba

    return _ScanFunction.apply(scan_numba.forward, scan_numba.backward, *(x.cpu() for x in inputs)).to(u_bld.device)
