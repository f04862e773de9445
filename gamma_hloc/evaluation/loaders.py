"""Benchmark loaders, selected by directory layout."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap

from gamma_hloc.evaluation.protocols import (
    HOMOGRAPHY_SHORT_SIDE,
    CorrespondenceSample,
    HomographySample,
    PoseSample,
    Sample,
)
from gamma_hloc.evaluation.resizing import SizeRule, scale_size
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.files import read_text
from gamma_hloc.io.images import is_image_name, read_image_size
from gamma_hloc.io.megadepth import read_scene_info
from gamma_hloc.io.models import read_model
from gamma_hloc.pairs.files import read_pairs
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require

# D2-Net's protocol, which LoFTR follows, excludes these sequences for their image size.
_HPATCHES_EXCLUDED_SEQUENCES = {
    *("i_contruction", "i_crownnight", "i_dc", "i_pencils", "i_whitebuilding"),
    *("v_artisans", "v_astronautis", "v_talent"),
}
_HPATCHES_MAX_MATCHES = 1000
_MEGADEPTH_INDEX_PATTERNS = "*scene_info/*.npz", "scene_info_val_1500/*.npz"
_MEGADEPTH_IMAGE_ROOTS = ".", "megadepth_test_1500", "test", "../test", "../data/megadepth/test"
_MEGADEPTH_LONG_SIDE = 832
_SCANNET_SIZE = ImageSize(640, 480)
_RANSAC_THRESHOLD = 0.5  # in stored pixels for MegaDepth, and in resized pixels for ScanNet
_MEGADEPTH_EPIPOLAR_THRESHOLD, _SCANNET_EPIPOLAR_THRESHOLD = 1e-4, 5e-4


@dataclass(frozen=True)
class Benchmark:
    name: str
    samples: list[Sample]
    auc_thresholds: tuple[float, ...]
    size_rule: SizeRule | None = None  # of the published protocol; with None, matchers get the stored images


def _load_posed_scene(directory: Path) -> Benchmark:
    model = read_model(directory / "sparse")
    images = {image.name: image for image in model.images.values() if image.has_pose}
    samples: list[Sample] = []
    for pair in read_pairs(directory / "pairs.txt", directory / "images"):
        require(images.keys() >= set(pair), f"{directory / 'sparse'} lacks a pose for the pair {' '.join(pair)}")
        image0, image1 = (images[name] for name in pair)
        cameras = [model.cameras[image.camera_id] for image in (image0, image1)]
        for name, camera in zip(pair, cameras, strict=True):
            require(
                bool(camera.focal_length_idxs()),
                f"cannot evaluate {name}: its camera model {camera.model.name} has no focal length",
            )
        threshold = sum(max(camera.width, camera.height) for camera in cameras) / 2 / 1024
        pose = (image1.cam_from_world() * image0.cam_from_world().inverse()).matrix()
        path0, path1 = (directory / "images" / name for name in pair)
        samples.append(PoseSample(path0, path1, cameras[0], cameras[1], pose, threshold))
    return Benchmark(directory.name, samples, (1, 5, 10))


def _find_image(directory: Path, stem: str) -> Path:
    paths = sorted(path for path in directory.glob(f"{stem}.*") if is_image_name(path.name))
    require(bool(paths), f"{directory} lacks image {stem}")
    return paths[0]


def _read_matrix(path: Path, kind: str, column_count: int, row_count: int | None = None) -> np.ndarray:
    lines = read_text(path, kind).splitlines()
    try:
        matrix = np.loadtxt(lines, ndmin=2)
    except ValueError as error:
        raise InputError(f"cannot read {kind} {path}: {error}") from error
    require(
        matrix.shape == (row_count or len(matrix), column_count),
        f"{kind} {path} must be {row_count or 'N'} x {column_count} numbers, got {len(matrix)} x {matrix.shape[1]}",
    )
    return matrix


def _load_homographies(directory: Path) -> Benchmark:
    """HPatches is recognized by its PPM files."""
    is_hpatches = any(directory.glob("*/1.ppm"))
    samples: list[Sample] = [
        HomographySample(
            _find_image(path.parent, "1"),
            _find_image(path.parent, path.name.removeprefix("H_1_")),
            _read_matrix(path, "homography", 3, 3),
            _HPATCHES_MAX_MATCHES if is_hpatches else None,
        )
        for path in sorted(directory.glob("*/H_1_*"))
        if not (is_hpatches and path.parent.name in _HPATCHES_EXCLUDED_SEQUENCES)
    ]
    size_rule = (lambda size: scale_size(size, HOMOGRAPHY_SHORT_SIDE / min(size))) if is_hpatches else None
    return Benchmark(directory.name, samples, (3, 5, 10), size_rule)


def _load_correspondences(directory: Path) -> Benchmark:
    samples: list[Sample] = [
        CorrespondenceSample(
            _find_image(path.parent, "1"), _find_image(path.parent, "2"), _read_matrix(path, "correspondence file", 4)
        )
        for path in sorted(directory.glob("*/corrs.txt"))
    ]
    return Benchmark(directory.name, samples, ())


def _make_pinhole_camera(intrinsics: np.ndarray) -> pycolmap.Camera:
    """`intrinsics` is in COLMAP's pixel convention."""
    return pycolmap.Camera(model="PINHOLE", params=intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]])


def _load_megadepth(directory: Path) -> Benchmark:
    """Each index directory holds the same 1500 pairs, so only the first is read."""
    index_paths = next(paths for pattern in _MEGADEPTH_INDEX_PATTERNS if (paths := sorted(directory.glob(pattern))))
    samples: list[Sample] = []
    for scene in map(read_scene_info, index_paths):
        for (index0, index1), *_ in scene["pair_infos"]:
            path0, path1 = (_find_megadepth_image(directory, scene["image_paths"][i]) for i in (index0, index1))
            camera0, camera1 = (_make_pinhole_camera(scene["intrinsics"][i]) for i in (index0, index1))
            pose = (scene["poses"][index1] @ np.linalg.inv(scene["poses"][index0]))[:3]
            samples.append(
                PoseSample(path0, path1, camera0, camera1, pose, _RANSAC_THRESHOLD, _MEGADEPTH_EPIPOLAR_THRESHOLD)
            )
    return Benchmark(
        "MegaDepth-1500", samples, (5, 10, 20), lambda size: scale_size(size, _MEGADEPTH_LONG_SIDE / max(size))
    )


def _find_megadepth_image(directory: Path, name: str) -> Path:
    for root in _MEGADEPTH_IMAGE_ROOTS:
        # The parent is taken lexically, since LoFTR's setup makes these directories symbolic links.
        if (path := Path(os.path.normpath(directory / root), name)).is_file():
            return path
    raise InputError(f"MegaDepth image {name} is in none of {', '.join(_MEGADEPTH_IMAGE_ROOTS)} under {directory}")


def _load_scannet(directory: Path) -> Benchmark:
    """The intrinsics are those of the images after resizing to 640 x 480."""
    with np.load(directory / "test.npz") as pairs, np.load(directory / "intrinsics.npz") as file:
        names, poses, scene_intrinsics = pairs["name"], pairs["rel_pose"].reshape(-1, 3, 4), dict(file)
    samples: list[Sample] = []
    for (scene_id, scan_id, *frame_ids), pose in zip(names, poses.astype(float), strict=True):
        scene = f"scene{scene_id:04d}_{scan_id:02d}"
        path0, path1 = (directory / scene / "color" / f"{frame_id}.jpg" for frame_id in frame_ids)
        to_stored = coordinates.make_resize_matrix(_SCANNET_SIZE, read_image_size(path0))
        intrinsics = to_stored @ scene_intrinsics[scene]
        intrinsics[:2, 2] = coordinates.to_colmap(intrinsics[:2, 2])
        camera, threshold = _make_pinhole_camera(intrinsics), _RANSAC_THRESHOLD * to_stored[0, 0]
        samples.append(PoseSample(path0, path1, camera, camera, pose, threshold, _SCANNET_EPIPOLAR_THRESHOLD))
    return Benchmark("ScanNet-1500", samples, (5, 10, 20), lambda _: _SCANNET_SIZE)


_LOADERS = {
    "pairs.txt": _load_posed_scene,
    "*/H_1_*": _load_homographies,
    "*/corrs.txt": _load_correspondences,
    **dict.fromkeys(_MEGADEPTH_INDEX_PATTERNS, _load_megadepth),
    "intrinsics.npz": _load_scannet,
}


def find_benchmarks(directory: Path, max_depth: int = 2) -> Iterator[Benchmark]:
    for pattern, load_benchmark in _LOADERS.items():
        if any(directory.glob(pattern)):
            yield load_benchmark(directory)
            return
    for child in sorted(directory.glob("*/")) if max_depth else ():
        yield from find_benchmarks(child, max_depth - 1)
