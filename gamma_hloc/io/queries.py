"""The text files of the visual localization benchmarks: query lists and poses."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import pycolmap

from gamma_hloc.io.files import write_text
from gamma_hloc.io.models import get_poses, read_model
from gamma_hloc.io.text import read_content_lines, resolve_image_name
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require

_CAMERA_MODELS = "|".join(name for name in pycolmap.CameraModelId.__members__ if name != "INVALID")
_QUERY_LINE = re.compile(rf"(.+?)[\s,;]+({_CAMERA_MODELS})[\s,;]+([^a-df-z]*)", re.IGNORECASE)


def _parse_numbers(text: str) -> list[float]:
    """Commas separate numbers only where nothing else does; otherwise one between digits is ambiguous."""
    separators = r"[\s,;]+" if not re.search(r"[\s;]", text) or not re.search(r"\d,\d", text) else r"[\s;]+"
    values = [float(token) for token in re.split(separators, text)]
    if not np.isfinite(values).all():
        raise ValueError("a number is not finite")
    return values


def has_valid_params(camera: pycolmap.Camera) -> bool:
    if not (camera.verify_params() and np.isfinite(camera.params).all()):
        return False
    return bool((camera.params[camera.focal_length_idxs() or camera.metadata_params_idxs()] > 0).all())


def _parse_camera(model_name: str, text: str) -> pycolmap.Camera:
    width, height, *params = _parse_numbers(text)
    if model_name == "EQUIRECTANGULAR" and not params:  # its parameters repeat the size
        params = [width, height]
    camera = pycolmap.Camera(model=model_name, width=int(width), height=int(height), params=params)
    if not has_valid_params(camera):
        raise ValueError(f"{model_name} takes {camera.params_info}, with positive focal lengths; got {params}")
    return camera


def read_queries(patterns: Sequence[Path], image_directory: Path) -> dict[str, pycolmap.Camera | None]:
    """Read lines of `name MODEL width height parameters...`, or of a name alone, from files or glob patterns."""

    def resolve(text: str) -> str | None:
        return resolve_image_name(text, lambda name: os.path.isfile(image_directory / name))

    queries: dict[str, pycolmap.Camera | None] = {}
    paths = [
        Path(path)
        for pattern in patterns
        for path in (not pattern.exists() and sorted(glob.glob(str(pattern)))) or [str(pattern)]
    ]
    for path in paths:
        for line_number, line in read_content_lines(path, "query list"):
            fields = _QUERY_LINE.fullmatch(line)
            name = resolve(fields[1] if fields else line)
            if line.startswith("#") and not name:
                continue
            try:
                if not name:
                    raise ValueError(
                        f"image {fields[1]} is not in {image_directory}"
                        if fields
                        else f"expected 'name MODEL width height parameters...' with a COLMAP model, or the name of "
                        f"an image in {image_directory}; got {line[:200]!r}"
                    )
                camera = _parse_camera(fields[2].upper(), fields[3]) if fields else None
                previous = queries.setdefault(name, camera)
                if (previous is None) != (camera is None) or previous != camera:
                    raise ValueError(f"{name} is listed before with another camera")
            except (ValueError, TypeError) as error:
                raise InputError(f"{path}, line {line_number}: {str(error).splitlines()[0]}") from error
    require(bool(queries), f"query list {paths[0]} names no image")
    return queries


def get_result_names(names: Sequence[str], *, prepend_camera_name: bool = False) -> dict[str, str]:
    """Return the name of each query in a poses file: its base name, or all full names if base names collide.

    `prepend_camera_name` gives `directory/name`, as hloc's option does for RobotCar, Cambridge and 7Scenes.
    """
    result_names = {name: "/".join(PurePosixPath(name).parts[-2 if prepend_camera_name else -1 :]) for name in names}
    if len(set(result_names.values())) == len(result_names):
        return result_names
    require(not prepend_camera_name, "two queries have the same directory/name; omit --prepend-camera-name")
    return {name: name for name in names}


def write_poses(path: Path, poses: Mapping[str, pycolmap.Rigid3d]) -> None:
    """Write `name qw qx qy qz tx ty tz`, world to camera, without rounding."""
    rows = (
        [name, *np.roll(pose.rotation.quat, 1).tolist(), *pose.translation.tolist()] for name, pose in poses.items()
    )
    write_text(path, "".join(" ".join(map(str, row)) + "\n" for row in rows))


def read_poses(path: Path) -> dict[str, pycolmap.Rigid3d]:
    """Read the poses of a COLMAP model's directory, or of a file in the format of `write_poses`."""
    if path.is_dir():
        return get_poses(read_model(path))
    poses = {}
    for line_number, line in read_content_lines(path, "poses file"):
        if line.startswith("#"):
            continue
        name, *tokens = line.rsplit(maxsplit=7)
        try:
            w, x, y, z, tx, ty, tz = _parse_numbers(" ".join(tokens))
        except ValueError as error:
            message = f"{path}, line {line_number}: expected 'name qw qx qy qz tx ty tz', got {line[:200]!r}"
            raise InputError(message) from error
        quaternion = np.array([x, y, z, w])
        require(bool(quaternion.any()), f"{path}, line {line_number}: the quaternion is zero")
        rotation = pycolmap.Rotation3d(quaternion / np.linalg.norm(quaternion))
        poses[name] = pycolmap.Rigid3d(rotation, np.array([tx, ty, tz]))
    return poses
