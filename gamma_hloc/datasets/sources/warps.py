"""Pairs from single images and fixed cameras: a background with parallax, and occluders that move in front of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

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
    warp_grid,
)
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.projective import sample_image
from gamma_hloc.network.config import FINE_STRIDE
from gamma_hloc.network.layers import to_grayscale
from gamma_hloc.utils.devices import upload_tensor

_POLYGON_SIDES = 6  # of an occluder, at most


def _sample_placement(rng: Rng, image: Tensor, size: int) -> np.ndarray:
    """Return a mapping from centered training pixels to a random region of the image."""
    extent = np.array(get_image_size(image))
    scale = min(np.exp(rng.uniform(-0.3, 0.55)), 1.15 * extent.min() / size)
    margin = 0.42 * size * scale
    rotation = rng.uniform(-np.pi, np.pi) if rng.random() < 0.15 else 0.0
    mirror = np.diag([rng.choice([-1, 1]), 1, 1])
    center = coordinates.make_translation_matrix(*rng.uniform(margin, extent - margin))
    return center @ coordinates.make_rotation_matrix(rotation) @ coordinates.make_scaling_matrix(scale) @ mirror


def _sample_homographies(rng: Rng, strengths: Sequence[float], translation_std: float, size: int) -> np.ndarray:
    return np.stack(
        [
            coordinates.make_translation_matrix(*rng.normal(0, translation_std * size, 2))
            @ sample_homography(rng, strength, size)
            for strength in strengths
        ]
    )


def _sample_polygon_masks(rng: Rng, count: int, size: int, *grids_bhw2: Tensor) -> list[Tensor]:
    """Return, for each grid, which of its positions are inside its pair's random polygon."""
    angles = (np.arange(_POLYGON_SIDES) + rng.uniform(0, 0.9, (count, 1, _POLYGON_SIDES))) * 2 * np.pi / _POLYGON_SIDES
    distances = size * rng.uniform(0.15, 0.5, (count, 1, 1)) * rng.uniform(0.3, 1, angles.shape)
    normals = upload_tensor(np.hstack([np.cos(angles), np.sin(angles)]) / distances, grids_bhw2[0].device)
    centers = upload_tensor(size * rng.uniform(-0.5, 0.5, (count, 1, 2)), normals.device)
    return [(((xy.flatten(1, 2) - centers) @ normals).amax(-1) < 1).view(xy.shape[:3]) for xy in grids_bhw2]


def _is_textured(images: Tensor) -> Tensor:
    luma = to_grayscale(images)
    detail = (luma - F.avg_pool2d(luma, 3, 1, 1, count_include_pad=False)).abs()
    return F.interpolate(F.avg_pool2d(detail, 16), luma.shape[-2:], mode="bilinear")[:, 0] > 0.002


def _subsample_to_fine(grids_bhw: Tensor) -> Tensor:
    return grids_bhw[:, ::FINE_STRIDE, ::FINE_STRIDE]


def _flows_into(mask_bhw: Tensor, flow: Tensor) -> Tensor:
    return sample_image(mask_bhw[:, None].float(), flow)[:, 0] > 0.5


class _LayeredScenes:
    """Two views of a batch of surfaces, whose height maps displace pixels along one direction to simulate parallax."""

    def __init__(self, rng: Rng, strengths: np.ndarray, size: int, device: torch.device) -> None:
        self.rng, self.size, self.pixels = rng, size, make_pixel_grid(size, device)
        self.views0, self.views1 = (
            _sample_homographies(rng, list(strengths), translation_std, size) @ make_centering_matrix(size)
            for translation_std in (0, 0.1)
        )
        heights = upload_tensor(rng.normal(0, 1, (len(strengths), 1, *rng.integers(3, 8, 2))), device)
        height_map = F.interpolate(heights, (size, size), mode="bicubic", align_corners=True)[:, 0, ..., None]
        parallax = rng.normal(0, 0.011 * size, (len(strengths), 2)) * strengths[:, None] * (1, 0.5)
        self.displaced = self.pixels + height_map * upload_tensor(parallax, device)[:, None, None]

    def render_layer(
        self, sources0: Sequence[Tensor], sources1: Sequence[Tensor], views1: np.ndarray
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the two images and the flow of the first `len(views1)` scenes."""
        views0, displaced = self.views0[: len(views1)], self.displaced[: len(views1)]
        placements = np.stack([_sample_placement(self.rng, image, self.size) for image in sources0])
        images0, is_inside = render_views(sources0, placements @ views0, displaced)
        flow = warp_grid(np.linalg.inv(views1) @ views0, _subsample_to_fine(displaced)).where(
            _subsample_to_fine(is_inside)[..., None], torch.nan
        )
        return images0, render_views(sources1, placements @ views1, self.pixels)[0], flow

    def add_occluders(self, occluders: Sequence[Tensor], images0: Tensor, images1: Tensor, flow: Tensor) -> None:
        """Composite an occluder over each of the first `len(occluders)` scenes, in place."""
        rng, count = self.rng, len(occluders)
        views1 = _sample_homographies(rng, [0.4] * count, 0.07, self.size) @ self.views1[:count]
        front0, front1, front_flow = self.render_layer(occluders, occluders, views1)
        grids = warp_grid(self.views0[:count], self.displaced[:count]), warp_grid(views1, self.pixels)
        occluded0, occluded1 = _sample_polygon_masks(rng, count, self.size, *grids)
        occluded0[: rng.binomial(count, 0.25)] = False  # transient objects, visible in one image only
        background_flow = flow[:count].masked_fill(_flows_into(occluded1, flow[:count])[..., None], torch.nan)
        flow[:count] = front_flow.where(_subsample_to_fine(occluded0)[..., None], background_flow)
        images0[:count] = front0.where(occluded0[:, None], images0[:count])
        images1[:count] = front1.where(occluded1[:, None], images1[:count])


@dataclass(frozen=True)
class WarpSource:
    dataset: ImageDataset
    directories: list[list[str]]
    size: int

    @cached_property
    def _weights(self) -> np.ndarray:
        """Sublinear in a directory's size, since large directories hold many frames of one scene."""
        return np.array([len(names) for names in self.directories]) ** 0.8

    def sample_image(self, rng: Rng) -> Tensor:
        return self.dataset.get_image(choose_random(rng, choose_random(rng, self.directories, self._weights)))

    def __call__(self, rng: Rng, count: int) -> TrainingPairs:
        images = [self.sample_image(rng) for _ in range(count)]
        scenes = _LayeredScenes(rng, rng.uniform(0.6, 1.4, count), self.size, self.dataset.device)
        rendered = scenes.render_layer(images, images, scenes.views1)
        for probability in (2 / 3, 1 / 3):
            if occluded := images[: rng.binomial(count, probability)]:
                scenes.add_occluders(
                    [image if rng.random() < 0.5 else self.sample_image(rng) for image in occluded], *rendered
                )
        return TrainingPairs(*rendered, [PairMetadata()] * count)


@dataclass(frozen=True)
class FixedCameraSource:
    dataset: ImageDataset
    scenes: list[list[str]]
    size: int

    def __call__(self, rng: Rng, count: int) -> TrainingPairs:
        weights = np.array([len(names) - 1.0 for names in self.scenes])
        names = [rng.choice(choose_random(rng, self.scenes, weights), 2, replace=False) for _ in range(count)]
        sources0, sources1 = ([self.dataset.get_image(name) for name in side] for side in zip(*names, strict=True))
        scenes = _LayeredScenes(rng, rng.uniform(0.4, 1.1, count), self.size, self.dataset.device)
        images0, images1, flow = scenes.render_layer(sources0, sources1, scenes.views1)
        # Sky and unlit areas of two frames do not correspond.
        is_textured = _subsample_to_fine(_is_textured(images0)) & _flows_into(_is_textured(images1), flow)
        return TrainingPairs(
            images0,
            images1,
            flow.where(is_textured[..., None], torch.nan),
            [PairMetadata(exact=False, has_real_lighting=True)] * count,
        )
