"""Detects images that were all taken from one viewpoint, which determine no 3-D structure."""

import copy

import cv2
import numpy as np
import pycolmap

from gamma_hloc.sfm.bearings import compute_rays, fit_rotation
from gamma_hloc.sfm.view_graph import ViewGraph, sample_evenly
from gamma_hloc.utils.types import Pair

_SAMPLE_SIZE = 200
_MAX_RESIDUAL = 0.003  # of the image's long side
_MAX_RESIDUAL_RATIO = 1.5  # to a homography's. Translation above a plane fits a homography, but no rotation
# A rotation imitates that translation with strong pincushion distortion, or as the focal length goes to infinity.
_LOG_FOCAL_CHANGE_RANGE = -1.4, 2.8
_MAX_LOG_FOCAL_CHANGE = 2.0
_DISTORTION_CHANGE_RANGE = -0.3, 0.05


def is_pure_rotation(graph: ViewGraph) -> bool:
    """Return whether a rotation explains every pair. Pairs with very few matches are ignored if others exist."""
    min_count = min(100, max(map(len, graph.inliers.values())))
    pairs = sorted((pair for pair in graph.inliers if len(graph.inliers[pair]) >= min_count), reverse=True)
    return all(_fits_rotation(graph, pair) for pair in pairs)


def _fits_rotation(graph: ViewGraph, pair: Pair) -> bool:
    """Fit both focal lengths and a distortion coefficient by damped Gauss-Newton, and the rotation in closed form."""
    cameras = [graph.cameras[name] for name in pair]
    points = graph.get_matched_points(pair, sample_evenly(graph.inliers[pair], _SAMPLE_SIZE))

    def unproject(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, pycolmap.Camera]:
        camera0, camera1 = (_perturb_camera(cameras[i], parameters[i], parameters[2]) for i in range(2))
        rays0, rays1 = np.nan_to_num(compute_rays(camera0, points[0])), np.nan_to_num(compute_rays(camera1, points[1]))
        return rays0, rays1, camera1

    def compute_residuals(parameters: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rays0, rays1, camera1 = unproject(parameters)
        rotated_rays0 = rays0 @ fit_rotation(rays0 * weights**2, rays1).T
        if camera1.is_perspective_pinhole():  # angles would shrink with the focal length, and bias it
            return np.nan_to_num(camera1.img_from_cam(rotated_rays0) - points[1], nan=camera1.width)
        return (rotated_rays0 - rays1) / camera1.cam_from_img_threshold(1.0)

    limits = np.transpose([_LOG_FOCAL_CHANGE_RANGE, _LOG_FOCAL_CHANGE_RANGE, _DISTORTION_CHANGE_RANGE])
    parameters, weights = np.zeros(3), np.ones((len(points[0]), 1))
    for _ in range(16):
        residuals = compute_residuals(parameters, weights)
        differences = [compute_residuals(parameters + step, weights) - residuals for step in 1e-5 * np.eye(3)]
        jacobian = np.stack([(difference * weights).ravel() / 1e-5 for difference in differences], 1)
        weighted_residuals = (residuals * weights).ravel()
        damping = (weighted_residuals @ weighted_residuals / 4 + 1e-12) * np.eye(3)  # limits a step's norm to 1
        for _ in range(2):  # again without the parameters that the step would push past their limits
            step = np.linalg.solve(jacobian.T @ jacobian + damping, -jacobian.T @ weighted_residuals)
            jacobian[:, np.where(step < 0, parameters <= limits[0], parameters >= limits[1])] = 0
        parameters = (parameters + step).clip(*limits)
        errors = np.linalg.norm(compute_residuals(parameters, weights), axis=1)
        weights = 1 / np.hypot(1, errors / (3 * np.median(errors) + 1e-9))[:, None]
    error, max_error = np.quantile(errors, 0.75), _MAX_RESIDUAL * max(cameras[1].width, cameras[1].height)
    rays0, rays1, camera1 = unproject(parameters)
    # The shift of the image centre is zero for a zoom or a roll, which leave the focal length undetermined.
    center_shift = np.linalg.norm(fit_rotation(rays0, rays1)[:2, 2]) / camera1.cam_from_img_threshold(1.0)
    if error > max_error or (parameters[:2].max() > _MAX_LOG_FOCAL_CHANGE and center_shift > 5 * max_error):
        return False
    homography = cv2.findHomography(*points, cv2.LMEDS)[0]
    if homography is None:
        return True
    homography_errors = np.linalg.norm(cv2.perspectiveTransform(points[0][None], homography)[0] - points[1], axis=1)
    return bool(error <= _MAX_RESIDUAL_RATIO * np.quantile(homography_errors, 0.75) + 0.05)


def _perturb_camera(camera: pycolmap.Camera, log_focal_change: float, distortion_change: float) -> pycolmap.Camera:
    camera = copy.copy(camera)
    params = camera.params.copy()
    params[camera.focal_length_idxs()] *= np.exp(log_focal_change)
    params[camera.extra_params_idxs()[:1]] += distortion_change
    camera.params = params
    return camera
