"""Pixel coordinates. Points are (x, y); the center of the top-left pixel is (0, 0), which is (0.5, 0.5) in COLMAP.

No other module adds or subtracts half a pixel. Transformations between pixel grids are 3 x 3 matrices.
"""

from typing import NamedTuple

import numpy as np


class ImageSize(NamedTuple):
    width: int
    height: int

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> "ImageSize":
        return cls(pixels.shape[1], pixels.shape[0])

    def scaled(self, factor: float, multiple: int = 1, min_side: int = 1) -> "ImageSize":
        return ImageSize(*(max(min_side, round(side * factor / multiple) * multiple) for side in self))

    def corners(self) -> np.ndarray:
        """Return the four outer corners of the image."""
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * self - 0.5

    def contains(self, xy: np.ndarray, margin: float = 0) -> np.ndarray:
        x, y = xy[..., 0], xy[..., 1]
        return (x >= margin) & (y >= margin) & (x <= self.width - 1 - margin) & (y <= self.height - 1 - margin)


UNIT_SIZE = ImageSize(1, 1)  # coordinates in an image of this size are independent of the resolution


def make_resize_matrix(source: ImageSize, target: ImageSize) -> np.ndarray:
    """Return the transformation to a resized copy of the same image."""
    x, y = target.width / source.width, target.height / source.height
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def make_translation_matrix(x: float, y: float) -> np.ndarray:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def make_rotation_matrix(radians: float) -> np.ndarray:
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def make_directional_scaling_matrix(factor: float, radians: float) -> np.ndarray:
    """Return the transformation that scales by `factor` along the direction `radians`."""
    return make_rotation_matrix(radians) @ np.diag([factor, 1, 1]) @ make_rotation_matrix(-radians)


def make_scaling_matrix(factor: float) -> np.ndarray:
    return np.diag([factor, factor, 1.0])


def transform_points(matrix: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Apply a homography to (M, 2) points; the result is float32."""
    projected = xy @ matrix[:, :2].T + matrix[:, 2]
    return (projected[:, :2] / projected[:, 2:]).astype(np.float32)


def compute_jacobians(matrix: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the (M, 2, 2) Jacobian of a homography at each point."""
    depth = xy @ matrix[2, :2] + matrix[2, 2]
    return ((matrix[:2, :2] - transform_points(matrix, xy)[:, :, None] * matrix[2, :2]) / depth[:, None, None]).astype(
        np.float32
    )


def to_colmap(xy: np.ndarray) -> np.ndarray:
    return xy + 0.5


def from_colmap(xy: np.ndarray) -> np.ndarray:
    return xy - 0.5


def intrinsics_from_colmap(intrinsics: np.ndarray) -> np.ndarray:
    return make_translation_matrix(-0.5, -0.5) @ intrinsics
