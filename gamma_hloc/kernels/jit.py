"""Compile options, float helpers and threading for the Numba kernels.

A first run compiles every kernel, so kernels take preallocated buffers and use scalar loops: Numba compiles each
NumPy function, and each assignment of an array to a slice, as further functions. Callers normalize their argument
types, since each new signature is compiled again.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numba
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
f32, i32 = np.float32, np.int32

# Every fast-math flag except "no NaNs" and "no infinities": kernels use both as sentinels.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}
_OPTIONS = {"fastmath": _FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit_kernel(function: F) -> F:
    """Compile on first use, cache on disk, and release the GIL while running."""
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)


def jit_inline(function: F) -> F:
    """A helper that is inlined into the kernels' loops, so that they still vectorize. Python must not call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


@jit_inline
def exp_nonpositive(x: Any) -> Any:
    """exp(x) for float32 x <= 0, with a relative error of 4e-6. Unlike libm's, it compiles to SIMD instructions.

    It saturates at 2**-60, so that products of its results avoid slow denormal numbers.
    """
    power = x * f32(1.4426950409)
    power = power if power > f32(-60.0) else f32(-60.0)
    exponent = np.floor(power + f32(0.5))
    r = power - exponent
    higher_terms = f32(0.0555032715) + r * (f32(0.0096713752) + r * f32(0.0013400432))
    fraction = f32(1.0) + r * (f32(0.6931471806) + r * (f32(0.2402223795) + r * higher_terms))
    return fraction * np.int32((np.int32(exponent) + np.int32(127)) << np.int32(23)).view(np.float32)


@jit_inline
def to_ordered_int(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer with the same order, or back. Integer maxima vectorize; float ones do not."""
    return i32(bits ^ ((bits >> i32(31)) & i32(0x7FFFFFFF)))


@jit_inline
def from_ordered_int(value: np.int32) -> np.float32:
    return i32(to_ordered_int(value)).view(f32)


def get_float_bits(values: "Tensor") -> tuple[np.ndarray, int]:
    """Return integers, and the left shift that makes them the float32 bits of `values`. Numba has no bfloat16."""
    import torch

    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).numpy(), 16
    return values.float().view(torch.int32).numpy(), 0


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "gamma-kernel")  # threads start on demand


if hasattr(os, "register_at_fork"):  # a forked child inherits the pool without its threads
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def run_in_parallel(function: Callable[..., None], count: int, *arguments: Any, min_chunk_size: int = 1) -> None:
    """Call `function(start, stop, *arguments)` on chunks of range(count), with as many threads as torch uses.

    Python threads, unlike Numba's own pools, are safe after a fork and under concurrent calls.
    """
    import torch  # the stages that only read matches do not import it

    chunk_count = max(1, min(torch.get_num_threads(), count // min_chunk_size))
    first, *others = itertools.pairwise(count * i // chunk_count for i in range(chunk_count + 1))
    futures = [_get_thread_pool().submit(function, *chunk, *arguments) for chunk in others]
    function(*first, *arguments)
    for future in futures:
        future.result()
