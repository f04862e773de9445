"""Preparing an image for matching: decoding, EXIF orientation, size limit, pyramid and mask."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import MAX_PIXELS, DecodedImage, decode_image, read_image, to_uint8
from gamma_hloc.kernels.align import ImagePyramid
from gamma_hloc.utils.errors import InputError

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image | Any  # the last is a torch.Tensor
MAX_LONG_SIDE = 3200  # larger images are downscaled, as in COLMAP
MIN_SIDE = 16  # smaller images have no matches
_MAX_OVERSHOOT = 0.15  # below zero, as a fraction of the value range: bicubic resampling stays within it
_MAX_STANDARDIZED_VALUE = 16.0  # floats that reach beyond it are taken to be in [0, 255]


@dataclass(frozen=True, eq=False)
class PreprocessedImage:
    """Matching works in the pixels of `pyramid`'s first level. `to_stored` maps them to the stored image's."""

    pyramid: ImagePyramid
    color: np.ndarray | None  # (H, W, 3), for networks that read color
    mask: np.ndarray | None  # (H, W), false where no match may lie
    to_stored: np.ndarray

    @property
    def size(self) -> ImageSize:
        return ImageSize.from_array(self.pyramid.get_level(0))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.pyramid.pixels, self.color, self.mask) if x is not None)

    def restrict(self, mask: np.ndarray) -> "PreprocessedImage":
        """Return the image with only those pixels valid that are also true in the (H, W) `mask`."""
        return replace(self, mask=mask if self.mask is None else mask & self.mask)

    def is_valid(self, xy: np.ndarray, margin: float = 0) -> np.ndarray:
        """Return which points are at least `margin` inside the image, and not masked."""
        valid = self.size.contains(xy, margin)
        if self.mask is not None:
            x, y = xy[valid].round().clip(0, np.subtract(self.size, 1)).astype(int).T
            valid[valid] = self.mask[y, x]
        return valid

    def warp(self, to_image: np.ndarray, size: ImageSize) -> np.ndarray:
        """Resample the image, with antialiasing, on a grid of `size` that the homography `to_image` maps into it."""
        pixels = self.pyramid.get_level(0) if self.color is None else self.color
        if np.allclose(to_image, coordinates.make_resize_matrix(size, self.size)):
            return _resize_pixels(pixels, size)
        jacobian = coordinates.compute_jacobians(to_image, np.array([size]) / 2)[0]
        max_scale, min_scale = np.linalg.svd(jacobian, compute_uv=False)
        source_size = self.size.scaled(min(1, 1.15 / min_scale))
        # A strongly compressed direction would still alias, so it is supersampled.
        sample_size = size.scaled(2) if max_scale > 1.8 * max(min_scale, 1) else size
        to_source = coordinates.make_resize_matrix(self.size, source_size) @ to_image
        samples = cv2.warpPerspective(
            _resize_pixels(pixels, source_size),
            to_source @ coordinates.make_resize_matrix(sample_size, size),
            sample_size,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return _resize_pixels(samples, size)


def _resize_pixels(pixels: np.ndarray, size: ImageSize) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if size.width <= pixels.shape[1] else cv2.INTER_CUBIC)


def _undo_standardization(array: np.ndarray) -> np.ndarray:
    """Map floats that were normalized for a network, by mean and deviation or to [-1, 1], back to [0, 1]."""
    color = array[..., :3] if array.ndim == 3 else array
    low, high = color.min(), color.max()
    if not np.isfinite([low, high]).all():
        finite = color[np.isfinite(color)]
        low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    if not (low < high and (low < -_MAX_OVERSHOOT * (high - low) or 1.5 < high < _MAX_STANDARDIZED_VALUE)):
        return array
    color = (color - low) / (high - low)
    if color.shape == array.shape:
        return color
    alpha = np.nan_to_num(array[..., 3])
    return np.dstack([color, (alpha - min(alpha.min(), 0)) / max(alpha.max() - min(alpha.min(), 0), 1e-6)])


def decode_input(image: ImageLike, *, color: bool, is_mask: bool = False) -> DecodedImage:
    """Decode a file, or convert an (H, W), (H, W, C) or (C, H, W) array or tensor of integers or floats."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), color=color)
    if isinstance(image, Image.Image):
        return decode_image(image, color=color)
    if hasattr(image, "detach"):
        tensor: Any = image
        image = (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu()
    array = np.asarray(image)
    shape = array.shape
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    is_image = array.size and array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,), (4,))
    if array.dtype.kind not in "buif" or not is_image:
        raise InputError(f"expected one grayscale, RGB or RGBA image, got {array.dtype} of shape {shape}")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise InputError(f"an image of shape {shape} is larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype.kind == "f" and not is_mask:
        array = _undo_standardization(array)
    return decode_image(Image.fromarray(to_uint8(array)), color=color)


def _undo_orientation(pixels: np.ndarray, orientation: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the upright pixels for an EXIF orientation, and the transform from them to the given ones."""
    transform = np.eye(3)
    if orientation >= 5:
        pixels, transform = pixels.swapaxes(0, 1), transform[[1, 0, 2]]
    height, width = pixels.shape[:2]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
        transform = transform @ coordinates.make_translation_matrix(width - 1, 0) @ np.diag([-1, 1, 1])
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
        transform = transform @ coordinates.make_translation_matrix(0, height - 1) @ np.diag([1, -1, 1])
    return np.ascontiguousarray(pixels), transform


def compute_working_size(stored_size: ImageSize) -> ImageSize:
    """Return the size of the pyramid's first level. A long panorama keeps as many pixels as a 3:2 image would."""
    long_side = min(max(stored_size), np.sqrt(1.5 * stored_size.width * stored_size.height))
    return stored_size.scaled(min(1, MAX_LONG_SIDE / long_side))


def _find_transparent_pixels(alpha: np.ndarray | None) -> np.ndarray | None:
    """Return where `alpha` is below half of its maximum. A uniform alpha channel, even of zeros, masks nothing."""
    transparent = None if alpha is None else alpha < alpha.max() / 2
    return transparent if transparent is not None and transparent.any() else None


def read_masked_pixels(mask: ImageLike, stored_size: ImageSize) -> np.ndarray:
    """Return where `mask` is black or transparent. An entirely black mask with transparency is read by alpha alone."""
    decoded = decode_input(mask, color=False, is_mask=True)
    if decoded.size != stored_size:
        name = f"mask {mask}" if isinstance(mask, str | os.PathLike) else "the mask"
        raise InputError(
            f"{name} is {decoded.size.width} x {decoded.size.height}, "
            f"but its image is {stored_size.width} x {stored_size.height}"
        )
    black = decoded.pixels == 0
    if decoded.alpha is not None and not decoded.alpha.any():
        return np.ones_like(black)
    if (transparent := _find_transparent_pixels(decoded.alpha)) is None:
        return black
    return transparent if black.all() else black | transparent


def load_image(image: ImageLike, mask: ImageLike | None = None, *, color: bool = False) -> PreprocessedImage:
    """No match may lie where `image` is transparent, or where `mask`, of the stored size, is black or transparent."""
    decoded = decode_input(image, color=color)
    size = compute_working_size(decoded.size)
    pixels, to_resized = _undo_orientation(_resize_pixels(decoded.pixels, size), decoded.orientation)
    result = PreprocessedImage(
        pyramid=ImagePyramid.from_image(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if color else pixels),
        color=pixels if color else None,
        mask=None,
        to_stored=coordinates.make_resize_matrix(size, decoded.size) @ to_resized,
    )
    for masked in (
        _find_transparent_pixels(decoded.alpha),
        None if mask is None else read_masked_pixels(mask, decoded.size),
    ):
        if masked is not None:
            valid = _resize_pixels(masked.astype(np.uint8) * 255, size) == 0
            result = result.restrict(_undo_orientation(valid, decoded.orientation)[0])
    return result
