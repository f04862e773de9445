"""What the HTML pages share: their templates, embedded images and 3-D scenes. A page needs no other file."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pycolmap

from gamma_hloc.io.files import write_atomically
from gamma_hloc.utils.tables import format_cell

_FRUSTUM_CORNERS = np.array([[-0.5, -0.375, 1], [0.5, -0.375, 1], [0.5, 0.375, 1], [-0.5, 0.375, 1]])


def write_page(path: Path, template_name: str, **context: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["cell"] = format_cell
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    with write_atomically(path) as temporary:
        temporary.write_text(environment.get_template(template_name).render(context), "utf-8", errors="replace")


def make_title(image_directory: Path) -> str:
    """Return the last two components only, since a page may be shared."""
    return Path(*image_directory.resolve().parts[-2:]).as_posix()


def make_data_url(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_scene(
    name: str,
    model: pycolmap.Reconstruction,
    max_points: int,
    query_poses: Mapping[str, pycolmap.Rigid3d] | None = None,
) -> dict[str, Any]:
    """Return the points and cameras for viewer.js: centered, upright and of about unit radius."""
    point_ids = sorted(model.point3D_ids())
    points = [model.point3D(point_id) for point_id in point_ids[:: len(point_ids) // max_points + 1]]
    images = sorted((image for image in model.images.values() if image.has_pose), key=lambda image: image.name)
    cameras = [(image.name, image.cam_from_world(), False) for image in images]
    cameras += [(query_name, pose, True) for query_name, pose in (query_poses or {}).items()]
    if not cameras:
        return {"name": name, "points": "", "colors": "", "cameras": [], "frustum_size": 0}
    xyz = np.array([point.xyz for point in points]).reshape(-1, 3)
    centers = np.array([pose.tgt_origin_in_src() for _, pose, _ in cameras])
    rotations = np.array([pose.rotation.matrix() for _, pose, _ in cameras])
    origin = np.mean([np.median(values, axis=0) for values in (xyz, centers) if len(values)], axis=0)
    radii = [np.percentile(np.linalg.norm(values - origin, axis=1), 85) for values in (xyz, centers) if len(values)]
    view_from_world = _choose_view_rotation(rotations)
    xyz, centers = ((values - origin) @ view_from_world.T / max(*radii, 1e-9) for values in (xyz, centers))
    corners = _FRUSTUM_CORNERS @ rotations @ view_from_world.T
    return {
        "name": name,
        "points": base64.b64encode(xyz.astype("<f4").tobytes()).decode(),
        "colors": base64.b64encode(np.array([point.color for point in points], np.uint8).tobytes()).decode(),
        "cameras": [
            {"name": camera_name, "center": center, "corners": frustum, "is_query": is_query}
            for (camera_name, _, is_query), center, frustum in zip(
                cameras, centers.round(5).tolist(), corners.round(2).tolist(), strict=True
            )
        ],
        "frustum_size": float(np.clip(0.5 / np.sqrt(len(cameras)), 0.015, 0.12)),
    }


def _choose_view_rotation(rotations: np.ndarray) -> np.ndarray:
    """Return the first camera's rotation, leveled by the mean of the cameras' y axes if those agree."""
    down = rotations[:, 1].mean(0)
    right = np.cross(down, rotations[0, 2])
    if np.linalg.norm(right) < 0.5:
        return rotations[0]
    axes = np.array([right, down, np.cross(right, down)])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)
