"""Fixed-radius neighbor searches on a uniform grid: nearest points, non-maximum suppression and local affine fits."""

import math
from typing import NamedTuple

import numpy as np

from gamma_hloc.kernels.jit import f32, jit_inline, jit_kernel

Array = np.ndarray
_NO_NEIGHBOR = 2**63 - 1


class _GridIndex(NamedTuple):
    xy: Array  # (N, 2) float32
    order: Array  # (N,), point indices sorted by bucket
    starts: Array  # the offset in `order` of each bucket, in row-major order
    geometry: Array  # left, top, bucket side, columns, rows
    neighbors: Array  # (N + 1,), the output buffer of `_query_radius`


@jit_kernel
def _fill_index(index: _GridIndex, radius: float) -> None:
    """Counting sort by bucket. Non-finite points go to bucket 0, and are within no radius."""
    xy, order, starts, geometry, buckets = index
    left = top = f32(np.inf)
    right = bottom = f32(-np.inf)
    for i in range(len(xy)):
        x, y = xy[i, 0], xy[i, 1]
        if abs(x) + abs(y) < np.inf:
            left, right = x if x < left else left, x if x > right else right
            top, bottom = y if y < top else top, y if y > bottom else bottom
    if left > right:
        left = top = right = bottom = f32(0)
    width, height = right - left, bottom - top
    side: float = max(radius, float(width if width > height else height) / math.sqrt(4 * len(xy)))
    columns, rows = int(width / side) + 2, int(height / side) + 2
    geometry[0], geometry[1], geometry[2], geometry[3], geometry[4] = left, top, side, columns, rows
    for i in range(len(xy)):
        u, v = (xy[i, 0] - left) / side, (xy[i, 1] - top) / side
        buckets[i] = int(v) * columns + int(u) if 0 <= u < columns and 0 <= v < rows else 0
        starts[buckets[i] + 2] += 1
    for k in range(1, rows * columns + 2):
        starts[k] += starts[k - 1]
    for i in range(len(xy)):
        order[starts[buckets[i] + 1]] = i
        starts[buckets[i] + 1] += 1


def _to_float32(xy: Array) -> Array:
    """Numba compiles a kernel again for each dtype and layout, and for read-only arrays."""
    return np.require(xy, f32, ["C", "W"])


def _build_index(xy: Array, radius: float) -> _GridIndex:
    count = len(xy)
    starts = np.zeros((math.isqrt(4 * count) + 3) ** 2 + 2, np.int64)
    index = _GridIndex(_to_float32(xy), np.empty(count, np.int64), starts, np.empty(5), np.empty(count + 1, np.int64))
    _fill_index(index, max(float(radius), 1e-3))
    return index


@jit_inline
def _query_radius(index: _GridIndex, x: float, y: float, radius: float) -> int:
    """Write the indices of the points within `radius` of (x, y) to `index.neighbors`, and return their number."""
    xy, order, starts, geometry, neighbors = index
    columns, rows, count = int(geometry[3]), int(geometry[4]), 0
    u, v = (x - geometry[0]) / geometry[2], (y - geometry[1]) / geometry[2]
    if not (-1 <= u < columns and -1 <= v < rows):
        return 0
    extent = radius / geometry[2] + 1e-4
    first, last = max(int(u - extent), 0), min(int(u + extent) + 1, columns)
    for row in range(max(int(v - extent), 0), min(int(v + extent) + 1, rows)):
        for k in range(np.uint64(starts[row * columns + first]), np.uint64(starts[row * columns + last])):
            j = np.uint64(order[k])
            neighbors[count] = j
            count += (xy[j, 0] - x) ** 2 + (xy[j, 1] - y) ** 2 <= radius * radius
    return count


@jit_kernel
def _find_nearest(index: _GridIndex, queries: Array, radius: float, nearest: Array) -> None:
    """The distance's bits and the point's index are packed into one integer, whose minimum needs no branch."""
    xy, neighbors = index.xy, index.neighbors
    for i in range(len(queries)):
        x, y, min_key = queries[i, 0], queries[i, 1], _NO_NEIGHBOR
        for k in range(_query_radius(index, x, y, radius)):
            j = np.uint64(neighbors[k])
            distance = f32((xy[j, 0] - x) ** 2 + (xy[j, 1] - y) ** 2)
            min_key = min(min_key, np.int64(distance.view(np.int32)) << 32 | neighbors[k])
        nearest[i] = -1 if min_key == _NO_NEIGHBOR else min_key & 0xFFFFFFFF


def find_nearest(xy: Array, queries: Array, radius: float) -> Array:
    """Return, for each query, the index of the nearest of `xy`, or -1 if none is within `radius`."""
    nearest = np.full(len(queries), -1, np.int64)
    if len(xy) and len(queries):
        _find_nearest(_build_index(xy, radius), _to_float32(queries), float(radius), nearest)
    return nearest


@jit_kernel
def _suppress_by_radius(index: _GridIndex, radius: float, keep: Array) -> None:
    xy, neighbors = index.xy, index.neighbors
    for i in range(len(xy)):
        for k in range(_query_radius(index, xy[i, 0], xy[i, 1], radius) if keep[i] else 0):
            keep[neighbors[k]] &= neighbors[k] <= i


def suppress_by_radius(xy: Array, radius: float) -> Array:
    """Greedy non-maximum suppression: return a mask in which each kept point removes later ones within `radius`."""
    keep = np.ones(len(xy), bool)
    if len(xy):
        _suppress_by_radius(_build_index(xy, radius), float(radius), keep)
    return keep


class LocalAffineFits(NamedTuple):
    xy1: Array  # (M, 2), as predicted by the local fit
    affine: Array  # (M, 2, 2), the Jacobian of xy1 with respect to xy0
    support: Array  # (M,), the inliers of the local fit, including the match itself; 0 if it is an outlier
    component: Array  # (M,), a label shared by matches that are connected through inlier neighbors


@jit_inline
def _find_root(parent: Array, i: int) -> int:
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


@jit_kernel
def _fit_local_affine(
    index: _GridIndex,
    xy1: Array,
    radius: float,
    tolerance: float,
    min_support: int,
    scratch: Array,
    out: LocalAffineFits,
) -> None:
    xy0, neighbors = index.xy, index.neighbors
    fitted, affine, support, parent = out
    # Per neighbor: its offset in image 0, its displacement relative to the match's, and its inlier weight.
    x, y, u, v, weight = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    ridge, threshold = f32(2 * tolerance**2), f32(tolerance**2)
    for i in range(len(xy0)):
        count = _query_radius(index, xy0[i, 0], xy0[i, 1], radius)
        for k in range(count):
            j = neighbors[k]
            x[k], y[k] = xy0[j, 0] - xy0[i, 0], xy0[j, 1] - xy0[i, 1]
            u[k], v[k] = xy1[j, 0] - xy1[i, 0] - x[k], xy1[j, 1] - xy1[i, 1] - y[k]
            weight[k] = u[k] ** 2 + v[k] ** 2 < 0.3 * (x[k] ** 2 + y[k] ** 2) + 2 * threshold
        a = b = c = d = du = dv = f32(0)
        for _ in range(3):
            n = sx = sy = su = sv = xx = xy = yy = xu = yu = xv = yv = f32(0)
            for k in range(count):
                w, wx, wy = weight[k], weight[k] * x[k], weight[k] * y[k]
                n, sx, sy, su, sv = n + w, sx + wx, sy + wy, su + w * u[k], sv + w * v[k]
                xx, xy, yy = xx + wx * x[k], xy + wx * y[k], yy + wy * y[k]
                xu, yu, xv, yv = xu + wx * u[k], yu + wy * u[k], xv + wx * v[k], yv + wy * v[k]
            n = max(n, f32(1))
            xx, xy, yy = xx - sx * sx / n + ridge, xy - sx * sy / n, yy - sy * sy / n + ridge
            xu, yu, xv, yv = xu - sx * su / n, yu - sy * su / n, xv - sx * sv / n, yv - sy * sv / n
            det = xx * yy - xy * xy
            a, b = (yy * xu - xy * yu) / det, (xx * yu - xy * xu) / det
            c, d = (yy * xv - xy * yv) / det, (xx * yv - xy * xv) / det
            du, dv = (su - a * sx - b * sy) / n, (sv - c * sx - d * sy) / n
            for k in range(count):
                weight[k] = (u[k] - du - a * x[k] - b * y[k]) ** 2 + (v[k] - dv - c * x[k] - d * y[k]) ** 2 < threshold
        fitted[i, 0], fitted[i, 1] = xy1[i, 0] + du, xy1[i, 1] + dv
        affine[i, 0, 0], affine[i, 0, 1], affine[i, 1, 0], affine[i, 1, 1] = 1 + a, b, c, 1 + d
        inlier_count = f32(0)
        for k in range(count):
            inlier_count += weight[k]
        support[i] = int(inlier_count) if du * du + dv * dv < threshold else 0
        for k in range(count if support[i] >= min_support else 0):
            if weight[k] and neighbors[k] < i and support[neighbors[k]] >= min_support:
                parent[_find_root(parent, i)] = _find_root(parent, neighbors[k])
    for i in range(len(xy0)):
        parent[i] = _find_root(parent, i)


def fit_local_affine(xy0: Array, xy1: Array, radius: float, tolerance: float, min_support: int) -> LocalAffineFits:
    """Robustly fit an affine map around each match, for two images of similar scale and orientation.

    Neighbors are within `radius` in image 0, and are inliers within `tolerance` of the fit. Only matches with at
    least `min_support` inliers are connected into components.
    """
    count = len(xy0)
    fits = LocalAffineFits(
        np.empty((count, 2), f32), np.empty((count, 2, 2), f32), np.zeros(count, np.int64), np.arange(count)
    )
    if count:
        index, scratch = _build_index(xy0, radius), np.empty((5, count), f32)
        _fit_local_affine(index, _to_float32(xy1), float(radius), float(tolerance), min_support, scratch, fits)
    return fits
