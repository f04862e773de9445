"""Triangulation with known cameras and poses."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pycolmap
from tqdm import tqdm

from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm.alignment import get_centers, make_translation
from gamma_hloc.sfm.bearings import compute_bearings, compute_epipolar_errors, compute_posed_errors, has_positive_depth
from gamma_hloc.sfm.database import open_new_database
from gamma_hloc.sfm.mapping import make_pipeline_options
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.triangulation import triangulate_tracks
from gamma_hloc.sfm.verification import MAX_EPIPOLAR_ERROR, MIN_INLIER_COUNT
from gamma_hloc.sfm.view_graph import get_cameras, sample_evenly
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)
PointMatches = tuple[Pair, np.ndarray, np.ndarray]  # the matched points of both images, in COLMAP's pixels
_OPENGL_AXES = pycolmap.Rigid3d(pycolmap.Rotation3d(np.diag([1.0, -1, -1])), np.zeros(3))
# Other conventions, each with the conversion to COLMAP's.
_CONVENTIONS: dict[str, Callable[[pycolmap.Rigid3d], pycolmap.Rigid3d]] = {
    "are camera-to-world; invert them": lambda pose: pose.inverse(),
    "are camera-to-world with OpenGL's camera axes; negate the y and z axes, and invert them": (
        lambda pose: _OPENGL_AXES * pose.inverse()
    ),
    "have OpenGL's camera axes; negate the y and z axes": lambda pose: _OPENGL_AXES * pose,
    "give the camera centre C as the translation; write -R C": (
        lambda pose: pycolmap.Rigid3d(pose.rotation, -(pose.rotation * pose.translation))
    ),
    "have quaternions in the order x, y, z, w; write w first": (
        lambda pose: pycolmap.Rigid3d(pycolmap.Rotation3d(np.roll(pose.rotation.quat, 1)), pose.translation)
    ),
}
_MIN_INLIER_RATIO = 0.4  # for poses to count as agreeing with the matches


def check_pose_convention(model: pycolmap.Reconstruction, samples: Iterable[PointMatches]) -> float | None:
    """Return the ratio of `samples` that fit the model's poses, or None if there are too few matches.

    Raises `InputError` if they fit far better when the poses are read in another convention.
    """
    cameras, poses = get_cameras(model), get_poses(model)
    bearings = []
    for pair, xy0, xy1 in samples:
        if len(xy0) >= MIN_INLIER_COUNT:
            indices = sample_evenly(np.arange(len(xy0)), 200)
            camera0, camera1 = cameras[pair[0]], cameras[pair[1]]
            bearings.append((pair, compute_bearings(camera0, xy0[indices]), compute_bearings(camera1, xy1[indices])))
    if not bearings:
        return None

    def compute_inlier_ratio(convert: Callable[[pycolmap.Rigid3d], pycolmap.Rigid3d]) -> float:
        masks = []
        for (name0, name1), bearings0, bearings1 in bearings:
            pose = convert(poses[name1]) * convert(poses[name0]).inverse()
            errors = compute_epipolar_errors(pycolmap.essential_matrix_from_pose(pose), bearings0, bearings1)
            masks.append((errors <= MAX_EPIPOLAR_ERROR) & has_positive_depth(pose, bearings0.rays, bearings1.rays))
        return float(np.concatenate(masks).mean())

    ratio = compute_inlier_ratio(lambda pose: pose)
    best_ratio, problem = max((compute_inlier_ratio(convert), problem) for problem, convert in _CONVENTIONS.items())
    if best_ratio > max(_MIN_INLIER_RATIO, 1.5 * ratio):
        raise InputError(
            f"the model's poses {problem}. COLMAP's poses map world to camera coordinates, with y down and z forward: "
            f"{ratio:.0%} of the matches fit the poses as given, and {best_ratio:.0%} fit the converted poses"
        )
    return ratio


def check_pose_agreement(model: pycolmap.Reconstruction, samples: Sequence[PointMatches]) -> None:
    """Raise `InputError` if the poses are in another convention, or contradict nearly all matches."""
    ratio = check_pose_convention(model, samples)
    if ratio is not None and ratio < _MIN_INLIER_RATIO:
        message = (
            f"only {ratio:.0%} of the matches lie within {MAX_EPIPOLAR_ERROR:.0f} pixels of the epipolar lines of the "
            "model's cameras and poses; check the intrinsics, and that each pose belongs to its image"
        )
        if ratio < _MIN_INLIER_RATIO / 8:
            raise InputError(message)
        logger.warning("The poses are inaccurate: %s", message)


def write_posed_database(
    path: Path,
    model: pycolmap.Reconstruction,
    keypoints: Mapping[str, np.ndarray],
    pair_matches: Iterable[tuple[Pair, np.ndarray]],
    pair_count: int,
) -> None:
    """Write a database with the model's ids, in which each pair is verified against the model's poses."""
    images = {image.name: image for image in model.images.values()}
    with open_new_database(path) as database:
        for camera in model.cameras.values():
            database.write_camera(camera, use_camera_id=True)
        for rig in model.rigs.values():
            database.write_rig(rig, use_rig_id=True)
        for frame in model.frames.values():
            database.write_frame(frame, use_frame_id=True)
        for name, image in images.items():
            database.write_image(image, use_image_id=True)
            database.write_keypoints(image.image_id, keypoints[name])
        for pair, matches in tqdm(pair_matches, "Verifying", pair_count, unit="pair", delay=2):
            image0, image1 = (images[name] for name in pair)
            xy0, xy1 = keypoints[pair[0]][matches[:, 0]], keypoints[pair[1]][matches[:, 1]]
            # COLMAP ignores a pair whose configuration is left UNDEFINED.
            geometry = pycolmap.TwoViewGeometry(
                config=pycolmap.TwoViewGeometryConfiguration.CALIBRATED,
                inlier_matches=matches[compute_posed_errors(image0, image1, xy0, xy1) <= MAX_EPIPOLAR_ERROR],
            )
            database.write_matches(image0.image_id, image1.image_id, matches)
            database.write_two_view_geometry(image0.image_id, image1.image_id, geometry)


def triangulate_known_poses(
    model: pycolmap.Reconstruction, database_path: Path, options: MappingOptions
) -> pycolmap.Reconstruction:
    """Return a copy of `model` with the points of a database from `write_posed_database`."""
    model = pycolmap.Reconstruction(model)
    model.delete_all_points2D_and_points3D()
    pipeline_options = make_pipeline_options(options, model.num_reg_images())
    cache_options = pycolmap.DatabaseCacheOptions(
        load_all_images=True, min_num_matches=pipeline_options.min_num_matches
    )
    with pycolmap.Database.open(database_path) as database:
        cache = pycolmap.DatabaseCache.create(database, cache_options)
    # Linear triangulation and bundle adjustment lose centimetres at the magnitude of UTM coordinates.
    centroid = get_centers(get_poses(model)).mean(0)
    model.transform(make_translation(-centroid))
    triangulate_tracks(model, cache, pipeline_options)
    model.transform(make_translation(centroid))
    return model
