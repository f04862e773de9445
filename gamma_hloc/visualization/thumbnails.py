"""Thumbnails, and a measure of blur from the same decoding."""

import io
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from gamma_hloc.io.images import open_image
from gamma_hloc.matching.preprocessing import load_image

_THUMBNAIL_SIZE = 96, 64
_BLUR_LONG_SIDE = 640


class Thumbnail(NamedTuple):
    webp: bytes
    edge_width: float  # see `compute_edge_width`


def make_thumbnail(path: Path) -> Thumbnail:
    with open_image(path) as opened:
        opened.draft("RGB", (_BLUR_LONG_SIDE * 3 // 4,) * 2)  # a JPEG then decodes at a fraction of its size
        pixels = np.asarray(load_image(opened, color=True).color)
    image = Image.fromarray(pixels)
    image.thumbnail((_BLUR_LONG_SIDE, _BLUR_LONG_SIDE))
    edge_width = compute_edge_width(np.asarray(image.convert("L")))
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(stream := io.BytesIO(), "WEBP", quality=50, method=2)
    return Thumbnail(stream.getvalue(), edge_width)


def compute_edge_width(gray: np.ndarray) -> float:
    """Return the width in pixels of the strongest edges: about 1 if they are sharp, and 0 for a uniform image.

    It is the ratio of the first to the second derivative, in the direction where that is largest, so that motion blur
    counts too. Fourth powers let edges outweigh noise.
    """
    smooth, widths = cv2.GaussianBlur(gray.astype(np.float32), (5, 5), 0.7), [0.0]
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        first = (smooth - np.roll(smooth, (dy, dx), (0, 1)))[1:-1, 1:-1]
        second = (first - np.roll(first, (dy, dx), (0, 1)))[1:-1, 1:-1]
        first_energy, second_energy = (float(np.square(np.square(values)).sum()) for values in (first, second))
        if second_energy > 1:
            widths.append(0.66 * np.hypot(dy, dx) * (first_energy / second_energy) ** 0.25)
    return float(max(widths))
