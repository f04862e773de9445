"""Epipolar geometry on bearing rays, which is valid for every camera model. Points are in COLMAP's pixels."""

from typing import NamedTuple

import numpy as np
import pycolmap

_STEP_PIXELS = 0.05  # of the finite differences


class Bearings(NamedTuple):
    rays: np.ndarray  # (M, 3) unit vectors in camera coordinates; NaN where the camera model cannot unproject
    jacobians: np.ndarray  # (2, M, 3), the derivatives of `rays` by x and by y


def compute_rays(camera: pycolmap.Camera, xy: np.ndarray) -> np.ndarray:
    return camera.cam_ray_from_img(np.asarray(xy, float)).reshape(-1, 3)


def compute_bearings(camera: pycolmap.Camera, xy: np.ndarray) -> Bearings:
    rays, xy = compute_rays(camera, xy), np.asarray(xy, float)
    shifted_rays = np.stack([compute_rays(camera, xy + step) for step in _STEP_PIXELS * np.eye(2)])
    return Bearings(rays, (shifted_rays - rays) / _STEP_PIXELS)


def _compute_epipolar_terms(essential: np.ndarray, bearings0: Bearings, bearings1: Bearings) -> np.ndarray:
    """Return (2, M): the epipolar constraint's value, and the norm of its gradient by the pixel coordinates."""
    normals1, normals0 = bearings0.rays @ essential.T, bearings1.rays @ essential
    squared_gradient = sum(
        (np.einsum("kmi,mi->km", bearings.jacobians, normals) ** 2).sum(0)
        for bearings, normals in ((bearings0, normals0), (bearings1, normals1))
    )
    return np.stack([np.einsum("mi,mi->m", normals1, bearings1.rays), np.sqrt(squared_gradient + 1e-30)])


def compute_epipolar_errors(essential: np.ndarray, bearings0: Bearings, bearings1: Bearings) -> np.ndarray:
    """Return the tangent Sampson distance of each match, in pixels; infinite for an invalid ray."""
    values, gradient_norms = _compute_epipolar_terms(essential, bearings0, bearings1)
    return np.nan_to_num(abs(values) / gradient_norms, nan=np.inf)


def fit_epipolar_matrix(bearings0: Bearings, bearings1: Bearings, iteration_count: int = 8) -> np.ndarray:
    """Fit a rank-2 matrix by reweighted least squares, to matches that are mostly inliers.

    Unlike an essential matrix it absorbs any linear error of the intrinsics, so its residuals measure only how well
    the cameras model the distortion.
    """
    rows = np.nan_to_num(bearings1.rays[:, :, None] * bearings0.rays[:, None]).reshape(-1, 9)
    weights = np.ones(len(rows))
    for _ in range(iteration_count):
        weighted_rows = rows * weights[:, None]
        normal_matrix = weighted_rows.T @ weighted_rows
        # Truncating the SVD would ruin the fit for a narrow field of view. Refit with its epipole as a constraint.
        row_space = np.linalg.svd(np.linalg.eigh(normal_matrix)[1][:, 0].reshape(3, 3))[2][:2]
        basis = np.kron(np.eye(3), row_space)
        matrix = (np.linalg.eigh(basis @ normal_matrix @ basis.T)[1][:, 0] @ basis).reshape(3, 3)
        values, gradient_norms = np.nan_to_num(_compute_epipolar_terms(matrix, bearings0, bearings1), nan=1.0)
        errors = abs(values) / gradient_norms
        weights = 1 / (gradient_norms * (1 + (errors / (2 * np.median(errors) + 1e-9)) ** 2))
    return matrix


def compute_posed_errors(
    image0: pycolmap.Image, image1: pycolmap.Image, xy0: np.ndarray, xy1: np.ndarray
) -> np.ndarray:
    """Return the distance of each match from the epipolar geometry of two posed images, in pixels."""
    essential = pycolmap.essential_matrix_from_pose(image1.cam_from_world() * image0.cam_from_world().inverse())
    return compute_epipolar_errors(
        essential, compute_bearings(image0.camera, xy0), compute_bearings(image1.camera, xy1)
    )


def has_positive_depth(cam1_from_cam0: pycolmap.Rigid3d, rays0: np.ndarray, rays1: np.ndarray) -> np.ndarray:
    """Return a mask of the matches whose rays converge in front of both cameras."""
    rotated_rays0, translation = rays0 @ cam1_from_cam0.rotation.matrix().T, cam1_from_cam0.translation
    normals = np.cross(rotated_rays0, rays1)
    depths = [(np.cross(rays, translation) * normals).sum(1) for rays in (rays1, rotated_rays0)]
    return (depths[0] > 0) & (depths[1] > 0)


def fit_rotation(source_rays: np.ndarray, target_rays: np.ndarray) -> np.ndarray:
    """Return the rotation matrix that maps `source_rays` to `target_rays` with the least squared error."""
    u, _, vt = np.linalg.svd(target_rays.T @ source_rays)
    return (u * (1, 1, np.linalg.det(u @ vt))) @ vt
