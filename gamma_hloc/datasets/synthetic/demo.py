"""The built-in scene: a textured room, viewed from an arc of cameras."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from gamma_hloc.datasets.synthetic.room import look_at, make_random_room
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.geometry.projective import PinholeCamera

_ATLAS_SIZE = ImageSize(1400, 900)


class RenderedView(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) uint8
    depth: np.ndarray  # (H, W) meters
    camera: PinholeCamera


def _draw_atlas(rng: np.random.Generator) -> torch.Tensor:
    """Draw shapes and text of all sizes on a smooth background, so that the texture does not repeat."""
    canvas = cv2.resize(rng.integers(90, 230, (9, 14, 3), np.uint8), _ATLAS_SIZE, interpolation=cv2.INTER_CUBIC)
    for radius in np.geomspace(70, 4, 2200) * rng.uniform(0.3, 1, 2200):
        center, color = rng.uniform(0, _ATLAS_SIZE), (rng.uniform(30, 220) + rng.normal(0, 30, 3)).tolist()
        if rng.random() < 0.12:
            text = "".join(rng.choice(list("GAMMHLOC2345"), 3))
            cv2.putText(
                canvas,
                text,
                center.astype(int).tolist(),
                cv2.FONT_HERSHEY_DUPLEX,
                radius / 25 + 0.4,
                color,
                1,
                cv2.LINE_AA,
            )
        else:
            cv2.fillConvexPoly(
                canvas,
                cv2.convexHull((center + rng.normal(0, radius / 1.5, (5, 2))).astype(np.int32)),
                color,
                cv2.LINE_AA,
            )
    noise = cv2.GaussianBlur(rng.normal(0, 30, canvas.shape[:2]), (0, 0), 1.5)[..., None]
    return torch.tensor((canvas + noise).clip(0, 255) / 255, dtype=torch.float32).permute(2, 0, 1)


def render_demo_views(count: int = 5, size: ImageSize = ImageSize(640, 480), seed: int = 0) -> list[RenderedView]:  # noqa: B008
    rng = np.random.default_rng(seed)
    room = make_random_room(rng, _draw_atlas(rng), density=100, box_count=12)
    light, supersampled_size = torch.tensor([0.75, 0.85, 1.0]), size.scaled(2)
    views = []
    for index, angle in enumerate(np.linspace(-0.4, 0.4, count)):
        eye = np.array([6 * np.sin(angle), 0.5 * (index % 2) - 0.5, 2 - 6 * np.cos(angle)])
        camera = look_at(
            eye, np.array([angle, 0.1 * (index % 3), 2.5]), size.width, width=size.width, height=size.height
        )
        supersampled_camera = PinholeCamera(
            torch.tensor(coordinates.make_resize_matrix(size, supersampled_size)) @ camera.intrinsics,
            camera.rotation,
            camera.translation,
        )
        image = F.avg_pool2d(
            room.render(supersampled_camera, light, width=supersampled_size.width, height=supersampled_size.height)[0],
            2,
        )
        depth = room.render(camera, light, width=size.width, height=size.height)[1]
        views.append(RenderedView((255 * image).round().byte().permute(1, 2, 0).numpy(), depth.numpy(), camera))
    return views


def save_views(views: list[RenderedView], directory: Path) -> list[str]:
    directory.mkdir(parents=True, exist_ok=True)
    names = [f"view{index}.png" for index in range(len(views))]
    for name, view in zip(names, views, strict=True):
        Image.fromarray(view.pixels).save(directory / name, compress_level=1)
    return names
