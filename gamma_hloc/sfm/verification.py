"""Two-view verification. COLMAP estimates each geometry from a sample, and the geometry classifies all matches."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pycolmap
from tqdm import tqdm

from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.sfm.bearings import compute_bearings, compute_epipolar_errors
from gamma_hloc.sfm.view_graph import ViewGraph, sample_evenly
from gamma_hloc.utils.types import Pair

MAX_EPIPOLAR_ERROR = 4.0  # pixels; COLMAP's and hloc's threshold
MIN_INLIER_COUNT = 15  # COLMAP's
_SAMPLE_SIZE = 300


def make_verification_options() -> pycolmap.TwoViewGeometryOptions:
    options = pycolmap.TwoViewGeometryOptions()
    options.ransac.random_seed = 0
    return options


def verify_pairs(graph: ViewGraph, matches: Mapping[Pair, np.ndarray]) -> ViewGraph:
    """Return `graph` with an edge for each pair whose `matches` fit a two-view geometry."""
    pairs = [pair for pair in matches if len(matches[pair]) >= MIN_INLIER_COUNT]
    geometries, inliers = {}, {}
    executor = ThreadPoolExecutor()
    try:
        results = executor.map(lambda pair: _verify_pair(graph, pair, matches[pair]), pairs)
        for pair, (geometry, mask) in zip(
            pairs, tqdm(results, "Verifying", len(pairs), unit="pair", delay=2), strict=True
        ):
            if mask.sum() >= MIN_INLIER_COUNT:
                geometries[pair], inliers[pair] = geometry, matches[pair] if mask.all() else matches[pair][mask]
    finally:
        executor.shutdown(cancel_futures=True)
    return replace(graph, geometries=geometries, inliers=inliers)


def _verify_pair(graph: ViewGraph, pair: Pair, matches: np.ndarray) -> tuple[pycolmap.TwoViewGeometry, np.ndarray]:
    camera0, camera1 = (graph.cameras[name] for name in pair)
    xy0, xy1 = graph.get_matched_points(pair, matches)
    sample = sample_evenly(np.arange(len(matches)), _SAMPLE_SIZE)
    geometry = pycolmap.estimate_two_view_geometry(
        camera0, xy0, camera1, xy1, np.column_stack([sample, sample]).astype(np.uint32), make_verification_options()
    )
    mask = np.zeros(len(matches), bool)
    mask[geometry.inlier_matches[:, 0]] = True
    geometry.inlier_matches = np.zeros((0, 2), np.uint32)
    if len(sample) == len(matches) or not mask.any():
        return geometry, mask
    if geometry.F is not None and camera0.is_perspective_pinhole() and camera1.is_perspective_pinhole():
        mask = max(mask, compute_sampson_distances(geometry.F, xy0, xy1) <= MAX_EPIPOLAR_ERROR, key=np.sum)
    if geometry.E is not None and not mask.all():
        bearings = (
            compute_bearings(geometry.camera1 or camera0, xy0),
            compute_bearings(geometry.camera2 or camera1, xy1),
        )
        mask = max(mask, compute_epipolar_errors(geometry.E, *bearings) <= MAX_EPIPOLAR_ERROR, key=np.sum)
    return geometry, mask
