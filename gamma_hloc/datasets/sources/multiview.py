"""Pairs of real views of a scene, supervised by verified matches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.datasets.image_dataset import ImageDataset
from gamma_hloc.datasets.sources.base import (
    PairMetadata,
    Rng,
    TrainingPairs,
    choose_random,
    get_image_size,
    make_centering_matrix,
    make_pixel_grid,
    render_views,
    sample_homography,
)
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import UNIT_SIZE, ImageSize
from gamma_hloc.io.labels import decode_coordinates, read_labels
from gamma_hloc.network.config import FINE_STRIDE
from gamma_hloc.network.layers import gather_tokens
from gamma_hloc.utils.devices import upload_tensor

_INTERPOLATION_RADIUS = 10.0  # pixels of a training image over which a match is extrapolated
_NEIGHBOR_COUNT = 8
_MAX_MATCHES = 1024  # per training pair
_PADDING_VALUE = -1e3  # pads the pairs that have fewer matches than others in the batch


def _sample_views(rng: Rng, points: Sequence[np.ndarray], sizes: Sequence[ImageSize], size: int) -> list[np.ndarray]:
    """Return two crops centered on one match, which compensate most of the local scale and rotation."""
    anchor, count = rng.integers(len(points[0])), min(len(points[0]), max(12, len(points[0]) // 3))
    points0, points1 = (xy.view(np.complex64)[:, 0] for xy in points)
    near = abs(points0 - points0[anchor]).argpartition(count - 1)[:count]
    z0, z1 = (z[near] - z[near].mean() for z in (points0, points1))
    similarity = np.vdot(z0, z1) / np.vdot(z0, z0)
    scales = np.array([1, abs(similarity)]) / max(1, abs(similarity)) ** 0.7 / min(1, abs(similarity)) ** 0.3
    scales *= min(np.exp(rng.uniform(-0.25, 0.45)), *(1.15 * np.min(sizes, 1) / size / scales))
    mirror, views = np.diag([rng.choice([-1, 1]), 1, 1]), []
    for xy, extent, scale, rotation in zip(points, sizes, scales, (0, np.angle(similarity)), strict=True):
        margin = 0.38 * size * scale
        center = 0.5 * (xy[anchor] + xy[near].mean(0)) + rng.normal(0, 0.2 * margin, 2)
        translation = coordinates.make_translation_matrix(*center.clip(margin, np.subtract(extent, margin)))
        placement = translation @ coordinates.make_rotation_matrix(rotation) @ coordinates.make_scaling_matrix(scale)
        views.append(placement @ mirror @ sample_homography(rng, 0.9, size) @ make_centering_matrix(size))
    return views


class MultiviewSource:
    """Samples pairs from label files, and interpolates their matches to a dense flow."""

    def __init__(self, dataset: ImageDataset, label_names: list[str], size: int) -> None:
        self.dataset, self.size = dataset, size
        self.scenes = []
        for label_name in label_names:
            labels = read_labels(dataset.open(label_name))
            directory = f"multiview/{label_name.removeprefix('labels/').removesuffix('.npz')}/images/"
            names = np.char.add(directory, labels.names)[labels.pairs].tolist()
            matches = (decode_coordinates(table).reshape(-1, 2, 2) for table in labels.matches)
            self.scenes.append(list(zip(names, matches, strict=True)))
        self.weights = np.array([len(scene) for scene in self.scenes]) ** 0.6

    def _sample_pair(self, rng: Rng) -> tuple[list[Tensor], list[np.ndarray], np.ndarray]:
        """Return two images, their views, and the (M, 4) matches in view pixels."""
        names, matches = choose_random(rng, choose_random(rng, self.scenes, self.weights))
        order = rng.permutation(2)
        images = [self.dataset.get_image(names[side]) for side in order]
        sizes = [get_image_size(image) for image in images]
        points = [
            coordinates.transform_points(coordinates.make_resize_matrix(UNIT_SIZE, sizes[i]), matches[:, order[i]])
            for i in range(2)
        ]
        views = _sample_views(rng, points, sizes, self.size)
        view_matches = np.hstack(
            [coordinates.transform_points(np.linalg.inv(view), xy) for view, xy in zip(views, points, strict=True)]
        )
        return images, views, view_matches[ImageSize(self.size, self.size).contains(view_matches)][:_MAX_MATCHES]

    def __call__(self, rng: Rng, count: int) -> TrainingPairs:
        images, views, matches = zip(*(self._sample_pair(rng) for _ in range(count)), strict=True)
        pixels = make_pixel_grid(self.size, self.dataset.device)
        images0, images1 = (
            render_views([image_pair[i] for image_pair in images], np.array(views)[:, i], pixels)[0] for i in range(2)
        )
        table = np.full((count, max(_NEIGHBOR_COUNT, *map(len, matches)), 4), _PADDING_VALUE, np.float32)
        for row, pair_matches in zip(table, matches, strict=True):
            if len(pair_matches) >= _NEIGHBOR_COUNT:
                row[: len(pair_matches)] = pair_matches
        xy0, xy1 = upload_tensor(table, pixels.device).chunk(2, -1)
        return TrainingPairs(
            images0,
            images1,
            _interpolate_flow(xy0, xy1, self.size),
            [PairMetadata(exact=False, has_real_lighting=True)] * count,
        )


def _interpolate_flow(xy0_bm2: Tensor, xy1_bm2: Tensor, size: int) -> Tensor:
    """Transfer each fine cell by its nearest match, with the affine map fitted to that match's neighbors."""
    cells = make_pixel_grid(size, xy0_bm2.device, FINE_STRIDE)
    neighbors = torch.cdist(xy0_bm2, xy0_bm2).topk(_NEIGHBOR_COUNT, largest=False).indices.flatten(1)
    d0, d1 = (
        gather_tokens(xy, neighbors).unflatten(1, (-1, _NEIGHBOR_COUNT)) - xy[:, :, None] for xy in (xy0_bm2, xy1_bm2)
    )
    ridge = 30 * torch.eye(2, device=cells.device)
    affine = torch.linalg.solve_ex(d0.mT @ d0 + ridge, d0.mT @ d1 + ridge).result
    distance, nearest = torch.cdist(cells[None, ::2, ::2].flatten(1, 2) + 1, xy0_bm2).min(-1)
    parameters = gather_tokens(torch.cat([xy0_bm2, xy1_bm2, affine.flatten(2)], -1), nearest)
    parameters = parameters.where(distance[..., None] < _INTERPOLATION_RADIUS, torch.nan).view(
        -1, size // 4, 1, size // 4, 1, 4, 2
    )
    start, end, right, down = parameters.expand(-1, -1, 2, -1, 2, -1, -1).reshape(-1, *cells.shape[:2], 4, 2).unbind(-2)
    x, y = (cells - start).split(1, -1)
    return end + x * right + y * down
