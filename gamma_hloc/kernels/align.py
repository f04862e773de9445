"""Sub-pixel patch alignment: affine Lucas-Kanade on patches that are normalized for brightness and contrast."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from gamma_hloc.kernels.jit import f32, i32, jit_inline, jit_kernel, run_in_parallel

Array = np.ndarray
_MAX_LEVELS = 5
_MAX_ITERATIONS = 10
_MIN_CHUNK_SIZE = 64  # patches per thread
_SHAPE_PRIOR = 0.3  # regularizes the four shape parameters towards their initial values, for a unit-variance patch


class ImagePyramid(NamedTuple):
    """The octaves of a grayscale image in one uint8 buffer. Pixel j of level k is at pixel j * 2**k.

    The image has at most 2**24 pixels, so that float32 represents every pixel index.
    """

    pixels: Array
    levels: Array  # (K, 3): offset, width, height

    @classmethod
    def from_image(cls, gray: Array) -> "ImagePyramid":
        octaves = [gray]
        while len(octaves) < _MAX_LEVELS and min(octaves[-1].shape) >= 32:
            octaves.append(cv2.pyrDown(octaves[-1]))
        starts = np.cumsum([0] + [octave.size for octave in octaves])
        levels = np.array([(start, *octave.shape[::-1]) for start, octave in zip(starts, octaves, strict=False)])
        return cls(np.concatenate([octave.ravel() for octave in octaves]), levels)

    def get_level(self, index: int) -> Array:
        start, width, height = self.levels[index]
        return self.pixels[start : start + width * height].reshape(height, width)


class Alignment(NamedTuple):
    xy: Array  # (M, 2), in the target
    affine: Array  # (M, 2, 2), from source to target
    correlation: Array  # (M,), of the aligned patches; -1 where alignment failed
    error: Array  # (M,), the standard error of the position, in patch samples


@jit_inline
def _select_level(pyramid: ImagePyramid, spacing: float) -> int:
    return min(max(int(np.log2(spacing) + 0.35), 0), len(pyramid.levels) - 1)


@jit_inline
def _get_low_byte(word: np.uint32) -> np.float32:
    return f32(np.uint8(word))


@jit_inline
def _sample_patch(
    pyramid: ImagePyramid, level: int, warp: Array, us: Array, vs: Array, scratch: tuple[Array, ...], out: Array
) -> None:
    """Sample bilinearly at warp @ (u, v, 1), in three loops so that the first and the last vectorize."""
    index, fx, fy, corners = scratch
    start, width, height = pyramid.levels[level, 0], pyramid.levels[level, 1], pyramid.levels[level, 2]
    scale, pixels = f32(0.5**level), pyramid.pixels
    a, b, x0, c, d, y0 = (
        warp[0] * scale,
        warp[1] * scale,
        warp[2] * scale,
        warp[3] * scale,
        warp[4] * scale,
        warp[5] * scale,
    )
    right, bottom = f32(width - 1.01), f32(height - 1.01)
    for k in range(len(us)):
        x, y = x0 + a * us[k] + b * vs[k], y0 + c * us[k] + d * vs[k]
        x, y = x if x > 0 else f32(0), y if y > 0 else f32(0)
        x, y = x if x < right else right, y if y < bottom else bottom
        fx[k], fy[k] = x - np.floor(x), y - np.floor(y)
        index[k] = i32(np.floor(y) * f32(width) + np.floor(x))  # Numba would widen integers, which is slower
    first, one, below = np.uint64(start), np.uint64(1), np.uint64(width)
    for k in range(len(us)):
        offset = first + np.uint64(index[k])
        corners[k] = (
            pixels[offset]
            | pixels[offset + one] << 8
            | pixels[offset + below] << 16
            | pixels[offset + below + one] << 24
        )
    for k in range(len(us)):
        word = corners[k]
        p, q = _get_low_byte(word), _get_low_byte(word >> np.uint32(8))
        r, s = _get_low_byte(word >> np.uint32(16)), _get_low_byte(word >> np.uint32(24))
        upper, lower = p + fx[k] * (q - p), r + fx[k] * (s - r)
        out[k] = upper + fy[k] * (lower - upper)


@jit_inline
def _multiply_basis(basis: Array, values: Array, out: Array) -> None:
    """Compute basis @ values for eight rows in one loop, since loop overhead dominates on a small patch."""
    a = b = c = d = e = f = g = h = f32(0)
    for k in range(len(values)):
        x = values[k]
        a, b, c, d = a + basis[0, k] * x, b + basis[1, k] * x, c + basis[2, k] * x, d + basis[3, k] * x
        e, f, g, h = e + basis[4, k] * x, f + basis[5, k] * x, g + basis[6, k] * x, h + basis[7, k] * x
    out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7] = a, b, c, d, e, f, g, h


@jit_inline
def _apply_window(patch: Array, window: Array, center_index: int) -> tuple[np.float32, np.float32]:
    """Multiply by the unit-norm window in place. Returns the projection onto it, and the norm of the remainder."""
    center_value, projection, energy = patch[center_index], f32(0), f32(0)
    for k in range(len(patch)):
        x = (patch[k] - center_value) * window[k]
        patch[k], projection, energy = x, projection + x * window[k], energy + x * x
    return projection, np.sqrt(max(energy - projection * projection, f32(0))) + f32(1e-3)


@jit_inline
def _invert(matrix: Array) -> None:
    """Invert a positive definite matrix in place."""
    for i in range(len(matrix)):
        pivot = 1 / matrix[i, i]
        matrix[i, i] = 1
        for k in range(len(matrix)):
            matrix[i, k] *= pivot
        for j in range(len(matrix)):
            if j != i:
                factor, matrix[j, i] = matrix[j, i], 0
                for k in range(len(matrix)):
                    matrix[j, k] -= factor * matrix[i, k]


@jit_kernel
def _align(
    start: int,
    stop: int,
    source: ImagePyramid,
    target: ImagePyramid,
    xy0: Array,
    spacings: Array,
    patch: Array,
    side: int,
    buffers: tuple[Array, ...],
    out: Alignment,
) -> None:
    """Inverse compositional. `patch` is (3, K): u, v and the window, on a square whose border has no weight."""
    us, vs, window = patch[0], patch[1], patch[2]
    count, inner, center_index = len(us), slice(side, side * (side - 1)), side * (side + 1) // 2
    basis, floats, integers, products, inverse, vectors = buffers
    template, warped, scratch = basis[7], floats[0], (integers[0], floats[1], floats[2], integers[1])
    dots, warp, gradient, step, total_step = products[6], products[7], vectors[0], vectors[1], vectors[2]
    for i in range(start, stop):
        spacing = spacings[i]
        warp[0], warp[1], warp[2], warp[3], warp[4], warp[5] = spacing, 0, xy0[i, 0], 0, spacing, xy0[i, 1]
        _sample_patch(source, _select_level(source, spacing), warp, us, vs, scratch, template)
        dx, dy = basis[2][inner], basis[5][inner]
        left, right, above, below = template[side - 1 :], template[side + 1 :], template, template[2 * side :]
        for k in range(len(dx)):
            dx[k], dy[k] = right[k] - left[k], below[k] - above[k]
        mean, contrast = _apply_window(template, window, center_index)
        gain = f32(1) / contrast
        for k in range(count):
            template[k] = (template[k] - mean * window[k]) * gain
        for axis in (0, 3):
            derivative_u, derivative_v, derivative = basis[axis], basis[axis + 1], basis[axis + 2]
            for k in range(count):
                derivative[k] *= f32(0.5) * gain * window[k]
                derivative_u[k], derivative_v[k] = derivative[k] * us[k], derivative[k] * vs[k]
        for p in range(6):
            _multiply_basis(basis, basis[p], products[p])
            for q in range(p + 1):
                photometric = products[p, 6] * products[q, 6] + products[p, 7] * products[q, 7]
                inverse[p, q] = inverse[q, p] = products[p, q] - photometric
            inverse[p, p] += 1e-4 if p % 3 == 2 else _SHAPE_PRIOR
        _invert(inverse)

        for row in range(2):
            warp[3 * row], warp[3 * row + 1] = out.affine[i, row, 0] * spacing, out.affine[i, row, 1] * spacing
            warp[3 * row + 2] = out.xy[i, row]
        level = _select_level(target, np.sqrt(abs(warp[0] * warp[4] - warp[1] * warp[3])) + 1e-6)
        for p in range(6):
            total_step[p] = 0
        correlation = f32(-1)
        for _ in range(_MAX_ITERATIONS):
            _sample_patch(target, level, warp, us, vs, scratch, warped)
            mean, contrast = _apply_window(warped, window, center_index)
            _multiply_basis(basis, warped, dots)
            correlation = dots[7] / contrast
            for p in range(6):
                residual_slope = (dots[p] - products[p, 6] * mean - products[p, 7] * dots[7]) / contrast
                gradient[p] = residual_slope / max(float(correlation), 0.5) - (
                    0 if p % 3 == 2 else _SHAPE_PRIOR * total_step[p]
                )
            for p in range(6):
                step[p] = 0
                for q in range(6):
                    step[p] += 0.85 * inverse[p, q] * gradient[q]  # central differences understate slopes
                total_step[p] += step[p]
            for row in (0, 3):
                a, b = warp[row], warp[row + 1]
                for p in range(3):
                    warp[row + p] -= a * step[p] + b * step[3 + p]
            if not 1e-3 < step[2] ** 2 + step[5] ** 2 < 9:
                break
        has_converged = (
            step[2] ** 2 + step[5] ** 2 < 0.02
            and total_step[0] ** 2 + total_step[1] ** 2 + total_step[3] ** 2 + total_step[4] ** 2 < 0.5
        )
        out.correlation[i] = correlation if has_converged else -1
        out.error[i] = 0.5 * np.sqrt(max(1 - float(correlation) ** 2, 1e-3) * (inverse[2, 2] + inverse[5, 5]) / side)
        for row in range(2 if has_converged else 0):
            out.affine[i, row, 0], out.affine[i, row, 1] = warp[3 * row] / spacing, warp[3 * row + 1] / spacing
            out.xy[i, row] = warp[3 * row + 2]


def _align_chunk(
    start: int,
    stop: int,
    source: ImagePyramid,
    target: ImagePyramid,
    xy0: Array,
    spacings: Array,
    side: int,
    out: Alignment,
) -> None:
    patch, count = _make_patch(side), side * side
    # Six derivatives of the template by the warp, then the window and the template. A change along the last two is one
    # of brightness or contrast, so their components are projected out of every product.
    basis = np.zeros((8, count), f32)
    basis[6] = patch[2]
    samples = np.empty((3, count), f32), np.empty((2, count), np.uint32)
    buffers = basis, *samples, np.empty((8, 8), f32), np.empty((6, 6)), np.empty((3, 6))
    _align(start, stop, source, target, xy0, spacings, patch, side, buffers, out)


@cache
def _make_patch(side: int) -> Array:
    us, vs = (np.mgrid[:side, :side][::-1] - (side - 1) / 2).reshape(2, -1)
    window = np.exp(-(us**2 + vs**2) / (0.5 * side) ** 2) * (np.maximum(abs(us), abs(vs)) < us.max())
    return np.array([us, vs, window / np.linalg.norm(window)], f32)


def compute_affine_scale(affine: Array) -> Array:
    """Return the mean factor by which (M, 2, 2) affine maps scale lengths."""
    return np.sqrt(np.abs(affine[:, 0, 0] * affine[:, 1, 1] - affine[:, 0, 1] * affine[:, 1, 0])).clip(1e-3)


def align_patches(
    source: ImagePyramid, target: ImagePyramid, xy0: Array, xy1: Array, affine: Array, spacing: Array, side: int
) -> Alignment:
    """Move `xy1` to align the target with the source patch at `xy0`.

    A patch has `side` x `side` samples, `spacing` source pixels apart. `xy1` must start within about two samples.
    """
    result = Alignment(np.array(xy1, f32, order="C"), np.array(affine, f32, order="C"), *np.empty((2, len(xy0)), f32))
    starts, spacings = np.array(xy0, f32, order="C"), np.array(spacing, f32)
    run_in_parallel(
        _align_chunk, len(xy0), source, target, starts, spacings, side, result, min_chunk_size=_MIN_CHUNK_SIZE
    )
    return result
