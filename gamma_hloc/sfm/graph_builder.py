"""From hloc's feature and match files to a verified view graph."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gamma_hloc.geometry import coordinates
from gamma_hloc.io import h5
from gamma_hloc.sfm.cameras import create_cameras, get_anonymous_images, share_cameras
from gamma_hloc.sfm.cycles import find_inconsistent_pairs
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.projection import detect_projections
from gamma_hloc.sfm.verification import verify_pairs
from gamma_hloc.sfm.view_graph import ViewGraph
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)


def read_keypoints(features_path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the keypoints of each image, in COLMAP's pixels."""
    with h5.open_for_reading(features_path) as file:
        return {name: coordinates.to_colmap(h5.read_keypoints(file, name)) for name in names}


def read_matches(matches_path: Path, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, np.ndarray]]:
    """Yield each pair with its (M, 2) keypoint indices, with the names in sorted order."""
    with h5.open_for_reading(matches_path) as file:
        for pair in sorted((min(pair), max(pair)) for pair in pairs):
            yield pair, h5.read_matches(file, pair).astype(np.uint32)


def build_view_graph(
    metadata: Mapping[str, ImageMetadata],
    keypoints: Mapping[str, np.ndarray],
    matches: Mapping[Pair, np.ndarray],
    options: MappingOptions,
) -> ViewGraph:
    """Create the cameras, recognise their projection, and verify the pairs."""
    image_ids = {name: image_id for image_id, name in enumerate(metadata, 1)}
    graph = ViewGraph(image_ids=image_ids, cameras=create_cameras(metadata, options), keypoints=keypoints)
    is_fisheye = any(camera.is_perspective_fisheye() for camera in graph.cameras.values())
    if not options.camera_params and (options.camera_model is None or is_fisheye):
        cameras = detect_projections(graph, matches, metadata, options.camera_model)
        graph = graph.update_cameras(cameras)
        for model_name, count in Counter(camera.model_name for camera in cameras.values()).items():
            logger.info("Using the camera model %s for %d images; --camera-model sets another", model_name, count)
    return verify_pairs(graph, matches)


def analyze_view_graph(
    graph: ViewGraph,
    metadata: Mapping[str, ImageMetadata],
    matched_pairs: Sequence[Pair],
    options: MappingOptions,
    scratch_directory: Path,
) -> tuple[ViewGraph, set[Pair]]:
    """Return `graph` with shared cameras for images without EXIF, and its edges that contradict the others."""
    anonymous_images = get_anonymous_images(metadata, options)
    pairs = find_inconsistent_pairs(share_cameras(graph, anonymous_images), matched_pairs, scratch_directory)
    return replace(graph, cameras=share_cameras(graph.remove_pairs(pairs), anonymous_images).cameras), pairs
