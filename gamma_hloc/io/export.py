"""Training data for Gaussian splatting and nerfstudio: undistorted images with centred pinhole cameras.

The reference splatting loader ignores the principal point, decodes names byte by byte and, in older versions, drops
their directories. Both loaders compute in float32. The export is therefore centred, flat, ASCII and near the origin.
"""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import pycolmap
from PIL import Image
from tqdm import tqdm

from gamma_hloc.geometry import coordinates
from gamma_hloc.io.files import write_atomically, write_json
from gamma_hloc.io.images import read_image
from gamma_hloc.io.models import save_model, write_point_cloud

ExportFormat = Literal["splat", "nerfstudio"]
MaskReader = Callable[[str], np.ndarray | None]  # from an image name to (H, W) values, zero where masked
_MAX_HALF_ANGLE = math.radians(55)  # of a fisheye image's undistorted view
_MAX_CENTROID_DISTANCE = 1000.0
_CUBE_FACES = {  # the rotation vector of each face's camera, in quarter turns
    "front": (0, 0, 0),
    "right": (0, -1, 0),
    "back": (0, 2, 0),
    "left": (0, 1, 0),
    "up": (-1, 0, 0),
    "down": (1, 0, 0),
}


class _View(NamedTuple):
    name: str
    source: pycolmap.Image
    camera: pycolmap.Camera
    view_from_source: pycolmap.Rotation3d


def export_model(
    model: pycolmap.Reconstruction,
    image_directory: Path,
    output_directory: Path,
    export_format: ExportFormat,
    read_mask: MaskReader = lambda _: None,
) -> None:
    """Write `images/`, and `sparse/0/` or `transforms.json`. Images that are already there are kept.

    Masked and transparent pixels are transparent in the exported images, which both trainers read as background.
    """
    views = list(_list_views(model))
    names = _write_images(views, image_directory, output_directory / "images", read_mask)
    exported = _create_pinhole_model(model, [view._replace(name=name) for view, name in zip(views, names, strict=True)])
    centroid = np.mean([view.source.projection_center() for view in views], axis=0)
    offset = -centroid.round() if abs(centroid).max() > _MAX_CENTROID_DISTANCE else np.zeros(3)
    exported.transform(pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), offset))
    if offset.any():
        write_json(output_directory / "offset.json", {"model_from_export": (-offset).tolist()})
    if export_format == "splat":
        save_model(exported, output_directory / "sparse/0")
    else:
        write_point_cloud(exported, output_directory / "sparse_pc.ply")
        frames = [_describe_frame(image) for _, image in sorted(exported.images.items())]
        transforms = {"camera_model": "OPENCV", "ply_file_path": "sparse_pc.ply", "frames": frames}
        write_json(output_directory / "transforms.json", transforms)


def _describe_frame(image: pycolmap.Image) -> dict[str, object]:
    """nerfstudio's poses are camera-to-world, with OpenGL's camera axes: y up and z backwards."""
    world_from_cam = np.vstack([image.cam_from_world().inverse().matrix() * (1, -1, -1, 1), (0, 0, 0, 1)])
    return {
        "file_path": f"images/{image.name}",
        "w": image.camera.width,
        "h": image.camera.height,
        **dict(zip(("fl_x", "fl_y", "cx", "cy"), image.camera.params.tolist(), strict=True)),
        "transform_matrix": world_from_cam.tolist(),
    }


def _list_views(model: pycolmap.Reconstruction) -> Iterator[_View]:
    """Yield one pinhole view of each registered image, or six of an equirectangular one. Names have no suffix."""
    pinholes = {camera_id: _make_pinhole(camera) for camera_id, camera in model.cameras.items()}
    used_names = set()
    for image in sorted(map(model.image, model.reg_image_ids()), key=lambda image: image.name):
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", image.name.rpartition(".")[0] or image.name)[-200:]
        faces = {f"_{face}": turns for face, turns in _CUBE_FACES.items()}
        for suffix, turns in (faces if image.camera.is_spherical() else {"": (0, 0, 0)}).items():
            name = stem + suffix
            while name.lower() in used_names:
                name += f"_{image.image_id}"
            used_names.add(name.lower())
            yield _View(name, image, pinholes[image.camera_id], pycolmap.Rotation3d(np.multiply(turns, math.pi / 2)))


def _make_pinhole(camera: pycolmap.Camera) -> pycolmap.Camera:
    """Return the largest centred pinhole camera of the same focal length that sees no pixel outside the image."""
    if camera.is_spherical():
        focal_lengths = np.full(2, round(camera.width / (2 * math.pi)))
        half_size = focal_lengths
    else:
        focal_lengths, size = np.array([camera.focal_length_x, camera.focal_length_y]), (camera.width, camera.height)
        limits = np.full(2, math.tan(_MAX_HALF_ANGLE) if camera.is_perspective_fisheye() else np.inf)
        for axis in range(2):
            for sign, position in ((-1, 0), (1, size[axis])):
                border = np.linspace((0, 0), size, 65)
                border[:, axis] = position
                tangents = sign * camera.cam_from_img(border)[:, axis]
                limits[axis] = tangents[tangents > 0].min(initial=limits[axis])
        half_size = np.minimum(limits * focal_lengths, size)
    width, height = np.maximum(2 * half_size + 1e-6, 1).astype(int)
    params = [*focal_lengths, width / 2, height / 2]
    return pycolmap.Camera(camera_id=camera.camera_id, model="PINHOLE", width=width, height=height, params=params)


def _write_images(
    views: list[_View], image_directory: Path, output_directory: Path, read_mask: MaskReader
) -> list[str]:
    """Undistort the views, and return their file names: JPEG, or PNG where some pixels are transparent."""
    cameras = {view.source.camera_id: (view.source.camera, view.camera) for view in views}

    @lru_cache(maxsize=len(_CUBE_FACES))
    def compute_source_pixels(camera_id: int, quaternion: tuple[float, ...]) -> np.ndarray:
        source_camera, camera = cameras[camera_id]
        x, y = np.meshgrid(np.arange(camera.width), np.arange(camera.height))
        rays = camera.cam_ray_from_img(coordinates.to_colmap(np.column_stack([x.ravel(), y.ravel()])))
        xy = source_camera.img_from_cam(rays @ pycolmap.Rotation3d(np.array(quaternion)).matrix())
        return coordinates.from_colmap(xy).astype(np.float32).reshape(*x.shape, 2)

    def write_image(view: _View) -> str:
        for suffix in (".jpg", ".png"):
            if (output_directory / (view.name + suffix)).exists():
                return view.name + suffix
        source = read_image(image_directory / view.source.name, color=True)
        source_pixels = compute_source_pixels(view.source.camera_id, tuple(view.view_from_source.quat))
        pixels = cv2.remap(source.pixels, source_pixels, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        alpha, mask = source.alpha, read_mask(view.source.name)
        if mask is not None:
            alpha = np.where(mask > 0, 255 if alpha is None else alpha, 0).astype(np.uint8)
        if alpha is not None:
            alpha = cv2.remap(alpha, source_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        name = view.name + (".jpg" if alpha is None else ".png")
        with write_atomically(output_directory / name) as temporary:
            if alpha is None:
                Image.fromarray(pixels).save(temporary, "JPEG", quality=97, subsampling=0)
            else:
                Image.fromarray(np.dstack([pixels, alpha])).save(temporary, "PNG", compress_level=3)
        return name

    with ThreadPoolExecutor(4) as executor:  # each thread holds several copies of an image
        return list(tqdm(executor.map(write_image, views), "Exporting", len(views), unit="image", delay=2))


def _create_pinhole_model(model: pycolmap.Reconstruction, views: list[_View]) -> pycolmap.Reconstruction:
    """Return `model` as seen by `views`. Observations outside a view are dropped."""
    exported = pycolmap.Reconstruction()
    tracks = {point_id: pycolmap.Track() for point_id in sorted(model.point3D_ids())}
    for image_id, view in enumerate(views, 1):
        if not exported.exists_camera(view.camera.camera_id):
            exported.add_camera_with_trivial_rig(view.camera)
        observations = view.source.get_observation_points2D()
        rays = view.source.camera.cam_ray_from_img(np.array([point.xy for point in observations]).reshape(-1, 2))
        xy = view.camera.img_from_cam(view.view_from_source * rays.reshape(-1, 3)).reshape(-1, 2)
        indices = np.flatnonzero(((xy >= 0) & (xy <= (view.camera.width, view.camera.height))).all(1))
        image = pycolmap.Image(
            name=view.name, keypoints=xy[indices], camera_id=view.camera.camera_id, image_id=image_id
        )
        view_from_world = pycolmap.Rigid3d(view.view_from_source, np.zeros(3)) * view.source.cam_from_world()
        exported.add_image_with_trivial_frame(image, view_from_world)
        for keypoint_index, index in enumerate(indices.tolist()):
            tracks[observations[index].point3D_id].add_element(image_id, keypoint_index)
    for point_id, track in tracks.items():
        if track.length():
            exported.add_point3D(model.point3D(point_id).xyz, track, model.point3D(point_id).color)
    exported.update_point_3d_errors()
    return exported
