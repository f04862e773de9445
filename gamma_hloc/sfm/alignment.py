"""The world coordinates of a model: those of an earlier model, of GPS tags, or upright. In the last two, z is up."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pycolmap

from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm.bearings import fit_rotation
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.view_graph import sample_evenly

# The downward direction in stored image coordinates, by EXIF orientation.
_DOWN_DIRECTIONS = {1: (0, 1), 2: (0, 1), 3: (0, -1), 4: (0, -1), 5: (1, 0), 6: (1, 0), 7: (-1, 0), 8: (-1, 0)}
_PITCH_WEIGHT = 0.003  # relative to roll: photographers keep the horizon level, but often look up or down
_HEIGHT_WEIGHT = 0.01  # of the prior that the cameras are at one height
_MIN_GPS_SPREAD = 1.0  # metres
_MAX_GPS_RESIDUAL = 0.5  # of the positions' spread
_MAX_TILT_ERROR = np.radians(1)  # with which GPS altitudes must determine the vertical to be used for it


def get_centers(poses: Mapping[str, pycolmap.Rigid3d]) -> np.ndarray:
    return np.array([pose.tgt_origin_in_src() for pose in poses.values()])


def make_translation(offset: np.ndarray) -> pycolmap.Sim3d:
    return pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), offset)


def transform_poses(new_from_old: pycolmap.Sim3d, poses: Mapping[str, pycolmap.Rigid3d]) -> dict[str, pycolmap.Rigid3d]:
    return {name: new_from_old.transform_camera_world(pose) for name, pose in poses.items()}


def estimate_pose_alignment(
    source_poses: Mapping[str, pycolmap.Rigid3d], target_poses: Mapping[str, pycolmap.Rigid3d]
) -> pycolmap.Sim3d | None:
    """Return `target_from_source`. It uses the orientations too, so two common images or collinear ones suffice."""
    names = sorted(source_poses.keys() & target_poses.keys())
    if len(names) < 2:
        return None
    source, target = ({name: poses[name] for name in names} for poses in (source_poses, target_poses))
    rotation = fit_rotation(*(np.vstack([p.rotation.matrix() for p in poses.values()]) for poses in (source, target)))
    source_centers, target_centers = get_centers(source) @ rotation.T, get_centers(target)
    source_spread, target_spread = (np.linalg.norm(centers.std(0)) for centers in (source_centers, target_centers))
    if min(source_spread, target_spread) < 1e-12:
        return None
    scale = target_spread / source_spread
    return pycolmap.Sim3d(scale, pycolmap.Rotation3d(rotation), (target_centers - scale * source_centers).mean(0))


def align_model(model: pycolmap.Reconstruction, metadata: Mapping[str, ImageMetadata]) -> dict[str, Any]:
    """Transform `model` to east-north-up metres if GPS tags allow it, else upright. Returns the frame's description."""
    model.normalize()
    model.transform(_estimate_upright_rotation(get_poses(model), metadata))
    poses = get_poses(model)
    positions = {name: gps for name in sorted(poses) if (gps := metadata[name].gps)}
    if len(positions) >= 3:
        has_altitudes = all(gps.altitude is not None for gps in positions.values())
        geodetic = np.array([(lat, lon, altitude if has_altitudes else 0) for lat, lon, altitude in positions.values()])
        origin = np.quantile(geodetic, 0.5, axis=0, method="lower")
        enu = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).ellipsoid_to_enu(geodetic, *origin)
        centers = get_centers({name: poses[name] for name in positions})
        enu_from_world = _estimate_tilted_alignment(centers, enu) if has_altitudes else None
        if enu_from_world := enu_from_world or _estimate_level_alignment(centers, enu):
            model.transform(enu_from_world)
            residuals = np.linalg.norm((enu_from_world * centers - enu)[:, : 3 if has_altitudes else 2], axis=1)
            return {
                "type": "gps",
                "origin": dict(zip(("latitude", "longitude", "altitude"), origin.tolist(), strict=True)),
                "median_residual_m": float(np.median(residuals)),
            }
    return {"type": "upright"}


def _estimate_upright_rotation(
    poses: Mapping[str, pycolmap.Rigid3d], metadata: Mapping[str, ImageMetadata]
) -> pycolmap.Sim3d:
    """Find the vertical that is most nearly perpendicular to the images' horizontal axes."""
    rotations = np.array([pose.rotation.matrix() for pose in poses.values()])
    down_in_images = np.array([(*_DOWN_DIRECTIONS[metadata[name].orientation], 0) for name in poses])
    downs, forwards = np.einsum("ni,nij->nj", down_in_images, rotations), rotations[:, 2]
    rights = np.cross(downs, forwards)
    center_covariance = np.cov(get_centers(poses).T)
    height_cost = _HEIGHT_WEIGHT * center_covariance / np.trace(center_covariance)
    down = downs.mean(0) + 0.3 * forwards.mean(0)  # the images of a nadir survey have no common downward direction
    weights = np.ones(len(poses))
    for _ in range(10):
        mean_down = weights @ downs / weights.sum()
        cost = (rights.T * weights) @ rights / weights.sum() - _PITCH_WEIGHT * np.outer(mean_down, mean_down)
        # Cameras that all face one way, along a wall, say nothing about the vertical by their positions.
        vertical = np.linalg.eigh(cost + height_cost * (1 - mean_down @ mean_down))[1][:, 0]
        down = vertical * (1 if vertical @ down >= 0 else -1)
        weights = 1 / (1 + (rights @ down / 0.15) ** 2)  # discounts images that are sideways without a tag
    x_axis = min(rights, key=lambda right: abs(right @ down))
    x_axis = x_axis - (x_axis @ down) * down
    x_axis /= np.linalg.norm(x_axis)
    return pycolmap.Sim3d(1.0, pycolmap.Rotation3d(np.array([x_axis, np.cross(x_axis, down), -down])), np.zeros(3))


def _estimate_level_alignment(centers: np.ndarray, enu: np.ndarray) -> pycolmap.Sim3d | None:
    """Fit heading, scale and translation by least median of squares. It is valid for a straight walk too."""
    source, target = centers[:, :2] @ (1, 1j), enu[:, :2] @ (1, 1j)  # a 2-D similarity is a complex affine map
    best_residuals = None
    for i, j in itertools.combinations(sample_evenly(np.arange(len(source)), 30), 2):
        if source[i] != source[j] and target[i] != target[j]:
            factor = (target[i] - target[j]) / (source[i] - source[j])
            residuals = abs(factor * (source - source[i]) + target[i] - target)
            if best_residuals is None or _get_majority_error(residuals) < _get_majority_error(best_residuals):
                best_residuals = residuals
    if best_residuals is None:
        return None
    inliers = best_residuals <= 4 * _get_majority_error(best_residuals) + 0.01
    factor, offset = np.linalg.lstsq(np.vander(source[inliers], 2), target[inliers])[0]
    spread = target[inliers].std()
    if spread < _MIN_GPS_SPREAD or (factor * source + offset - target)[inliers].std() > _MAX_GPS_RESIDUAL * spread:
        return None
    height = np.median(enu[:, 2] - abs(factor) * centers[:, 2])
    rotation = pycolmap.Rotation3d(np.array([0, 0, np.angle(factor)]))
    return pycolmap.Sim3d(abs(factor), rotation, np.array([offset.real, offset.imag, height]))


def _get_majority_error(residuals: np.ndarray) -> float:
    """Return the median of the residuals other than the two that a minimal sample fits exactly."""
    return float(np.sort(residuals)[len(residuals) // 2 + 1])


def _estimate_tilted_alignment(centers: np.ndarray, enu: np.ndarray) -> pycolmap.Sim3d | None:
    """Fit a full similarity. Returns None unless the positions are accurate and spread in two dimensions."""
    spread = np.median(np.linalg.norm(enu - np.median(enu, 0), axis=1))
    if len(enu) < 4 or spread < _MIN_GPS_SPREAD:
        return None
    max_error = spread / 4
    options = pycolmap.RANSACOptions(max_error=max_error, random_seed=0)
    result = pycolmap.estimate_sim3d_robust(centers, enu, options)
    if result is None or result["num_inliers"] < max(4, len(enu) / 2):
        return None
    enu_from_world, inliers = result["tgt_from_src"], result["inlier_mask"]
    residuals = (enu_from_world * centers - enu)[inliers]
    standard_deviation = np.sqrt((residuals**2).sum() / (residuals.size - 7))
    second_extent = np.linalg.svd(enu[inliers] - enu[inliers].mean(0), compute_uv=False)[1]
    return enu_from_world if standard_deviation < _MAX_TILT_ERROR * second_extent else None
