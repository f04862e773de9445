"""Finds verified pairs that contradict the rest of the view graph, such as those of two similar buildings."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from gamma_hloc.sfm.database import read_view_graph, write_view_graph
from gamma_hloc.sfm.view_graph import ViewGraph, create_model, sample_evenly
from gamma_hloc.utils.types import Pair

_MAX_ROTATION_ERROR = math.radians(25)  # generous, because the focal lengths are approximate
_SAMPLE_SIZE = 100
_MIN_CONTRADICTING_IMAGES = 2  # on each side of an isolated pair


def find_inconsistent_pairs(graph: ViewGraph, matched_pairs: Collection[Pair], scratch_directory: Path) -> set[Pair]:
    """Return the edges to remove. `matched_pairs` are all pairs that were matched, verified or not."""
    calibrated_graph = _calibrate_cameras(graph, scratch_directory / "calibration.db")
    pairs = set()
    for names in graph.find_components():
        component = calibrated_graph.select_images(names)
        if len(component.inliers) >= len(names):  # a tree has no cycle
            pairs |= _find_rotation_outliers(component)
    tried_pairs = {frozenset(pair) for pair in matched_pairs}
    failed_pairs = tried_pairs - {frozenset(pair) for pair in graph.inliers.keys() - pairs}
    return pairs | _find_isolated_pairs(graph.remove_pairs(pairs), failed_pairs)


def _calibrate_cameras(graph: ViewGraph, database_path: Path) -> ViewGraph:
    """Estimate the unknown focal lengths from the fundamental matrices."""
    if not graph.inliers or all(c.has_prior_focal_length or c.is_spherical() for c in graph.cameras.values()):
        return graph
    no_keypoints = dict.fromkeys(graph.image_ids, np.zeros((0, 2)))
    inliers = {pair: matches[:_SAMPLE_SIZE] for pair, matches in graph.inliers.items()}
    write_view_graph(database_path, replace(graph, keypoints=no_keypoints, inliers=inliers))
    options = pycolmap.ViewGraphCalibrationOptions(random_seed=0, reestimate_relative_pose=False)
    pycolmap.calibrate_view_graph(database_path, options)
    return graph.update_cameras(read_view_graph(database_path).cameras)


def _find_rotation_outliers(graph: ViewGraph) -> set[Pair]:
    """Average the relative rotations robustly, which tests all cycles at once, and return the outlier edges."""
    pose_graph, rotations = pycolmap.PoseGraph(), {}
    for pair, matches in graph.inliers.items():
        if (pose := _estimate_relative_pose(graph, pair)) is not None:
            edge = pycolmap.PoseGraphEdge(cam2_from_cam1=pose, num_matches=len(matches))
            pose_graph.add_edge(*(graph.image_ids[name] for name in pair), edge)
            rotations[pair] = pose.rotation
    model = create_model(graph, dict.fromkeys(graph.image_ids, pycolmap.Rigid3d()))
    for frame_id in model.reg_frame_ids():
        model.deregister_frame(frame_id)
    options = pycolmap.RotationEstimatorOptions(
        random_seed=0, max_rotation_error_deg=0, reweighting=pycolmap.RotationAveragingReweighting.INLIER_MATCH_COUNT
    )
    if not rotations or not pycolmap.run_rotation_averaging(options, pose_graph, model, []):
        return set()
    averaged = {image.name: image.cam_from_world().rotation for image in model.images.values() if image.has_pose}
    outliers = set()
    for (name0, name1), rotation in rotations.items():
        if name0 in averaged and name1 in averaged:
            expected = averaged[name1] * averaged[name0].inverse()
            if expected.angle_to(rotation) > _MAX_ROTATION_ERROR and not any(
                expected.angle_to(other) <= _MAX_ROTATION_ERROR
                for other in _list_planar_rotations(graph, (name0, name1))
            ):
                outliers.add((name0, name1))
    return outliers


def _estimate_relative_pose(graph: ViewGraph, pair: Pair) -> pycolmap.Rigid3d | None:
    xy0, xy1 = graph.get_matched_points(pair, sample_evenly(graph.inliers[pair], _SAMPLE_SIZE))
    geometry = copy.copy(graph.geometries[pair])
    geometry.inlier_matches = np.arange(len(xy0), dtype=np.uint32)[:, None].repeat(2, 1)
    camera0, camera1 = (graph.cameras[name] for name in pair)
    is_valid = pycolmap.estimate_two_view_geometry_pose(camera0, xy0, camera1, xy1, geometry)
    return copy.copy(geometry.cam2_from_cam1) if is_valid else None


def _list_planar_rotations(graph: ViewGraph, pair: Pair) -> list[pycolmap.Rotation3d]:
    """Return all rotations that a planar pair admits: its homography has two physically valid decompositions."""
    geometry, (camera0, camera1) = graph.geometries[pair], (graph.cameras[name] for name in pair)
    is_planar = geometry.config == int(pycolmap.TwoViewGeometryConfiguration.PLANAR_OR_PANORAMIC)
    if not (is_planar and camera0.is_perspective() and camera1.is_perspective()):
        return []
    homography = np.linalg.solve(camera1.calibration_matrix(), geometry.H @ camera0.calibration_matrix())
    homography *= np.sign(np.linalg.det(homography))
    return [pycolmap.Rotation3d(matrix) for matrix in cv2.decomposeHomographyMat(homography, np.eye(3))[1]]


def _find_isolated_pairs(graph: ViewGraph, failed_pairs: Collection[frozenset[str]]) -> set[Pair]:
    """Return the edges that lie on no triangle although they should.

    If image a matches image b, then the other images that see the same points of a should match b too.
    """
    matched_keypoints: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for (name0, name1), matches in graph.inliers.items():
        matched_keypoints[name0][name1], matched_keypoints[name1][name0] = matches.T

    def count_contradicting_images(name: str, other_name: str) -> int:
        indices = matched_keypoints[name][other_name]
        return sum(
            frozenset((neighbor, other_name)) in failed_pairs and np.isin(indices, neighbor_indices).mean() > 0.5
            for neighbor, neighbor_indices in matched_keypoints[name].items()
        )

    return {
        (name0, name1)
        for name0, name1 in graph.inliers
        if matched_keypoints[name0].keys().isdisjoint(matched_keypoints[name1])
        and count_contradicting_images(name0, name1) >= _MIN_CONTRADICTING_IMAGES
        and count_contradicting_images(name1, name0) >= _MIN_CONTRADICTING_IMAGES
    }
