"""Training pairs, and the random viewpoint changes that their sources share.

Random numbers and small matrices are generated on the host, and pixels on the device, one batch at a time. Nothing
synchronizes with the device.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import UNIT_SIZE, ImageSize
from gamma_hloc.geometry.projective import PinholeCamera, apply_homography
from gamma_hloc.network.layers import make_grid
from gamma_hloc.utils.devices import upload_tensor

T = TypeVar("T")
Rng = np.random.Generator


class PairMetadata(NamedTuple):
    """The properties of one pair's supervision."""

    exact: bool = True  # whether the flow has sub-pixel accuracy
    has_real_lighting: bool = False  # two real exposures, which need less augmentation
    cameras: tuple[PinholeCamera, PinholeCamera] | None = None


@dataclass(frozen=True, eq=False)
class TrainingPairs:
    images0: Tensor  # (B, 3, S, S) in [0, 1]
    images1: Tensor
    flow: Tensor  # (B, S/2, S/2, 2): where each fine cell of image 0 lies in image 1, in pixels; NaN where unknown
    metadata: list[PairMetadata]

    @classmethod
    def concatenate(cls, parts: Sequence["TrainingPairs"]) -> "TrainingPairs":
        images0, images1, flow = map(torch.cat, zip(*((x.images0, x.images1, x.flow) for x in parts), strict=True))
        return cls(images0, images1, flow, list(itertools.chain.from_iterable(x.metadata for x in parts)))


PairSource = Callable[[Rng, int], TrainingPairs]


def choose_random(rng: Rng, items: Sequence[T], weights: np.ndarray | None = None) -> T:
    return items[rng.choice(len(items), p=None if weights is None else weights / weights.sum())]


def get_image_size(image_chw: Tensor) -> ImageSize:
    return ImageSize(image_chw.shape[2], image_chw.shape[1])


def make_pixel_grid(size: int, device: torch.device, stride: int = 1) -> Tensor:
    side = size // stride
    return make_grid(side, side, device).view(side, side, 2) * stride


def sample_homography(rng: Rng, strength: float, size: int) -> np.ndarray:
    """Return a random homography about the origin: half of the change between two views."""
    perspective = np.eye(3)
    perspective[2, :2] = rng.uniform(-0.3, 0.3, 2) * strength / size
    tilt = np.exp(rng.uniform(-0.45, 0.45) * strength)
    scale = np.exp(rng.uniform(-0.27, 0.27) * strength) / np.sqrt(tilt)
    # Cameras mostly move sideways, so that most foreshortening is horizontal.
    compression = coordinates.make_directional_scaling_matrix(tilt, rng.normal(0, 0.6))
    compression[1] += (
        rng.normal(0, 0.13) * strength * compression[0]
    )  # vertical shear: horizontal lines slope, vertical ones do not
    return (
        coordinates.make_rotation_matrix(rng.normal(0, 0.13) * strength)
        @ coordinates.make_scaling_matrix(scale)
        @ compression
        @ perspective
    )


def make_centering_matrix(size: int) -> np.ndarray:
    return coordinates.make_translation_matrix(-size / 2, -size / 2)


def warp_grid(views_b33: np.ndarray, xy: Tensor) -> Tensor:
    """Apply B homographies to one grid of positions, or to one grid each. Returns (B, H, W, 2)."""
    return apply_homography(upload_tensor(views_b33, xy.device), xy.flatten(-3, -2)).unflatten(1, xy.shape[-3:-1])


def render_views(
    images: Sequence[Tensor], views_b33: np.ndarray, xy: Tensor, padding: str = "border"
) -> tuple[Tensor, Tensor]:
    """Sample each uint8 image at its view of the grid `xy`. Also returns which samples are inside the image.

    An image is low-pass filtered first if the grid is much coarser than its pixels.
    """
    to_unit = (
        np.stack([coordinates.make_resize_matrix(get_image_size(image), UNIT_SIZE) for image in images]) @ views_b33
    )
    grids = warp_grid(coordinates.make_scaling_matrix(2) @ to_unit, xy).clamp(-9, 9)
    depths = views_b33[:, 2] @ (xy.shape[-2] / 2, xy.shape[-3] / 2, 1)
    rendered = []
    for image, grid, spacing in zip(images, grids, np.sqrt(abs(np.linalg.det(views_b33) / depths**3)), strict=True):
        pixels = image[None].float()
        if spacing > 1.5:
            downscaled_size = get_image_size(image).scaled(1.2 / spacing, min_side=2)
            pixels = F.interpolate(pixels, downscaled_size[::-1], mode="bilinear", antialias=True)
        rendered.append(F.grid_sample(pixels, grid[None], padding_mode=padding, align_corners=False))
    return torch.cat(rendered).div_(255), grids.abs().amax(-1) < 1
