"""Low-resolution views with coarse features only, from which the search estimates scale, rotation and overlap."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from gamma_hloc.geometry.coordinates import (
    make_directional_scaling_matrix,
    make_rotation_matrix,
    make_translation_matrix,
)
from gamma_hloc.kernels.similarity import quantize_to_int8
from gamma_hloc.matching.preprocessing import PreprocessedImage
from gamma_hloc.matching.views import ViewGeometry, find_valid_cells, make_base_geometry, render_view
from gamma_hloc.network.gamma import GamMa

LONG_SIDE = 832  # at scale 1; the search does not depend on the conf's size
_CELL_FRACTION = 0.6  # of a view's cells, those with the highest scores are compared


class ViewTransform(NamedTuple):
    scale: float
    rotation: float = 0  # degrees
    tilt: float = 1  # the compression factor along `tilt_direction`
    tilt_direction: float = 0  # degrees
    slope: float = 0  # vertical shear
    yaw: float = 0  # horizontal perspective: the relative depth decrease at the right edge
    pitch: float = 0  # vertical perspective: the same at the top edge

    def make_geometry(self, image: PreprocessedImage) -> ViewGeometry:
        geometry = make_base_geometry(image, LONG_SIDE * self.scale)
        if self == ViewTransform(self.scale):
            return geometry
        compression = make_directional_scaling_matrix(1 / self.tilt, np.radians(self.tilt_direction))
        shear = np.array([[1, 0, 0], [self.slope, 1, 0], [0, 0, 1]])
        perspective = np.array([[1, 0, 0], [0, 1, 0], [*(2 * np.divide((-self.yaw, self.pitch), geometry.size)), 1]])
        centering = make_translation_matrix(*np.multiply(geometry.size, -0.5))
        rotation = make_rotation_matrix(np.radians(self.rotation))
        return geometry.warp(rotation @ shear @ compression @ perspective @ centering)


class CoarseView(NamedTuple):
    geometry: ViewGeometry
    descriptors: Tensor  # (N, C)
    centers: np.ndarray  # (N, 2), in view pixels

    @property
    def nbytes(self) -> int:
        return self.descriptors.nbytes + self.centers.nbytes


def compress_descriptors(network: GamMa, descriptors: Tensor) -> Tensor:
    """Quantize to int8 if the network is quantized. Only cosines are preserved."""
    return quantize_to_int8(descriptors)[0] if network.int8 and descriptors.is_cpu and len(descriptors) else descriptors


def select_descriptors(
    network: GamMa, image: PreprocessedImage, geometry: ViewGeometry, coarse: Tensor, scores: Tensor
) -> CoarseView:
    cells = find_valid_cells(image, geometry, coarse).select_top(scores[0], _CELL_FRACTION)
    descriptors = network.compute_descriptors(coarse, cells.indices)[0]
    return CoarseView(geometry, compress_descriptors(network, descriptors), cells.centers)


def extract_coarse_view(network: GamMa, image: PreprocessedImage, transform: ViewTransform) -> CoarseView:
    geometry = transform.make_geometry(image)
    coarse, scores = network.extract_coarse_features(network.trunk(render_view(image, geometry, network.device)))
    return select_descriptors(network, image, geometry, coarse, scores)
