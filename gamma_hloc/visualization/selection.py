"""Drawing the coarse cells that the index network selects."""

import numpy as np
from PIL import Image

from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import ImageLike, load_image
from gamma_hloc.network.config import COARSE_STRIDE
from gamma_hloc.network.scanning import compute_scan_indices


def compute_selection_mask(matcher: Matcher, image: ImageLike) -> np.ndarray:
    """Return a boolean map of the image's coarse cells."""
    feature_maps = matcher.describe(image).view.feature_maps
    shape, cell_count = (feature_maps.coarse.shape[2], feature_maps.coarse.shape[3]), feature_maps.scores.shape[1]
    mask = np.zeros(2 * cell_count, bool)
    for scan in compute_scan_indices(feature_maps.scores.tanh().repeat(1, 2), (shape, shape), matcher.network.config):
        mask[scan[0].cpu().numpy()] = True
    return mask[:cell_count].reshape(shape)


def draw_selection(matcher: Matcher, image: ImageLike) -> Image.Image:
    """Return the image, darkened where cells are dropped."""
    geometry = matcher.describe(image).view.geometry
    pixels = load_image(image, color=True).warp(geometry.to_image, geometry.size)
    mask = compute_selection_mask(matcher, image)
    rows, columns = (
        np.minimum(np.round(np.arange(pixel_count) / COARSE_STRIDE), cell_count - 1).astype(int)
        for pixel_count, cell_count in zip(pixels.shape[:2], mask.shape, strict=True)
    )
    return Image.fromarray(np.where(mask[np.ix_(rows, columns)][..., None], pixels, pixels // 4))
