"""The selective scan on CUDA. Each program scans a block of channels, with its states in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 16


@triton.jit
def _forward(  # type: ignore[no-untyped-def]
    u,
    step,
    a,
    b,
    c,
    y,
    history,
    length,
    channels,
    states,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SAVE_HISTORY: tl.constexpr,
):
    d, n = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    mask_d, mask_n = d < channels, n < states
    dn, mask_dn = d[:, None] * states + n[None, :], mask_d[:, None] & mask_n[None, :]
    a_dn = tl.load(a + dn, mask_dn, 0.0)
    state = tl.zeros((BLOCK_D, BLOCK_N), tl.float32)
    for t in tl.range(length, num_stages=4):  # the loads do not depend on the state, so they are pipelined
        row = tl.program_id(0).to(tl.int64) * length + t
        u_d, step_d = tl.load(u + row * channels + d, mask_d, 0.0), tl.load(step + row * channels + d, mask_d, 0.0)
        b_n, c_n = tl.load(b + row * states + n, mask_n, 0.0), tl.load(c + row * states + n, mask_n, 0.0)
        if SAVE_HISTORY:
            tl.store(history + row * channels * states + dn, state, mask_dn)
        state = tl.exp(step_d[:, None] * a_dn) * state + (step_d * u_d)[:, None] * b_n[None, :]
        tl.store(y + row * channels + d, tl.sum(state * c_n[None, :], 1), mask_d)


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    u,
    step,
    a,
    b,
    c,
    dy,
    history,
    du,
    dstep,
    da,
    db,
    dc,
    length,
    channels,
    states,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    item = tl.program_id(0).to(tl.int64)
    d, n = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    mask_d, mask_n = d < channels, n < states
    dn, mask_dn = d[:, None] * states + n[None, :], mask_d[:, None] & mask_n[None, :]
    a_dn = tl.load(a + dn, mask_dn, 0.0)
    dstate, da_dn = tl.zeros((BLOCK_D, BLOCK_N), tl.float32), tl.zeros((BLOCK_D, BLOCK_N), tl.float32)
    for reverse_t in tl.range(length, num_stages=4):
        row = item * length + length - 1 - reverse_t
        offset_d, offset_n = row * channels + d, row * states + n
        u_d, step_d, dy_d = (
            tl.load(u + offset_d, mask_d, 0.0),
            tl.load(step + offset_d, mask_d, 0.0),
            tl.load(dy + offset_d, mask_d, 0.0),
        )
        b_n, c_n = tl.load(b + offset_n, mask_n, 0.0), tl.load(c + offset_n, mask_n, 0.0)
        decay, scaled_input = tl.exp(step_d[:, None] * a_dn), (step_d * u_d)[:, None]
        decayed_state = decay * tl.load(history + row * channels * states + dn, mask_dn, 0.0)
        dstate += dy_d[:, None] * c_n[None, :]
        dscaled_input = tl.sum(dstate * b_n[None, :], 1)
        tl.store(du + offset_d, dscaled_input * step_d, mask_d)
        tl.store(dstep + offset_d, dscaled_input * u_d + tl.sum(dstate * decayed_state * a_dn, 1), mask_d)
        partial_offset = (row * tl.num_programs(1) + tl.program_id(1)) * states + n  # summed over the blocks afterwards
        tl.store(db + partial_offset, tl.sum(dstate * scaled_input, 0), mask_n)
        tl.store(dc + partial_offset, tl.sum(dy_d[:, None] * (decayed_state + scaled_input * b_n[None, :]), 0), mask_n)
        da_dn += dstate * decayed_state * step_d[:, None]
        dstate *= decay
    tl.store(da + item * channels * states + dn, da_dn, mask_dn)


def _launch(kernel: Any, *tensors: Tensor, **constants: bool) -> None:
    (batch, length, channels), states = tensors[0].shape, tensors[2].shape[1]
    with torch.cuda.device_of(tensors[0]):
        kernel[batch, triton.cdiv(channels, BLOCK)](
            *tensors, length, channels, states, BLOCK, triton.next_power_of_2(states), **constants, num_warps=1
        )


def forward(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    y = torch.empty_like(u)
    _launch(_forward, u, step, a, b, c, y, y, SAVE_HISTORY=False)
    return y


def backward(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    """The states are recomputed, so that they occupy memory during one block's backward pass only."""
    du, dstep, da = torch.empty_like(u), torch.empty_like(u), a.new_empty(len(u), *a.shape)
    db, dc = (b.new_empty(*u.shape[:2], triton.cdiv(u.shape[2], BLOCK), a.shape[1]) for _ in range(2))
    history = u.new_empty(*u.shape[:2], *a.shape)
    _launch(_forward, u, step, a, b, c, du, history, SAVE_HISTORY=True)
    _launch(_backward, u, step, a, b, c, dy, history, du, dstep, da, db, dc)
    return du, dstep, da.sum(0), db.sum(2), dc.sum(2)
