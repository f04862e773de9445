"""The selective scan on the CPU: SIMD across channels, threads across blocks of channels."""

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.kernels.jit import exp_nonpositive, f32, jit_inline, jit_kernel, run_in_parallel

Array = np.ndarray
BLOCK = 128  # channels per task; their states stay in the L1 cache


@jit_inline
def _update_state(previous: Array, current: Array, u: Array, step: Array, a: Array, b: float) -> None:
    for d in range(len(u)):
        current[d] = exp_nonpositive(step[d] * a[d]) * previous[d] + step[d] * u[d] * b


@jit_kernel
def _forward(start: int, stop: int, u: Array, step: Array, a_nd: Array, b: Array, c: Array, y: Array) -> None:
    batch, length, channels = u.shape
    for task in range(start, stop):
        i, low = task % batch, task // batch * BLOCK
        high = min(low + BLOCK, channels)
        states = np.zeros((2, len(a_nd), high - low), f32)
        for t in range(length):
            u_t, step_t, y_t = u[i, t, low:high], step[i, t, low:high], y[i, t, low:high]
            for n in range(len(a_nd)):
                state, c_n = states[t & 1, n], c[i, t, n]
                _update_state(states[~t & 1, n], state, u_t, step_t, a_nd[n, low:high], b[i, t, n])
                for d in range(len(state)):
                    y_t[d] += state[d] * c_n


@jit_kernel
def _backward(start: int, stop: int, inputs: tuple[Array, ...], gradients: tuple[Array, ...]) -> None:
    u, step, a_nd, b, c, dy = inputs
    du, dstep, da_bnd, db, dc = gradients
    batch, length, channels = u.shape
    for task in range(start, stop):
        i, block = task % batch, task // batch
        low, high = block * BLOCK, min((block + 1) * BLOCK, channels)
        states = np.zeros((length + 1, len(a_nd), high - low), f32)
        for t in range(length):
            for n in range(len(a_nd)):
                a = a_nd[n, low:high]
                _update_state(states[t, n], states[t + 1, n], u[i, t, low:high], step[i, t, low:high], a, b[i, t, n])
        state_gradients = np.zeros((len(a_nd), high - low), f32)
        decay_gradient = np.empty(high - low, f32)
        for t in range(length - 1, -1, -1):
            u_t, step_t, dy_t = u[i, t, low:high], step[i, t, low:high], dy[i, t, low:high]
            du_t, dstep_t = du[i, t, low:high], dstep[i, t, low:high]
            for n in range(len(a_nd)):
                a, da, dstate = a_nd[n, low:high], da_bnd[i, n, low:high], state_gradients[n]
                previous, current, b_n, c_n = states[t, n], states[t + 1, n], b[i, t, n], c[i, t, n]
                db_n = dc_n = f32(0)
                for d in range(len(a)):
                    total = dstate[d] + dy_t[d] * c_n
                    db_n += total * step_t[d] * u_t[d]
                    dc_n += dy_t[d] * current[d]
                    du_t[d] += total * b_n
                    dstate[d] = total
                for d in range(len(a)):
                    dstate[d] *= exp_nonpositive(step_t[d] * a[d])
                    decay_gradient[d] = dstate[d] * previous[d]
                for d in range(len(a)):
                    da[d] += decay_gradient[d] * step_t[d]
                    dstep_t[d] += decay_gradient[d] * a[d]
                db[block, i, t, n], dc[block, i, t, n] = db_n, dc_n
            for d in range(len(u_t)):  # until here du holds the gradient of step * u
                dstep_t[d] += du_t[d] * u_t[d]
                du_t[d] *= step_t[d]


def _to_numpy(*tensors: Tensor) -> tuple[Array, ...]:
    return tuple(x.detach().contiguous().numpy() for x in tensors)


def _count_blocks(u: Tensor) -> int:
    return -(-u.shape[2] // BLOCK)


def forward(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    y = torch.zeros_like(u)
    run_in_parallel(_forward, len(u) * _count_blocks(u), *_to_numpy(u, step, a.T, b, c, y))
    return y


def backward(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    du, dstep, da = torch.zeros_like(u), torch.zeros_like(u), a.new_zeros(len(u), *a.T.shape)
    db, dc = b.new_empty(2, _count_blocks(u), *b.shape)
    run_in_parallel(
        _backward, len(u) * _count_blocks(u), _to_numpy(u, step, a.T, b, c, dy), _to_numpy(du, dstep, da, db, dc)
    )
    return du, dstep, da.sum(0).T, db.sum(0), dc.sum(0)
