"""COLMAP's text models as people and scripts write them. They are normalised, and then read by COLMAP."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pycolmap

from gamma_hloc.io.files import read_text
from gamma_hloc.io.text import resolve_image_name
from gamma_hloc.utils.errors import InputError

_POINTS2D_LINE = re.compile(r"[-+.\deE\s]+")


def read_text_model(directory: Path) -> pycolmap.Reconstruction:
    """Read a text model. POINTS2D lines and points3D.txt are optional, and names may contain spaces."""
    cameras = _read_cameras(directory / "cameras.txt")
    images, points2d = _read_images(directory / "images.txt", set(cameras))
    points3d, rigs, frames = (
        _read_optional_lines(directory / f"{name}.txt") for name in ("points3D", "rigs", "frames")
    )
    if not (points2d and points3d):
        points2d, points3d = {}, []
    files = {
        "cameras": list(cameras.values()),
        "images": [f"{line} image\n{points2d.get(image_id, '')}" for image_id, (_, line) in images.items()],
        "points3D": points3d,
    }
    # COLMAP prefers the poses in frames.txt to edited ones in images.txt. Only multi-camera rigs need that file.
    if any(line.split()[1:2] != ["1"] for line in rigs):
        files |= {"rigs": rigs, "frames": frames}
    with tempfile.TemporaryDirectory() as normalized_directory:
        for name, lines in files.items():
            Path(normalized_directory, f"{name}.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
        model = pycolmap.Reconstruction(normalized_directory)
    for image_id, (name, _) in images.items():
        model.image(image_id).name = name
    return model


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that are neither blank nor comments."""
    for number, line in enumerate(read_text(path, "model file").splitlines(), 1):
        line = line.strip(" \t,;\x1a")
        if line and not line.startswith(("#", '"#')):
            yield number, line


def _read_optional_lines(path: Path) -> list[str]:
    return [line for _, line in _read_lines(path)] if path.exists() else []


def _split_fields(line: str, max_split_count: int = 0) -> list[str]:
    """Split at the separator that follows the leading id, so that a decimal comma is an error, not two numbers."""
    separator = re.match(r"\d*\s*([,;]?)", line)[1]  # type: ignore[index]
    line = re.sub(r"\s+#\s.*", "", line)
    return re.split(rf"\s*{separator}\s*" if separator else r"\s+", line, maxsplit=max_split_count)


def _parse_numbers(fields: list[str]) -> list[float]:
    for field in fields:
        if re.fullmatch(r"[-+]?\d+,\d+\S*", field):
            raise ValueError(f"{field!r} has a comma; write numbers with a decimal point")
    numbers = [float(field) for field in fields]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a number is not finite")
    return numbers


def _read_cameras(path: Path) -> dict[int, str]:
    """Return the normalised line of each camera id."""
    cameras = {}
    for number, line in _read_lines(path):
        try:
            id_field, model_name, width, height, *fields = _split_fields(line)
            camera_id, model_name, params = int(id_field), model_name.strip('"').upper(), _parse_numbers(fields)
            if model_name not in pycolmap.CameraModelId.__members__ or model_name == "INVALID":
                raise ValueError(f"unknown camera model {model_name[:40]!r}")
            camera = pycolmap.Camera(model=model_name, params=params)
            if not camera.verify_params() or any(params[index] <= 0 for index in camera.focal_length_idxs()):
                raise ValueError(f"{model_name} takes {camera.params_info}, with positive focal lengths")
            if camera_id in cameras:
                raise ValueError(f"camera {camera_id} is listed twice")
            size = map(round, _parse_numbers([width, height]))
            cameras[camera_id] = " ".join(map(str, [camera_id, model_name, *size, *params]))
        except ValueError as error:
            raise InputError(
                f"{path}, line {number}: expected 'CAMERA_ID MODEL WIDTH HEIGHT PARAMS...': {error}"
            ) from error
    return cameras


def _read_images(path: Path, camera_ids: set[int]) -> tuple[dict[int, tuple[str, str]], dict[int, str]]:
    """Return, by image id, the name with the normalised pose line, and the POINTS2D line where there is one."""
    images: dict[int, tuple[str, str]] = {}
    points2d, names = {}, set()
    image_id = None
    for number, line in _read_lines(path):
        if image_id is not None and _POINTS2D_LINE.fullmatch(line) and len(line.split()) % 3 == 0:
            points2d[image_id], image_id = line, None
            continue
        try:
            fields = _split_fields(line, 9)
            if len(fields) < 10:
                raise ValueError(f"got {line[:200]!r}")
            image_id, pose, camera_id = int(fields[0]), _parse_numbers(fields[1:8]), int(fields[8])
            name = resolve_image_name(fields[9], lambda _: True) or ""
            norm = math.hypot(*pose[:4])
            if abs(norm - 1) > 0.05:
                raise ValueError(f"the quaternion's norm is {norm:.3g}, not 1")
            if camera_id not in camera_ids:
                raise ValueError(f"camera {camera_id} is not in cameras.txt")
            if image_id in images or name in names:
                raise ValueError(f"image {image_id if image_id in images else name} is listed twice")
        except ValueError as error:
            raise InputError(
                f"{path}, line {number}: expected 'IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME': {error}"
            ) from error
        names.add(name)
        images[image_id] = name, " ".join(map(str, [image_id, *(q / norm for q in pose[:4]), *pose[4:], camera_id]))
    return images, points2d
