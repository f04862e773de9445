"""The views of a query image that are matched with map images."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import pycolmap

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.matching.preprocessing import PreprocessedImage, load_image

_PINHOLE_FIELD_OF_VIEW = np.radians(80)  # horizontal
_MIN_PINHOLE_WIDTH, _MAX_PINHOLE_WIDTH = 320, 1280
_PINHOLE_DIRECTIONS = [(yaw, 0) for yaw in range(0, 360, 45)] + [(0, -60), (0, 60)]  # yaw and pitch, in degrees
_MIN_VALID_FRACTION = 0.6


@dataclass(frozen=True, eq=False)
class QueryView:
    """The query itself, or a pinhole view that is rendered from its bearing rays."""

    image: PreprocessedImage
    ray_from_pixel: np.ndarray | None = None  # (3, 3), from a pinhole view's pixels to the query camera's frame
    camera: pycolmap.Camera | None = None  # the query's, with `ray_from_pixel`

    def to_query_pixels(self, xy: np.ndarray) -> np.ndarray:
        """Map points of `image`'s stored pixels to the query's, in COLMAP's convention."""
        if self.ray_from_pixel is None or self.camera is None:
            return coordinates.to_colmap(xy.astype(float))
        return _project_pixels(self.camera, self.ray_from_pixel, xy)


def mirror_image(image: PreprocessedImage) -> PreprocessedImage:
    """Flip `image` horizontally. Its `to_stored` still leads to the same stored pixels."""
    mask = None if image.mask is None else image.mask[:, ::-1]
    flipped = load_image(_get_pixels(image)[:, ::-1], mask, color=image.color is not None)
    to_unflipped = coordinates.make_translation_matrix(image.size.width - 1, 0) @ np.diag([-1, 1, 1])
    return replace(flipped, to_stored=image.to_stored @ to_unflipped @ flipped.to_stored)


def render_pinhole_views(image: PreprocessedImage, camera: pycolmap.Camera) -> list[QueryView]:
    """Cover a fisheye or equirectangular image with upright pinhole views, which map images resemble more."""
    stored_scale = np.sqrt(abs(np.linalg.det(image.to_stored)))
    tangent = np.tan(_PINHOLE_FIELD_OF_VIEW / 2)
    native_width = 2 * tangent / (camera.cam_from_img_threshold(1.0) * stored_scale)
    width = int(np.clip(native_width, _MIN_PINHOLE_WIDTH, _MAX_PINHOLE_WIDTH))
    size = ImageSize(width, width * 3 // 4)
    source_size = image.size.scaled(min(1, width / native_width))
    source = cv2.resize(_get_pixels(image), source_size, interpolation=cv2.INTER_AREA)
    image_from_stored, to_source = (
        np.linalg.inv(image.to_stored),
        coordinates.make_resize_matrix(image.size, source_size),
    )
    camera_from_upright = np.eye(3)  # the EXIF orientation
    camera_from_upright[:2, :2] = np.round(image.to_stored[:2, :2] / stored_scale)
    centering = coordinates.make_translation_matrix(*-size.corners().mean(0))
    normalization = coordinates.make_scaling_matrix(2 * tangent / width) @ centering
    grid = np.stack(np.meshgrid(np.arange(size.width), np.arange(size.height)), -1).reshape(-1, 2)
    views = []
    for yaw, pitch in np.radians(_PINHOLE_DIRECTIONS):
        rotation = pycolmap.Rotation3d(np.array([0, yaw, 0])) * pycolmap.Rotation3d(np.array([pitch, 0, 0]))
        ray_from_pixel = camera_from_upright @ rotation.matrix() @ normalization
        stored_xy = coordinates.from_colmap(_project_pixels(camera, ray_from_pixel, grid))
        xy = np.nan_to_num(coordinates.transform_points(image_from_stored, stored_xy), nan=-10)
        valid = image.is_valid(xy, margin=-1)
        if valid.mean() >= _MIN_VALID_FRACTION:
            source_xy = coordinates.transform_points(to_source, xy).reshape(size.height, size.width, 2)
            pixels = cv2.remap(source, source_xy, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
            mask = None if valid.all() else valid.reshape(size.height, size.width)
            views.append(QueryView(load_image(pixels, mask, color=image.color is not None), ray_from_pixel, camera))
    return views


def _get_pixels(image: PreprocessedImage) -> np.ndarray:
    return image.pyramid.get_level(0) if image.color is None else image.color


def _project_pixels(camera: pycolmap.Camera, ray_from_pixel: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return camera.img_from_cam(xy @ ray_from_pixel[:, :2].T + ray_from_pixel[:, 2])
