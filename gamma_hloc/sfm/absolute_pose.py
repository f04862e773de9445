"""The pose of one camera from 2-D to 3-D correspondences, with a check of its intrinsics and its uncertainty."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pycolmap

# Thresholds in pixels refer to an image of this long side, and grow with a larger one.
_REFERENCE_LONG_SIDE = 832
_MAX_ERROR_PIXELS = 4.0
_SCORE_SCALE_PIXELS = 1.0  # the residual at which a correspondence scores 0.5
_MIN_NOISE_PIXELS = 0.1
_MIN_CORRESPONDENCES = 12
_MAX_RANSAC_POINTS = 1000
# Neighboring correspondences share the errors of the map, so more of them do not make an estimate more certain.
_MAX_INDEPENDENT_POINTS = 100
_MIN_FOCAL_CHANGE, _MIN_FOCAL_SIGMAS = 0.01, 5.0  # for an estimated focal length to replace the prior one
_MIN_GAIN = 1.25  # in score or in mean error, for another camera model to replace the current one
_MIN_CALIBRATION_SCORE = 30.0  # with less support, more free parameters only fit outliers
_GOOD_INLIER_RATIO, _GOOD_INLIER_SCORE = 0.6, 0.75  # a prior camera with both is not compared with other models
_SIMILARITY_TOLERANCE = 0.03  # relative, of two focal lengths or two fits
_FISHEYE_FOCAL_FACTORS = 0.3, 0.42, 0.6  # initial focal lengths, in long sides


@dataclass(frozen=True, eq=False)
class PoseEstimate:
    cam_from_world: pycolmap.Rigid3d
    camera: pycolmap.Camera
    inlier_mask: np.ndarray  # (N,)
    score: float  # the sum of Cauchy weights over the inliers
    mean_error: float  # of the inliers, in pixels
    position_uncertainty: float  # the standard deviation of the camera's center over the median inlier distance
    focal_uncertainty: float  # the relative standard deviation of the focal length; 0 if it was fixed

    @property
    def is_good_fit(self) -> bool:
        """Whether most correspondences are inliers, with small residuals."""
        inlier_mask = self.inlier_mask
        return inlier_mask.mean() >= _GOOD_INLIER_RATIO and self.score >= _GOOD_INLIER_SCORE * inlier_mask.sum()


def estimate_absolute_pose(
    points2D: np.ndarray,
    points3D: np.ndarray,
    camera: pycolmap.Camera,
    *,
    has_prior: bool,
    map_camera: pycolmap.Camera | None = None,
) -> PoseEstimate | None:
    """Return the pose for (N, 2) points in COLMAP's pixel convention, or None if RANSAC finds none.

    With `has_prior`, `camera` is kept unless the correspondences contradict it. Without, only its size is used. A
    calibrated `map_camera` is preferred if it fits as well, since the query may have been taken with it.
    """
    if len(points2D) < _MIN_CORRESPONDENCES:
        return None
    # A rotation about a distant origin, as in UTM coordinates, is indistinguishable from a translation.
    origin = np.median(points3D, axis=0)
    points2D, points3D = points2D.astype(float), points3D - origin
    best = None
    if has_prior:
        best = _fit_pose(points2D, points3D, camera)
        calibrated = None if camera.is_spherical() else _fit_pose(points2D, points3D, camera, refine_focal=True)
        if calibrated and calibrated.score >= _MIN_CALIBRATION_SCORE and _contradicts_focal_length(calibrated, best):
            best = calibrated
    # Part of a fisheye or a panorama fits a pinhole passably, with a wrong pose, so an unknown camera tries all models.
    if not (best and best.is_good_fit):
        for index, initial in enumerate(_make_generic_cameras(camera.width, camera.height)):
            is_default = not has_prior and index == 0
            if is_default or len(points2D) >= _MIN_CALIBRATION_SCORE:
                estimate = _fit_pose(points2D, points3D, initial, refine_focal=True, refine_distortion=True)
                best = estimate if estimate and (is_default or _is_clearly_better(estimate, best)) else best
    if best is None:
        return None
    if map_camera and _is_similar_camera(map_camera, best.camera):
        estimate = _fit_pose(points2D, points3D, map_camera)
        if estimate and _fits_as_well(estimate, best):
            # Where the focal length is unobservable any camera fits, so the uncertainty does not shrink.
            best = replace(
                estimate, position_uncertainty=best.position_uncertainty, focal_uncertainty=best.focal_uncertainty
            )
    return replace(best, cam_from_world=best.cam_from_world * pycolmap.Rigid3d(pycolmap.Rotation3d(), -origin))


def _is_similar_camera(camera0: pycolmap.Camera, camera1: pycolmap.Camera) -> bool:
    focal_lengths = camera0.mean_focal_length(), camera1.mean_focal_length()
    is_same_size = (camera0.width, camera0.height) == (camera1.width, camera1.height)
    return is_same_size and math.isclose(*focal_lengths, rel_tol=_SIMILARITY_TOLERANCE)


def _fits_as_well(estimate: PoseEstimate, other: PoseEstimate) -> bool:
    factor = 1 + _SIMILARITY_TOLERANCE
    return estimate.mean_error <= factor * other.mean_error and factor * estimate.score >= other.score


def _is_clearly_better(estimate: PoseEstimate, other: PoseEstimate | None) -> bool:
    if other is None or estimate.score < _MIN_CALIBRATION_SCORE:
        return estimate.score >= _MIN_CALIBRATION_SCORE
    is_more_precise = estimate.score > other.score and _MIN_GAIN * estimate.mean_error <= other.mean_error
    return is_more_precise or estimate.score >= _MIN_GAIN * other.score


def _contradicts_focal_length(calibrated: PoseEstimate, fixed: PoseEstimate | None) -> bool:
    if fixed is None or calibrated.score >= _MIN_GAIN * fixed.score:
        return True
    change = abs(np.log(calibrated.camera.mean_focal_length() / fixed.camera.mean_focal_length()))
    min_change = max(_MIN_FOCAL_CHANGE, _MIN_FOCAL_SIGMAS * calibrated.focal_uncertainty)
    return calibrated.score > fixed.score and change > min_change


def _make_generic_cameras(width: int, height: int) -> Iterator[pycolmap.Camera]:
    """Yield the cameras from which an unknown one is estimated, most common first."""
    models = [("SIMPLE_RADIAL", 1.2)]
    models += [("EQUIRECTANGULAR", 1.0)] if abs(width - 2 * height) <= 2 else []
    models += [("SIMPLE_RADIAL_FISHEYE", factor) for factor in _FISHEYE_FOCAL_FACTORS]
    for model, factor in models:
        yield pycolmap.Camera.create_from_model_name(0, model, factor * max(width, height), width, height)


def _fit_pose(
    points2D: np.ndarray,
    points3D: np.ndarray,
    camera: pycolmap.Camera,
    *,
    refine_focal: bool = False,
    refine_distortion: bool = False,
) -> PoseEstimate | None:
    camera = copy.copy(camera)  # pycolmap changes the intrinsics in place
    refine_focal, refine_distortion = (flag and not camera.is_spherical() for flag in (refine_focal, refine_distortion))
    pixel_scale = max(1.0, max(camera.width, camera.height) / _REFERENCE_LONG_SIDE)
    max_error = _MAX_ERROR_PIXELS * pixel_scale
    # COLMAP's solver for the focal length assumes a pinhole. A fisheye starts from its initial value instead.
    solve_focal = refine_focal and camera.is_perspective_pinhole()
    ransac = {
        "max_error": max_error * (4 if refine_focal and not solve_focal else 1),
        "min_num_trials": 50,
        "max_num_trials": 500 if refine_distortion else 3000,
        "random_seed": 0,
    }
    sample = slice(None, None, -(-len(points2D) // _MAX_RANSAC_POINTS))
    initial = pycolmap.estimate_absolute_pose(
        points2D[sample], points3D[sample], camera, {"estimate_focal_length": solve_focal, "ransac": ransac}
    )
    if initial is None:
        return None
    pose = initial["cam_from_world"]
    inlier_mask = np.zeros(len(points2D), bool)
    inlier_mask[sample] = initial["inlier_mask"]
    for loss_scale in (1.0, 0.5):
        options = {
            "refine_focal_length": refine_focal,
            "refine_extra_params": refine_distortion,
            "loss_function_scale": loss_scale * _SCORE_SCALE_PIXELS * pixel_scale,
            "max_num_iterations": 25,
        }
        refined = pycolmap.refine_absolute_pose(pose, points2D, points3D, inlier_mask, camera, options)
        if refined is None or (refine_focal and camera.has_bogus_params(0.1, 50.0, 1.0)):
            return None
        pose = refined["cam_from_world"]
        errors = np.linalg.norm(_compute_residuals(camera, pose * points3D, points2D), axis=1)
        inlier_mask = errors < max_error
        if inlier_mask.sum() < _MIN_CORRESPONDENCES:
            return None
    errors = errors[inlier_mask]
    free_params = [camera.focal_length_idxs()] if refine_focal else []
    free_params += [[index] for index in camera.extra_params_idxs()] if refine_distortion else []
    noise = max(float(np.median(errors)), _MIN_NOISE_PIXELS * pixel_scale)
    variances = noise**2 * _compute_variances(camera, pose * points3D[inlier_mask], free_params)
    return PoseEstimate(
        cam_from_world=pose,
        camera=camera,
        inlier_mask=inlier_mask,
        score=float((1 / (1 + (errors / (_SCORE_SCALE_PIXELS * pixel_scale)) ** 2)).sum()),
        mean_error=float(errors.mean()),
        position_uncertainty=float(np.sqrt(variances[3:6].sum())),
        focal_uncertainty=float(np.sqrt(variances[6]) / camera.mean_focal_length()) if refine_focal else 0.0,
    )


def _compute_residuals(camera: pycolmap.Camera, points_in_camera: np.ndarray, points2D: np.ndarray) -> np.ndarray:
    """Return (N, 2) reprojection residuals in pixels, NaN for a point that the camera cannot see."""
    residuals = camera.img_from_cam(points_in_camera) - points2D
    if camera.is_spherical():  # the left and right edges are one meridian
        residuals[:, 0] = (residuals[:, 0] + camera.width / 2) % camera.width - camera.width / 2
    return residuals


def _compute_variances(
    camera: pycolmap.Camera, points_in_camera: np.ndarray, free_params: list[list[int]]
) -> np.ndarray:
    """Return the variances of rotation (3), center (3) and each group of `free_params`, for noise of one pixel.

    The center is in units of the points' median distance. pycolmap's own covariance leaves out the intrinsics.
    """
    step = 1e-6
    points = points_in_camera / np.median(np.linalg.norm(points_in_camera, axis=1))
    projections = camera.img_from_cam(points)
    perturbations = [(camera, points + step * np.cross(axis, points)) for axis in np.eye(3)]
    perturbations += [(camera, points + step * axis) for axis in np.eye(3)]
    for indices in free_params:
        perturbed = copy.copy(camera)
        perturbed.params = camera.params + step * np.isin(np.arange(len(camera.params)), indices)
        perturbations.append((perturbed, points))
    columns = [_compute_residuals(*perturbation, projections).ravel() / step for perturbation in perturbations]
    jacobian = np.nan_to_num(np.column_stack(columns)) * np.sqrt(min(1, _MAX_INDEPENDENT_POINTS / len(points)))
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    return ((directions / np.maximum(singular_values, 1e-12)[:, None]) ** 2).sum(0)
