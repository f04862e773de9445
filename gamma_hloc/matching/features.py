"""The per-image features that matching uses. All but the base view are computed at their first use."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.projective import sample_image
from gamma_hloc.matching.coarse_views import (
    CoarseView,
    ViewTransform,
    compress_descriptors,
    extract_coarse_view,
    select_descriptors,
)
from gamma_hloc.matching.preprocessing import PreprocessedImage
from gamma_hloc.matching.views import (
    ViewFeatures,
    ViewGeometry,
    extract_view_features,
    make_base_geometry,
    render_view,
)
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.layers import to_grayscale, to_tokens
from gamma_hloc.network.semantic import PATCH_SIZE, SemanticEncoder

T = TypeVar("T")
_SEMANTIC_SCALE = 0.54  # 32 tokens along the long side
_SEMANTIC_TOKEN_COUNT = 400  # for a magnified view
_MAX_TOKEN_SIDE = 52  # view pixels; a view that magnifies the image's tokens further gets tokens of its own


class _SemanticMap(NamedTuple):
    descriptors: Tensor  # (1, C, H, W)
    geometry: ViewGeometry  # one pixel per token

    @property
    def nbytes(self) -> int:
        return self.descriptors.nbytes


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    network: GamMa
    image: PreprocessedImage
    view: ViewFeatures  # the base view: the whole image, upright
    semantic_encoder: SemanticEncoder | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.RLock)

    @classmethod
    def extract(
        cls, network: GamMa, image: PreprocessedImage, long_side: int, semantic_encoder: SemanticEncoder | None = None
    ) -> "ImageFeatures":
        view = extract_view_features(network, image, make_base_geometry(image, long_side), with_points=True)
        return cls(network, image, view, semantic_encoder)

    @property
    def stored_points(self) -> np.ndarray:
        """The keypoints in stored pixel coordinates. They do not depend on any other image."""
        return coordinates.transform_points(self.image.to_stored, self.view.points)

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + self.view.nbytes + sum(value.nbytes for value in list(self._cache.values()))

    def get_view(self, geometry: ViewGeometry, with_points: bool = False) -> ViewFeatures:
        if geometry is self.view.geometry:
            return self.view
        return extract_view_features(self.network, self.image, geometry, with_points)

    def get_coarse_view(self, transform: ViewTransform) -> CoarseView:
        def compute() -> CoarseView:
            geometry, maps = self.view.geometry, self.view.feature_maps
            if transform == ViewTransform(1) and transform.make_geometry(self.image).size == geometry.size:
                return select_descriptors(self.network, self.image, geometry, maps.coarse, maps.scores)
            return extract_coarse_view(self.network, self.image, transform)

        return self._get_or_compute(transform, compute)

    def sample_semantic(self, geometry: ViewGeometry, xy: np.ndarray) -> Tensor:
        """Return the (N, C) unit semantic descriptors at (N, 2) pixels of a view.

        DINOv2 is not rotation-invariant, so it runs on the quarter turn of the image that is closest to the view.
        """
        turns = round(geometry.rotation / (np.pi / 2)) % 4
        source = ViewTransform(_SEMANTIC_SCALE, 90 * turns).make_geometry(self.image)
        if PATCH_SIZE * source.pixel_scale > _MAX_TOKEN_SIDE * geometry.pixel_scale:
            scale = min(np.sqrt(_SEMANTIC_TOKEN_COUNT / np.prod(geometry.size)), 1 / PATCH_SIZE)
            semantic = self._extract_semantic(geometry, scale)
        else:
            semantic = self._get_or_compute(turns, lambda: self._extract_semantic(source, 1 / PATCH_SIZE))
        xy = coordinates.transform_points(semantic.geometry.from_image @ geometry.to_image, xy)
        grid = torch.from_numpy(xy).to(self.network.device)[None, None]
        return F.normalize(to_tokens(sample_image(semantic.descriptors, grid))[0].contiguous(), dim=-1)

    def get_semantic_view(self, transform: ViewTransform, weight: float) -> CoarseView:
        """Return a coarse view whose descriptors are extended by semantic ones, with `weight` times their energy."""
        view = self.get_coarse_view(transform)

        def compute() -> CoarseView:
            semantic = self.sample_semantic(view.geometry, view.centers) * weight**0.5
            descriptors = torch.cat([F.normalize(view.descriptors.float(), dim=-1), semantic], -1)
            return view._replace(descriptors=compress_descriptors(self.network, descriptors))

        return self._get_or_compute((transform, weight), compute) if len(view.centers) else view

    def _extract_semantic(self, geometry: ViewGeometry, tokens_per_pixel: float) -> _SemanticMap:
        assert self.semantic_encoder
        size = geometry.size.scaled(tokens_per_pixel, min_side=2)
        pixels = render_view(self.image, geometry.resize(size.scaled(PATCH_SIZE)), self.network.device)
        return _SemanticMap(self.semantic_encoder(to_grayscale(pixels)), geometry.resize(size))

    def _get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            with self._lock:  # concurrent pairs of one image need the same values
                if key not in self._cache:
                    self._cache[key] = compute()
        return self._cache[key]
