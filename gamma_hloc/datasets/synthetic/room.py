"""A room of textured boxes, and a ray caster for it. x is right, y is down, and z leads to the far wall."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry.projective import PinholeCamera, sample_image
from gamma_hloc.network.layers import make_grid
from gamma_hloc.utils.devices import upload_tensor

ROOM_BOUNDS = ((-5.0, -3.0, -7.0), (5.0, 2.0, 3.0))  # meters
_RAY_CHUNK_SIZE = {"cpu": 2**13}  # whose intersections fit in the cache


@dataclass(frozen=True, eq=False)
class Room:
    low: Tensor  # (K, 3) corners of the boxes; box 0 is the room itself, seen from inside
    high: Tensor  # (K, 3)
    atlas: Tensor  # (C, H, W), tiled over every face by reflection
    origins: Tensor  # (K * 3, 2), where in the atlas the faces of each box and axis start
    density: float  # atlas pixels per meter

    def render(self, camera: PinholeCamera, light: ArrayLike, *, width: int, height: int) -> tuple[Tensor, Tensor]:
        """Return a (C, H, W) image and its (H, W) depth. `light` is the brightness of the x, y and z faces."""
        device = self.atlas.device
        rays, center = camera.compute_rays(make_grid(height, width, device)), upload_tensor(camera.center, device)
        hits = [self._intersect(center, chunk) for chunk in rays.split(_RAY_CHUNK_SIZE.get(device.type, len(rays)))]
        depth, face = map(torch.cat, zip(*hits, strict=True))
        x, y, z = (center + rays * depth[:, None]).unbind(-1)
        axis = face % 3
        uv = torch.stack([z.where(axis == 0, x), z.where(axis == 1, y)], -1) * self.density + self.origins[face]
        color = sample_image(self.atlas, uv.view(height, width, 2), padding="reflection")
        return color * upload_tensor(light, device)[axis].view(height, width), depth.view(height, width)

    def _intersect(self, center: Tensor, rays_n3: Tensor) -> tuple[Tensor, Tensor]:
        """Return the depth of each ray's first intersection, and the face index 3 * box + axis."""
        inverse = (1 / rays_n3.where(rays_n3 != 0, 1e-9)).T.contiguous()
        a, b = ((corner - center)[..., None] * inverse for corner in (self.low, self.high))
        enter, leave = torch.minimum(a, b), torch.maximum(a, b)
        hits, exits = enter.amax(1), leave.amin(1)
        enter[0], hits[0] = leave[0], exits[0]
        depth, box = hits.where((hits <= exits) & (hits > 0), torch.inf).min(0)
        is_x_face, is_y_face = enter[:, :2].take_along_dim(box[None, None], 0)[0] == depth
        return depth, 3 * box + torch.where(is_x_face, 0, 2 - is_y_face.long())


def make_random_room(rng: np.random.Generator, atlas: Tensor, density: float, box_count: int) -> Room:
    """Each box is attached to the far wall or to the floor."""
    size = rng.uniform((0.4, 0.4, 0.2), (1.8, 2.2, 1.2), (box_count, 3))
    low = rng.uniform((-4.5, -2.5, -0.5), (3.5, 0.5, 2.0), (box_count, 3))
    on_floor = np.arange(box_count) % 3 == 0
    low[on_floor, 1] = ROOM_BOUNDS[1][1] - size[on_floor, 1]
    low[~on_floor, 2] = ROOM_BOUNDS[1][2] - size[~on_floor, 2]
    origins = rng.uniform(0, (atlas.shape[2], atlas.shape[1]), (3 * box_count + 3, 2))
    origins[:3] = atlas.shape[2] / 2, atlas.shape[1] / 2
    lows, highs = upload_tensor(np.array([[ROOM_BOUNDS[0], *low], [ROOM_BOUNDS[1], *(low + size)]]), atlas.device)
    return Room(lows, highs, atlas, upload_tensor(origins, atlas.device), density)


def look_at(
    eye: np.ndarray, target: np.ndarray, focal: float, *, width: int, height: int, roll: float = 0
) -> PinholeCamera:
    position = torch.tensor(eye, dtype=torch.float64)
    forward = F.normalize(torch.tensor(target) - position, dim=0)
    right = F.normalize(torch.linalg.cross(position.new_tensor([np.sin(roll), np.cos(roll), 0]), forward), dim=0)
    rotation = torch.stack([right, torch.linalg.cross(forward, right), forward])
    intrinsics = position.new_tensor([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
    return PinholeCamera(intrinsics, rotation, -rotation @ position)
