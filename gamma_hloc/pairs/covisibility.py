"""Pair selection by covisibility in a COLMAP model."""

import numpy as np
import pycolmap

from gamma_hloc.pairs.generation import deduplicate_pairs
from gamma_hloc.utils.types import Pair


def make_covisible_pairs(model: pycolmap.Reconstruction, neighbor_count: int) -> list[Pair]:
    """Pair each image with those that share most 3-D points; if it has none, by distance and viewing direction."""
    images = [image for _, image in sorted(model.images.items()) if image.has_pose]
    centers = np.array([image.projection_center() for image in images])
    directions = np.array([image.viewing_direction() for image in images])
    indices = {image.image_id: index for index, image in enumerate(images)}
    tracks = {
        point_id: np.array([indices[element.image_id] for element in point.track.elements])
        for point_id, point in model.points3D.items()
    }
    pairs = []
    for index, image in enumerate(images):
        if image.num_points3D:
            observers = np.concatenate([tracks[point.point3D_id] for point in image.get_observation_points2D()])
            scores = np.bincount(observers, minlength=len(images)).astype(float)
        else:
            distances = np.linalg.norm(centers - centers[index], axis=1)
            scores = (1 + directions @ directions[index]) ** 4 / (distances + 0.1 * np.median(distances) + 1e-9)
        scores[index] = 0
        neighbors = np.argsort(-scores, kind="stable")[:neighbor_count]
        pairs += [(image.name, images[other].name) for other in neighbors if scores[other] > 0]
    return deduplicate_pairs(pairs)
