"""2-D to 3-D correspondences between a query and one map image."""

from typing import NamedTuple

import numpy as np
import pycolmap

from gamma_hloc.geometry import coordinates
from gamma_hloc.kernels.align import compute_affine_scale
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.refinement import align_matches
from gamma_hloc.tracks.keypoints import TRANSFER_RADIUS

_SAMPLE_SPACING = 0.4  # of an aligned patch, in pixels of the network's view
_MAX_ALIGNMENT_ERROR, _MIN_CORRELATION = 0.26, 0.8
_MIN_TRANSFERS, _MAX_TRANSFERS = 300, 2000  # up to the first, points count even if they do not align, as at night


class ReferenceImage(NamedTuple):
    """A map image with its triangulated keypoints."""

    features: ImageFeatures
    xy: np.ndarray  # (K, 2), in the pixels of `features.image`
    point3D_ids: np.ndarray  # (K,)
    points3D: np.ndarray  # (K, 3)

    @classmethod
    def from_model(cls, model: pycolmap.Reconstruction, image_id: int, features: ImageFeatures) -> "ReferenceImage":
        observations = model.image(image_id).get_observation_points2D()
        stored_xy = coordinates.from_colmap(np.array([point.xy for point in observations]))
        point3D_ids = [point.point3D_id for point in observations]
        return cls(
            features,
            coordinates.transform_points(np.linalg.inv(features.image.to_stored), stored_xy),
            np.array(point3D_ids),
            np.array([model.point3D(point_id).xyz for point_id in point3D_ids]),
        )

    @property
    def nbytes(self) -> int:
        return self.features.nbytes + self.xy.nbytes + self.point3D_ids.nbytes + self.points3D.nbytes


def transfer_keypoints(
    matcher: Matcher, reference: ReferenceImage, query: ImageFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the reference's keypoints that are found in the query, and their stored pixels there.

    The pair's dense matches predict each position, and aligning the two images' patches refines it.
    """
    images = reference.features.image, query.image
    matches = matcher.match(query, reference.features).swap_images()
    matches = matches.transform(*(np.linalg.inv(image.to_stored) for image in images))
    pixel_scale = reference.features.view.geometry.pixel_scale
    indices, predicted = matches.transfer_points(reference.xy, TRANSFER_RADIUS * pixel_scale)
    if not len(indices):
        return indices, predicted.xy1
    most_confident = np.argsort(-predicted.confidence, kind="stable")[:_MAX_TRANSFERS]
    indices, predicted = indices[most_confident], predicted[most_confident]
    spacing = np.maximum(max(1.0, _SAMPLE_SPACING * pixel_scale), 1 / compute_affine_scale(predicted.affine))
    aligned = align_matches(predicted, *images, spacing)
    is_precise = (aligned.error < _MAX_ALIGNMENT_ERROR) & (aligned.correlation > _MIN_CORRELATION) & aligned.valid
    order = np.argsort(aligned.error, kind="stable")
    order = np.concatenate([order[is_precise[order]], order[(aligned.valid & ~is_precise)[order]]])
    order = order[: max(int(is_precise.sum()), _MIN_TRANSFERS)]
    return indices[order], coordinates.transform_points(query.image.to_stored, aligned.matches.xy1[order])
