"""Reading and writing COLMAP models and their point clouds."""

import shutil
from pathlib import Path

import numpy as np
import pycolmap

from gamma_hloc.io.files import write_atomically
from gamma_hloc.io.text_model import read_text_model
from gamma_hloc.utils.errors import InputError

_MAX_FLOAT32_COORDINATE = 1000.0  # below it, float32 resolves 0.1 mm of a model in metres


def read_model(path: Path, apart_from: Path | None = None) -> pycolmap.Reconstruction:
    """Read a text or binary model, in `path` or in COLMAP's usual subdirectory.

    Raises `InputError` if writing to the output directory `apart_from` would replace the model.
    """
    candidates = path, path / "0", path / "sparse", path / "sparse/0"
    directory = next((d for d in candidates if (d / "cameras.bin").exists() or (d / "cameras.txt").exists()), None)
    if directory is None:
        raise InputError(f"{path} holds no COLMAP model: expected cameras, images and points3D, as .bin or .txt")
    if apart_from and directory.resolve() == (apart_from / "sparse").resolve():
        raise InputError(f"the output would replace the model {directory}; choose another output directory")
    try:
        is_binary = (directory / "cameras.bin").exists()
        model = pycolmap.Reconstruction(directory) if is_binary else read_text_model(directory)
    except InputError:
        raise
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        raise InputError(f"cannot read the COLMAP model {directory}: {' '.join(str(error).split())}") from error
    if not model.num_reg_images():
        raise InputError(f"the COLMAP model {directory} has no posed image")
    return model


def save_model(model: pycolmap.Reconstruction, directory: Path) -> None:
    """Write a binary model. An incomplete write, which COLMAP does not report, raises `OSError` and changes nothing."""
    temporary = directory.with_name(f".{directory.name}.partial")
    temporary.mkdir(parents=True, exist_ok=True)
    try:
        model.write(temporary)
        for name, expected_size in _compute_file_sizes(model).items():
            if (size := (temporary / name).stat().st_size) < expected_size:
                raise OSError(f"cannot write {directory / name}: {size} of {expected_size} bytes; the disk may be full")
        if directory.exists():
            for path in temporary.iterdir():
                path.replace(directory / path.name)
        else:
            temporary.rename(directory)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _compute_file_sizes(model: pycolmap.Reconstruction) -> dict[str, int]:
    """Return the size in bytes of each file of COLMAP's binary format."""
    images = list(map(model.image, model.reg_image_ids()))
    sensor_poses = [pose for rig in model.rigs.values() for pose in rig.non_ref_sensors.values()]
    record_sizes = {
        "cameras.bin": sum(24 + 8 * len(camera.params) for camera in model.cameras.values()),
        "rigs.bin": 16 * model.num_rigs() + sum(9 if pose is None else 65 for pose in sensor_poses),
        "frames.bin": sum(68 + 16 * model.frame(frame_id).num_data_ids() for frame_id in model.reg_frame_ids()),
        "images.bin": sum(73 + len(image.name.encode()) + 24 * image.num_points2D() for image in images),
        "points3D.bin": 51 * model.num_points3D() + 8 * model.compute_num_observations(),
    }
    return {name: 8 + size for name, size in record_sizes.items()}


def write_point_cloud(model: pycolmap.Reconstruction, path: Path) -> None:
    """Write the coloured points as a binary PLY file: in float64 if they are far from the origin, as in UTM."""
    points = [model.point3D(point_id) for point_id in sorted(model.point3D_ids())]
    xyz = np.array([point.xyz for point in points]).reshape(-1, 3)
    is_far = len(xyz) > 0 and np.median(abs(xyz), axis=0).max() > _MAX_FLOAT32_COORDINATE
    ply_type, dtype = ("double", "<f8") if is_far else ("float", "<f4")
    vertices = np.zeros(len(xyz), [("xyz", dtype, 3), ("rgb", "u1", 3)])
    vertices["xyz"], vertices["rgb"] = xyz, np.array([point.color for point in points]).reshape(-1, 3)
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property {ply_type} {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    with write_atomically(path) as temporary:
        temporary.write_bytes("\n".join(header).encode() + vertices.tobytes())


def get_poses(model: pycolmap.Reconstruction) -> dict[str, pycolmap.Rigid3d]:
    """Return `cam_from_world` of each registered image, by name."""
    return {image.name: image.cam_from_world() for image in model.images.values() if image.has_pose}
