"""From initial matches to two views in which the overlap has the same scale and shape."""

from collections.abc import Sequence

import cv2
import numpy as np

from gamma_hloc.geometry.coordinates import ImageSize, make_scaling_matrix, transform_points
from gamma_hloc.geometry.matches import Matches, invert_2x2, matmul_2x2
from gamma_hloc.kernels.align import compute_affine_scale
from gamma_hloc.matching.search.options import WarpingOptions
from gamma_hloc.matching.verification import subsample_matches
from gamma_hloc.matching.views import ViewGeometry
from gamma_hloc.network.config import COARSE_STRIDE

GeometryPair = tuple[ViewGeometry, ViewGeometry]
_MAX_DEPTH_RATIO = 20  # across a view, under a homography


def to_view_pixels(matches: Matches, geometries: Sequence[ViewGeometry]) -> Matches:
    return matches.transform(geometries[0].from_image, geometries[1].from_image)


def compute_total_area(geometries: Sequence[ViewGeometry]) -> int:
    return sum(geometry.size.width * geometry.size.height for geometry in geometries)


def compute_distortion(matches: Matches, geometries: GeometryPair) -> float:
    """Return the median deviation of the local affine maps between the views from the identity."""
    affine = to_view_pixels(subsample_matches(matches), geometries).affine
    return float(np.median(np.linalg.norm(affine - np.eye(2), axis=(1, 2)) / np.sqrt(compute_affine_scale(affine))))


def is_same_cluster(matches: Matches, other: Matches, geometries: GeometryPair, max_affine_difference: float) -> bool:
    """Whether `other` predicts the position and the local affine map of most of `matches`."""
    matches, radius = subsample_matches(matches), 3 * COARSE_STRIDE
    index, predicted = other.transfer_points(matches.xy0, radius * geometries[0].pixel_scale)
    is_near = np.linalg.norm(predicted.xy1 - matches.xy1[index], axis=1) < radius * geometries[1].pixel_scale
    relative_affine = matmul_2x2(invert_2x2(predicted.affine), matches.affine[index])
    is_similar = np.linalg.norm(relative_affine - np.eye(2), axis=(1, 2)) < max_affine_difference
    return (is_near & is_similar).sum() > len(matches) / 2


def fit_warp(xy0: np.ndarray, xy1: np.ndarray, size0: ImageSize) -> np.ndarray | None:
    """Fit a homography from view 0, or an affine map if the homography is nearly singular within the view."""
    std = float(xy1.std(0).mean())
    homography = cv2.findHomography(xy0, xy1, cv2.RANSAC, 0.15 * std, maxIters=200)[0] if len(xy0) >= 40 else None
    if homography is not None:
        depths = size0.corners() @ homography[2, :2] + homography[2, 2]
        if depths.min() > depths.max() / _MAX_DEPTH_RATIO:
            return homography
    affine = cv2.estimateAffine2D(xy0, xy1, ransacReprojThreshold=0.3 * std, maxIters=200)[0]
    return None if affine is None else np.vstack([affine, [0, 0, 1]])


def align_views(matches: Matches, base_geometries: GeometryPair, options: WarpingOptions) -> GeometryPair | None:
    """Warp the more distant image onto the base view of the closer one."""
    view_matches = to_view_pixels(subsample_matches(matches), base_geometries)
    scale = float(np.median(compute_affine_scale(view_matches.affine)))
    if scale > 1:
        geometries = _warp_far_view(view_matches.swap_images(), *base_geometries[::-1], 1 / scale, options)
        return geometries and geometries[::-1]
    return _warp_far_view(view_matches, *base_geometries, scale, options)


def _warp_far_view(
    matches: Matches, near: ViewGeometry, far: ViewGeometry, scale: float, options: WarpingOptions
) -> GeometryPair | None:
    warp = fit_warp(matches.xy0, matches.xy1, near.size)
    if warp is None or np.linalg.det(warp) < 1e-4:
        return None
    max_scale = options.max_upscaling * scale * far.pixel_scale
    if max_scale < 0.8:  # the far image has too few pixels in the overlap to fill the near view
        downscaled = near.warp(make_scaling_matrix(max(max_scale, 0.3)))
        warp, near = warp @ near.from_image @ downscaled.to_image, downscaled
    grid = np.stack(np.meshgrid(*(np.linspace(0, side, 24) for side in near.size)), -1).reshape(-1, 2)
    overlap = grid[far.size.contains(transform_points(warp, grid))]
    if len(overlap) < 4:
        return None
    margin = np.array(near.size) / 16  # for parallax off the fitted plane
    return near, far.crop(np.linalg.inv(warp), np.array([overlap.min(0) - margin, overlap.max(0) + margin]))


def scale_views(geometries: GeometryPair, scale: float) -> GeometryPair:
    if scale >= 1:
        return geometries
    return geometries[0].warp(make_scaling_matrix(scale)), geometries[1].warp(make_scaling_matrix(scale))


def crop_views(matches: Matches, geometries: GeometryPair, options: WarpingOptions) -> GeometryPair:
    """Crop the views to most of the matches, and downscale them to at most `crop_area_fraction` of their area."""
    crops = []
    for geometry, xy in zip(geometries, (matches.xy0, matches.xy1), strict=True):
        low, high = np.percentile(transform_points(geometry.from_image, xy), (4, 96), axis=0)
        box = np.clip([low - options.crop_margin, high + options.crop_margin], 0, geometry.size)
        crops.append(geometry.crop(np.eye(3), box))
    max_area = options.crop_area_fraction * compute_total_area(geometries)
    return scale_views((crops[0], crops[1]), np.sqrt(max_area / compute_total_area(crops)))


def select_windows(
    matches: Matches, geometries: GeometryPair, window_size: int, options: WarpingOptions
) -> list[GeometryPair]:
    """Greedily select pairs of full-resolution windows that cover the matches, as in MASt3R's coarse-to-fine mode."""
    scale = min(geometry.pixel_scale for geometry in geometries)
    if scale < 1.25:
        return []
    upscaled = [geometry.warp(make_scaling_matrix(scale)) for geometry in geometries]
    matches, size1 = to_view_pixels(matches, upscaled), upscaled[1].size
    half_size = np.minimum(window_size, size1) / 2
    axes = (np.linspace(h, side - h, int(np.ceil(side / h)) - 1) for h, side in zip(half_size, size1, strict=True))
    centers = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    covers = (abs(matches.xy1 - centers[:, None]) < half_size).all(-1)
    uncovered = np.ones(len(matches), bool)
    windows: list[GeometryPair] = []
    while len(windows) < options.max_windows and uncovered.mean() > 1 - options.window_coverage:
        if not (gains := (covers & uncovered).sum(1)).any():
            break
        best = gains.argmax()
        covered = matches[covers[best]]
        window_centers = centers[best] + np.median(covered.xy0 - covered.xy1, 0), centers[best]
        window0, window1 = (
            geometry.crop(np.eye(3), np.array([center - half_size, center + half_size]))
            for geometry, center in zip(upscaled, window_centers, strict=True)
        )
        windows.append((window0, window1))
        uncovered &= ~covers[best]
    return windows
