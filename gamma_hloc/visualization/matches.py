"""Drawing matches."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.preprocessing import ImageLike, load_image

_GAP_PIXELS = 8
_SUBPIXEL_BITS = 4
_MAX_LINES = 30


def concatenate_images(images: list[ImageLike], height: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return upright copies in one row, and for each the transform from its stored pixels to the row's."""
    panels, transforms, offset = [], [], 0
    for image in (load_image(image, color=True) for image in images):
        size = image.size.scaled(min(height / image.size.height, 3 * height / image.size.width))
        panel = image.warp(coordinates.make_resize_matrix(size, image.size), size)
        panels.append(np.pad(panel, ((0, height - size.height), (0, _GAP_PIXELS), (0, 0)), constant_values=255))
        to_panel = coordinates.make_resize_matrix(image.size, size) @ np.linalg.inv(image.to_stored)
        transforms.append(coordinates.make_translation_matrix(offset, 0) @ to_panel)
        offset += size.width + _GAP_PIXELS
    return np.ascontiguousarray(np.hstack(panels)[:, :-_GAP_PIXELS]), transforms


def draw_matches(
    image0: ImageLike,
    image1: ImageLike,
    matches: Matches,
    path: str | os.PathLike[str] | None = None,
    *,
    height: int = 600,
) -> Image.Image:
    """Draw both points of every match in one color, and lines for a few. The result is saved to `path` if given."""
    canvas, transforms = concatenate_images([image0, image1], height)
    xy0, xy1 = map(coordinates.transform_points, transforms, (matches.xy0, matches.xy1))
    if len(matches):
        normalized_x = (xy0[:, 0] - xy0[:, 0].min()) / (np.ptp(xy0[:, 0]) + 1e-6)
        bgr = cv2.applyColorMap((25 + 210 * normalized_x).astype(np.uint8)[:, None], cv2.COLORMAP_TURBO)
        points0, points1 = ((xy * 2**_SUBPIXEL_BITS).round().astype(int).tolist() for xy in (xy0, xy1))
        line_stride = -(-len(matches) // _MAX_LINES)
        for index, (point0, point1, color) in enumerate(zip(points0, points1, bgr[:, 0, ::-1].tolist(), strict=True)):
            for point in (point0, point1):
                cv2.circle(canvas, point, 3 * 2 ** (_SUBPIXEL_BITS - 1), color, -1, cv2.LINE_AA, _SUBPIXEL_BITS)
            if index % line_stride == 0:
                cv2.line(canvas, point0, point1, color, 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    figure = Image.fromarray(canvas)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.save(path)
    return figure
