"""A view is an image as the network receives it: resized, and possibly rotated, tilted or warped."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.kernels.neighbors import suppress_by_radius
from gamma_hloc.matching.preprocessing import PreprocessedImage
from gamma_hloc.network.config import COARSE_STRIDE
from gamma_hloc.network.gamma import FeatureMaps, GamMa
from gamma_hloc.network.layers import gather_tokens, make_grid
from gamma_hloc.network.trunks import IMAGENET_MEAN

_SIZE_MULTIPLE = 2 * COARSE_STRIDE  # complete 2 x 2 blocks of cells
_MIN_SIDE = 32
_MAX_UPSCALING = 2.0
_SUPPRESSION_RADIUS = 3.0  # minimum pixels between a cell's second keypoint and any stronger one


class ViewGeometry(NamedTuple):
    """The pixel grid of a view, and its homography to the preprocessed image."""

    to_image: np.ndarray
    size: ImageSize

    @property
    def from_image(self) -> np.ndarray:
        return np.linalg.inv(self.to_image)

    @property
    def pixel_scale(self) -> float:
        """The side of the view's central pixel, in image pixels."""
        return float(
            np.sqrt(abs(np.linalg.det(coordinates.compute_jacobians(self.to_image, np.array([self.size]) / 2)[0])))
        )

    @property
    def rotation(self) -> float:
        """The angle in radians by which the view's center is rotated relative to the image."""
        (a, b), (c, d) = coordinates.compute_jacobians(self.to_image, np.array([self.size]) / 2)[0]
        return float(np.arctan2(b - c, a + d))

    def resize(self, size: ImageSize) -> "ViewGeometry":
        return ViewGeometry(self.to_image @ coordinates.make_resize_matrix(size, self.size), size)

    def warp(self, matrix: np.ndarray) -> "ViewGeometry":
        """Return the geometry that contains this whole view after the homography `matrix`."""
        return self.crop(matrix, coordinates.transform_points(matrix, self.size.corners()))

    def crop(self, matrix: np.ndarray, xy: np.ndarray) -> "ViewGeometry":
        """Apply the homography `matrix`, and crop the result to the bounding box of `xy`."""
        low, high = xy.min(0), xy.max(0)
        size = ImageSize(*(high - low).tolist()).scaled(1, _SIZE_MULTIPLE, _MIN_SIDE)
        corner = (low + high - size) / 2 - size.corners()[0]
        return ViewGeometry(self.to_image @ np.linalg.inv(matrix) @ coordinates.make_translation_matrix(*corner), size)


def compute_input_size(size: ImageSize, long_side: float) -> ImageSize:
    """An image wider than 2:1 gets the area of a 2:1 image, so that panoramas keep their resolution."""
    factor = long_side / min(max(size), np.sqrt(2 * size.width * size.height))
    return size.scaled(min(factor, _MAX_UPSCALING), _SIZE_MULTIPLE, _MIN_SIDE)


def make_base_geometry(image: PreprocessedImage, long_side: float) -> ViewGeometry:
    size = compute_input_size(image.size, long_side)
    return ViewGeometry(coordinates.make_resize_matrix(size, image.size), size)


class Cells(NamedTuple):
    """A subset of the cells of a coarse map."""

    indices: Tensor  # into the map's tokens
    centers: np.ndarray  # in view pixels

    def select_top(self, scores_n: Tensor, fraction: float) -> "Cells":
        """Keep the `fraction` of the cells with the highest scores, or all if every score is zero."""
        if (count := round(fraction * len(self.indices))) >= len(self.indices) or not scores_n.any():
            return self
        top = scores_n[self.indices].topk(count, sorted=False).indices.sort().values
        return Cells(self.indices[top], self.centers[top.cpu().numpy()])


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    geometry: ViewGeometry
    feature_maps: FeatureMaps
    cells: Cells  # those inside the image and not masked
    points: np.ndarray  # (N, 2) keypoints in image pixels, strongest first; empty unless extracted `with_points`

    @property
    def nbytes(self) -> int:
        return self.feature_maps.coarse.nbytes + self.feature_maps.fine.nbytes

    def find_cell_indices(self, xy: np.ndarray) -> Tensor:
        """Return the token index of the coarse cell nearest to each of the (N, 2) view pixels."""
        height, width = self.feature_maps.coarse.shape[2:]
        column, row = (xy / COARSE_STRIDE).round().clip(0, (width - 1, height - 1)).astype(int).T
        return torch.from_numpy(row * width + column)


def render_view(image: PreprocessedImage, geometry: ViewGeometry, device: torch.device) -> Tensor:
    pixels = torch.from_numpy(image.warp(geometry.to_image, geometry.size)).to(device)
    return torch.atleast_3d(pixels).permute(2, 0, 1)[None] / 255


def get_cell_centers(coarse: Tensor) -> np.ndarray:
    return make_grid(coarse.shape[-2], coarse.shape[-1]).numpy() * COARSE_STRIDE


def find_valid_cells(image: PreprocessedImage, geometry: ViewGeometry, coarse: Tensor) -> Cells:
    """Return the cells whose centers are inside the image and not masked."""
    centers = get_cell_centers(coarse)
    index = np.flatnonzero(
        geometry.size.contains(centers) & image.is_valid(coordinates.transform_points(geometry.to_image, centers), -1)
    )
    return Cells(torch.from_numpy(index).to(coarse.device), centers[index])


def extract_view_features(
    network: GamMa, image: PreprocessedImage, geometry: ViewGeometry, with_points: bool
) -> ViewFeatures:
    pixels = render_view(image, geometry, network.device)
    if not network.config.anchored:  # JamMa was trained on square images, padded with the mean color
        width, height = geometry.size
        mean = pixels.new_tensor(IMAGENET_MEAN[: pixels.shape[1]])[:, None, None]
        pixels = F.pad(pixels - mean, (0, max(0, height - width), 0, max(0, width - height))) + mean
    feature_maps = network.extract_features(pixels)
    xy = np.zeros((0, 2), np.float32)
    if with_points:
        points = network.points(pixels, feature_maps.fine)
        order = points.strength.view(2, -1).argsort(descending=True, stable=True)
        xy = gather_tokens(points.xy.view(2, -1, 2), order).flatten(0, 1).cpu().numpy()
        keep = suppress_by_radius(xy, _SUPPRESSION_RADIUS) | (np.arange(len(xy)) < len(xy) // 2)
        xy = coordinates.transform_points(geometry.to_image, xy[keep])
    return ViewFeatures(
        geometry, feature_maps, find_valid_cells(image, geometry, feature_maps.coarse), xy[image.is_valid(xy, margin=1)]
    )
