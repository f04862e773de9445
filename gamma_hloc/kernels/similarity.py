"""The maximum of every row and column of a similarity matrix, without materializing that matrix."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.kernels.int8 import Int8Conv
from gamma_hloc.kernels.jit import (
    exp_nonpositive,
    f32,
    from_ordered_int,
    get_float_bits,
    i32,
    jit_inline,
    jit_kernel,
    to_ordered_int,
)

Array = np.ndarray
_CPU_TILE_ROWS = 256
_INTEGER_TILE_ROWS = 128  # AMX's integer product takes twice as long once its result outgrows the cache
_GPU_BLOCK_ENTRIES = 2**26


class NearestNeighbors(NamedTuple):
    """The maximum of each row, or of each column."""

    indices: Tensor
    logit: Tensor
    log_sum_exp: Tensor  # the log of the softmax's denominator

    @property
    def probability(self) -> Tensor:
        return (self.logit - self.log_sum_exp).exp()


def find_nearest_neighbors_reference(
    descriptors0_nc: Tensor, descriptors1_nc: Tensor
) -> tuple[NearestNeighbors, NearestNeighbors]:
    """The reference implementation, for logits = descriptors0 @ descriptors1.T. Ties resolve to the first index."""
    return _reduce_logits((descriptors0_nc @ descriptors1_nc.T).float(), softmax=True)


def _reduce_logits(logits: Tensor, softmax: bool) -> tuple[NearestNeighbors, NearestNeighbors]:
    maxima = {dim: logits.max(dim) for dim in (1, 0)}
    rows, columns = (
        NearestNeighbors(index, maximum, logits.logsumexp(dim) if softmax else maximum)
        for dim, (maximum, index) in maxima.items()
    )
    return rows, columns


def _compute_logits(descriptors0: Tensor, descriptors1: Tensor) -> Tensor:
    """Multiply in float32, since bfloat16 would round the logits of adjacent cells to a tie."""
    with torch.autocast(descriptors0.device.type, enabled=False):
        return descriptors0.float() @ descriptors1.mT.float()


@jit_inline
def _decode_logit(word: int, shift: int, step: np.float32) -> np.float32:
    """`word` is a multiple of `step` or, if `step` is 0, the upper bits of a float."""
    return f32(f32(word) * step) if step else i32(word << shift).view(f32)


@jit_kernel
def _reduce_tile(
    words: Array, shift: int, step: np.float32, softmax: bool, origin: tuple[int, int], rows: Array, columns: Array
) -> None:
    """Accumulate a tile whose columns are in no other tile.

    `rows` and `columns` are (3, N): the index, the maximum logit, and the sum of exp(logits - maximum).
    """
    width, (first_row, first_column) = words.shape[1], origin
    maximum, argmax = np.full(width, i32(-(2**31)), i32), np.zeros(width, i32)
    row_values = np.empty(width, i32)
    for i in range(len(words)):
        source, best, first, row = words[i], i32(-(2**31)), i32(width), first_row + i
        for j in range(width):
            value = to_ordered_int(f32(_decode_logit(source[j], shift, step)).view(i32))
            row_values[j] = value
            best = max(best, value)
            argmax[j] = i32(i) if value > maximum[j] else argmax[j]
            maximum[j] = max(maximum[j], value)
        logit = from_ordered_int(best)
        if logit > rows[1, row]:
            for j in range(width):
                first = min(first, i32(j) if row_values[j] == best else i32(width))
            rows[2, row] *= exp_nonpositive(rows[1, row] - logit)
            rows[0, row], rows[1, row] = first_column + first, logit
    maxima, totals = columns[1, first_column:], columns[2, first_column:]
    for j in range(width):
        columns[0, first_column + j], maxima[j] = first_row + argmax[j], from_ordered_int(maximum[j])
    for i in range(len(words) if softmax else 0):
        source, row_max, total = words[i], rows[1, first_row + i], f32(0)
        for j in range(width):
            entry = _decode_logit(source[j], shift, step)
            total += exp_nonpositive(entry - row_max)
            totals[j] += exp_nonpositive(entry - maxima[j])
        rows[2, first_row + i] += total


def quantize_to_int8(descriptors: Tensor) -> tuple[Tensor, float]:
    """Return the quantized values and their step size."""
    if descriptors.dtype == torch.int8:
        return descriptors, 1.0
    step = max(float(descriptors.abs().amax()), 1e-12) / 127
    return descriptors.to(torch.float32, copy=True).mul_(1 / step).round_().to(torch.int8), step


def _has_integer_matmul(int8: bool) -> bool:
    """Without VNNI, torch's integer matrix product is an unoptimized loop."""
    return int8 and torch.cpu._is_vnni_supported()


def _compute_tiles(
    descriptors0: Tensor, descriptors1: Tensor, tiles: Sequence[tuple[slice, slice]], int8: bool
) -> Iterator[tuple[Array, int, float]]:
    """Yield tiles of descriptors1 @ descriptors0.T, in the encoding of `_decode_logit`."""
    if _has_integer_matmul(int8):
        (quantized0, step0), (quantized1, step1) = quantize_to_int8(descriptors0), quantize_to_int8(descriptors1)
        for part0, part1 in tiles:
            yield torch._int_mm(quantized1[part1], quantized0[part0].T).numpy(), 0, step0 * step1
        return
    descriptors0, descriptors1 = (
        descriptors if descriptors.is_floating_point() else descriptors.float()
        for descriptors in (descriptors0, descriptors1)
    )
    for part0, part1 in tiles:
        # A convolution, since torch's float32 matrix product is slow on AMD processors. The dilation changes
        # nothing, but makes torch choose oneDNN on a single thread too.
        weight = descriptors0[part0, :, None, None]
        layer = Int8Conv(weight) if int8 else partial(F.conv2d, weight=weight, dilation=2)
        yield *get_float_bits(layer(descriptors1[None, None, part1].permute(0, 3, 1, 2))[0, :, 0].T.contiguous()), 0.0


def _find_nearest_on_cpu(
    descriptors0: Tensor, descriptors1: Tensor, softmax: bool, int8: bool, spans: Array | None
) -> tuple[NearestNeighbors, NearestNeighbors]:
    tiles, height = [], _INTEGER_TILE_ROWS if _has_integer_matmul(int8) else _CPU_TILE_ROWS
    for start in range(0, len(descriptors0), height):
        part = slice(start, start + height)
        low, high = (0, len(descriptors1)) if spans is None else (int(spans[part].min()), int(spans[part].max()))
        tiles += [(part, slice(low, high))] * (low < high)
    result0, result1 = (np.zeros((3, len(descriptors)), f32) for descriptors in (descriptors0, descriptors1))
    result0[1] = result1[1] = -np.inf
    for (words, shift, step), (part0, part1) in zip(
        _compute_tiles(descriptors0, descriptors1, tiles, int8), tiles, strict=True
    ):
        _reduce_tile(words, shift, f32(step), softmax, (part1.start, part0.start), result1, result0)
    rows, columns = (
        NearestNeighbors(index.long(), logit, logit + total.log() if softmax else logit)
        for index, logit, total in map(torch.from_numpy, (result0, result1))
    )
    return rows, columns


def find_nearest_indices(
    descriptors0_bnc: Tensor, descriptors1_bnc: Tensor, int8: bool = False
) -> tuple[Tensor, Tensor]:
    """Return, for each pair of a batch, the (B, N) argmax of each row and of each column."""
    if not descriptors0_bnc.is_cpu and descriptors0_bnc.shape[1] * descriptors1_bnc.shape[1] <= _GPU_BLOCK_ENTRIES:
        logits = _compute_logits(descriptors0_bnc, descriptors1_bnc)
        return logits.argmax(2), logits.argmax(1)
    results = [
        find_nearest_neighbors(*descriptors, softmax=False, int8=int8)
        for descriptors in zip(descriptors0_bnc, descriptors1_bnc, strict=True)
    ]
    rows, columns = (torch.stack([best.indices for best in side]) for side in zip(*results, strict=True))
    return rows, columns


def find_nearest_neighbors(
    descriptors0_nc: Tensor,
    descriptors1_nc: Tensor,
    softmax: bool = True,
    int8: bool = False,
    spans_n2: Array | None = None,
) -> tuple[NearestNeighbors, NearestNeighbors]:
    """Compute the reference result in blocks of rows. Without `softmax` it is faster, and every probability is 1.

    Entries outside a row's span of columns may be skipped. If all are, the probability is NaN.
    """
    if descriptors0_nc.is_cpu:
        return _find_nearest_on_cpu(descriptors0_nc, descriptors1_nc, softmax, int8, spans_n2)
    return find_nearest_neighbors_blockwise(descriptors0_nc, descriptors1_nc, softmax)


def find_nearest_neighbors_blockwise(
    descriptors0_nc: Tensor, descriptors1_nc: Tensor, softmax: bool
) -> tuple[NearestNeighbors, NearestNeighbors]:
    """The GPU implementation, with one dense matrix product per block of rows."""
    step = max(128, _GPU_BLOCK_ENTRIES // len(descriptors1_nc))
    blocks = [_reduce_logits(_compute_logits(block, descriptors1_nc), softmax) for block in descriptors0_nc.split(step)]
    if len(blocks) == 1:
        return blocks[0]
    rows = NearestNeighbors(*(torch.cat(parts) for parts in zip(*(block[0] for block in blocks), strict=True)))
    index, logit, log_sum_exp = (torch.stack(parts) for parts in zip(*(block[1] for block in blocks), strict=True))
    logit, best_block = logit.max(0)
    indices = index.gather(0, best_block[None])[0] + best_block * step
    return rows, NearestNeighbors(indices, logit, log_sum_exp.logsumexp(0) if softmax else logit)
