"""Point colours from our own decoder, which reads formats that COLMAP's does not."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pycolmap
from tqdm import tqdm

from gamma_hloc.io.images import read_image


def extract_colors(model: pycolmap.Reconstruction, image_directory: Path) -> None:
    """Set each point's colour to the mean of the pixels that observe it."""

    def sample_colors(image: pycolmap.Image) -> tuple[list[int], np.ndarray]:
        pixels, observations = (
            read_image(image_directory / image.name, color=True).pixels,
            image.get_observation_points2D(),
        )
        last_pixel = pixels.shape[1] - 1, pixels.shape[0] - 1
        x, y = np.array([point.xy for point in observations]).astype(int).clip(0, last_pixel).T
        return [point.point3D_id for point in observations], pixels[y, x]

    point_ids = np.array(sorted(model.point3D_ids()))
    sums, counts = np.zeros((len(point_ids), 3)), np.zeros((len(point_ids), 1))
    images = [image for image in model.images.values() if image.num_points3D]
    with ThreadPoolExecutor(4) as executor:
        for ids, colors in tqdm(executor.map(sample_colors, images), "Colouring", len(images), unit="image", delay=2):
            indices = np.searchsorted(point_ids, ids)
            np.add.at(sums, indices, colors)
            np.add.at(counts, indices, 1)
    for point_id, color in zip(point_ids.tolist(), (sums / counts.clip(1)).round().astype(np.uint8), strict=True):
        model.point3D(point_id).color = color
