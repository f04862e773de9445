"""Projective geometry on tensors. Points are (..., 2) pixels, with the first pixel's center at (0, 0)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.utils.devices import upload_tensor


def to_homogeneous(xy: Tensor) -> Tensor:
    return F.pad(xy, (0, 1), value=1.0)


def apply_homography(homography: Tensor, xy: Tensor) -> Tensor:
    projected = to_homogeneous(xy) @ homography.mT
    return projected[..., :2] / projected[..., 2:]


def sample_image(image_chw: Tensor, xy_hw2: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """Sample the image at a grid of pixel positions, as (C, H, W). Both arguments may have a batch dimension."""
    if image_chw.ndim == 3:
        return sample_image(image_chw[None], xy_hw2[None], mode, padding)[0]
    max_xy = upload_tensor([image_chw.shape[3] - 1, image_chw.shape[2] - 1], xy_hw2.device)
    normalized = (xy_hw2 * (2 / max_xy) - 1).nan_to_num(-2.0).clamp(-9, 9)
    return F.grid_sample(image_chw, normalized, mode, padding, align_corners=True)


def is_inside_image(xy: Tensor, *, width: int, height: int) -> Tensor:
    x, y = xy.unbind(-1)
    return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)


@dataclass(frozen=True, eq=False)
class PinholeCamera:
    intrinsics: Tensor  # (3, 3)
    rotation: Tensor  # (3, 3), world to camera
    translation: Tensor  # (3,)

    @property
    def center(self) -> Tensor:
        return -self.rotation.T @ self.translation

    @property
    def pose(self) -> Tensor:
        return torch.column_stack([self.rotation, self.translation])

    def compute_rays(self, xy: Tensor) -> Tensor:
        """Return the world directions through pixels, scaled to unit depth."""
        return to_homogeneous(xy) @ upload_tensor(self.intrinsics.inverse().T @ self.rotation, xy.device, xy.dtype)

    def project(self, world: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixels and depths of (..., 3) world points."""
        projected = to_homogeneous(world) @ upload_tensor(self.intrinsics @ self.pose, world.device, world.dtype).T
        return projected[..., :2] / projected[..., 2:], projected[..., 2]


def compute_essential_matrix(camera0: PinholeCamera, camera1: PinholeCamera) -> Tensor:
    """Return E with x1' E x0 = 0 in normalized camera coordinates."""
    rotation = camera1.rotation @ camera0.rotation.T
    baseline = F.normalize(camera1.translation - rotation @ camera0.translation, dim=0)
    return torch.linalg.cross(baseline.expand(3, 3), rotation.T).T


def transfer_by_depth(
    xy0: Tensor, depth0: Tensor, camera0: PinholeCamera, camera1: PinholeCamera, depth1_hw: Tensor
) -> Tensor:
    """Reproject a (H, W, 2) grid of pixels with known depths into camera 1; NaN where occluded or unknown."""
    xy1, depth = camera1.project(
        upload_tensor(camera0.center, xy0.device) + camera0.compute_rays(xy0) * depth0[..., None]
    )
    visible_depth = sample_image(depth1_hw[None], xy1, "nearest", "zeros")[0]
    return xy1.where(((depth0 > 0) & ((visible_depth - depth).abs() < 0.03 * depth))[..., None], torch.nan)
