"""Outlier rejection: true matches form large, locally affine components that share one epipolar geometry."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
import poselib

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.neighbors import fit_local_affine
from gamma_hloc.matching.search.options import VerificationOptions

_MAX_ESTIMATION_MATCHES = 600


def filter_by_local_affine(matches: Matches, options: VerificationOptions) -> tuple[Matches, np.ndarray]:
    """Return the matches that fit a local affine map, with `xy1` moved onto it, and their connected components."""
    fits = fit_local_affine(
        matches.xy0, matches.xy1, options.affine_radius, options.affine_tolerance, options.min_support
    )
    component_sizes = np.bincount(fits.component)[fits.component]
    keep = (fits.support >= options.min_support) & (component_sizes >= options.min_support)
    confidence = np.minimum(fits.support / options.saturation_support, 1).astype(np.float32)
    return Matches(matches.xy0, fits.xy1, confidence, fits.affine)[keep], fits.component[keep]


def weight_by_neighbor_confidence(matches: Matches, pixel_scale1: float, options: VerificationOptions) -> Matches:
    """Penalize matches with low-confidence neighbors: in a false component, only isolated patches align."""
    if not len(matches):
        return matches
    column, row = (matches.xy1 / (pixel_scale1 * options.neighborhood_size / 3)).clip(0).astype(int).T
    shape = row.max() + 1, column.max() + 1

    def sum_neighborhoods(weights: np.ndarray) -> np.ndarray:
        histogram = np.bincount(row * shape[1] + column, weights, shape[0] * shape[1]).reshape(shape)
        return cv2.boxFilter(histogram, -1, (3, 3), borderType=cv2.BORDER_CONSTANT)[row, column]

    mean_confidence = sum_neighborhoods(matches.confidence) / sum_neighborhoods(np.ones(len(matches)))
    factor = np.minimum(mean_confidence / options.saturation_confidence, 1)
    return replace(matches, confidence=(matches.confidence * factor).astype(np.float32))


def is_upright(matches: Matches) -> bool:
    """Whether the images are rotated by less than about 40 degrees. A column or a window also matches upside down."""
    right, down = matches.affine[:, :, 1].sum(0)
    return bool(down > 0.75 * np.hypot(right, down))


def count_occupied_bins(matches: Matches, bin_size: float) -> int:
    """Count the square bins that contain a match, in the view that has fewer of them."""
    return min(len(np.unique(xy // bin_size, axis=0)) for xy in (matches.xy0, matches.xy1))


def subsample_matches(matches: Matches) -> Matches:
    """Return a strided sample that is large enough for model estimation."""
    return matches[:: -(-len(matches) // _MAX_ESTIMATION_MATCHES)]


def estimate_fundamental_matrix(matches: Matches, threshold: float) -> np.ndarray | None:
    """Run LO-RANSAC with `threshold` in pixels. Returns None if there are too few matches or inliers."""
    if len(matches) < 12:
        return None
    sample = subsample_matches(matches)
    options = {"max_epipolar_error": threshold, "min_iterations": 30, "max_iterations": 1000, "success_prob": 0.99}
    fundamental, info = poselib.estimate_fundamental(
        sample.xy0.astype(float), sample.xy1.astype(float), options, {"max_iterations": 10}
    )
    return fundamental if info["num_inliers"] >= 8 else None


def cluster_matches(
    matches: Matches, components: np.ndarray, options: VerificationOptions
) -> Iterator[tuple[float, Matches]]:
    """Yield clusters of components with consistent relative positions, and their support, in descending order.

    Any two images have many small false components, so a component votes with its size in excess of the minimum.
    """
    if not len(matches):
        return
    _, labels, sizes = np.unique(components, return_inverse=True, return_counts=True)
    means = Matches.from_table(np.column_stack([np.bincount(labels, x) / sizes for x in matches.to_table().T]))
    offsets0, offsets1 = means.xy0 - means.xy0[:, None], means.xy1 - means.xy1[:, None]
    residuals = np.linalg.norm(offsets0 @ means.affine.transpose(0, 2, 1) - offsets1, axis=-1)
    is_consistent = (
        residuals <= options.cluster_tolerance * np.linalg.norm(offsets0, axis=-1) + options.affine_tolerance
    )
    votes = sizes - options.min_support + 1
    while votes.any():
        cluster = is_consistent[((is_consistent @ votes) * (votes > 0)).argmax()] & (votes > 0)
        yield float(votes[cluster].sum()), matches[cluster[labels]]
        votes[cluster] = 0
