"""Recognises fisheye and equirectangular images from their matches.

Each candidate projection turns the matches into bearing rays. Only the right one gives rays that satisfy an epipolar
constraint over the whole image.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pycolmap

from gamma_hloc.sfm.bearings import compute_bearings, compute_epipolar_errors, fit_epipolar_matrix
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.view_graph import ViewGraph, copy_camera, find_components, sample_evenly
from gamma_hloc.utils.types import Pair

PointPairs = Sequence[tuple[np.ndarray, np.ndarray]]
_MAX_PAIR_COUNT = 8
_MIN_MATCH_COUNT, _SAMPLE_SIZE = 60, 250
_MIN_TOTAL_MATCH_COUNT = 200
_CORNER_ANGLES = np.geomspace(0.4, 2.8, 9)  # radians between the optical axis and the image corner, as searched
_MIN_FISHEYE_ANGLE = 0.65  # below it, SIMPLE_RADIAL models the distortion
_MIN_FOUR_COEFFICIENT_ANGLE = 1.0  # a narrower view does not constrain those of OPENCV_FISHEYE
_MAX_ERROR_RATIO = 0.7  # of a projection's error to the pinhole's, in the median pair, for it to be accepted
_MAX_WORSE_FRACTION = 0.15  # of the pairs, which may fit the pinhole clearly better
_MAX_PAIR_ERROR = 0.004  # of the long side


def detect_projections(
    graph: ViewGraph, matches: Mapping[Pair, np.ndarray], metadata: Mapping[str, ImageMetadata], model_name: str | None
) -> dict[str, pycolmap.Camera]:
    """Return replacement cameras, by image name, for the images that are not pinhole projections.

    With a fisheye `model_name`, only the focal length is estimated: COLMAP cannot verify a pair without it.
    """
    keys = {name: (metadata[name].size, metadata[name].camera_name) for name in graph.image_ids}
    pairs = [
        (name0, name1)
        for (name0, name1), indices in matches.items()
        if keys[name0] == keys[name1] and len(indices) >= _MIN_MATCH_COUNT and graph.cameras[name0].is_perspective()
    ]
    components = find_components(pairs)
    component_indices = {name: index for index, names in enumerate(components) for name in names}
    component_pairs = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: -len(matches[pair])):
        component_pairs[component_indices[pair[0]]].append(pair)
    cameras: dict[str, pycolmap.Camera] = {}
    for index, names in enumerate(components):
        # The strongest pairs have too little motion to constrain the distortion, and the weakest cover few pixels.
        candidates = component_pairs[index][: max(_MAX_PAIR_COUNT, 2 * len(component_pairs[index]) // 3)]
        point_pairs = [
            graph.get_matched_points(candidates[i], sample_evenly(matches[candidates[i]], _SAMPLE_SIZE))
            for i in sample_evenly(np.arange(len(candidates)), _MAX_PAIR_COUNT)
        ]
        camera = graph.cameras[names[0]]
        if model_name is None and sum(len(xy0) for xy0, _ in point_pairs) < _MIN_TOTAL_MATCH_COUNT:
            continue
        if model_name is None:
            camera = _select_projection(camera, point_pairs)
        else:
            camera = _make_fisheye(camera, _fit_corner_angle(camera, point_pairs)[0], model_name)
        if camera is not None:
            cameras |= {name: copy_camera(camera, graph.cameras[name].camera_id) for name in names}
    return cameras


def _select_projection(camera: pycolmap.Camera, point_pairs: PointPairs) -> pycolmap.Camera | None:
    pinhole_errors = _compute_log_errors(camera, point_pairs)
    corner_angle, fisheye_errors = _fit_corner_angle(camera, point_pairs)

    def is_better_than_pinhole(log_errors: np.ndarray) -> bool:
        ratios = np.exp(log_errors - pinhole_errors)
        return bool(
            np.median(ratios) < _MAX_ERROR_RATIO and np.mean(ratios > 1 / _MAX_ERROR_RATIO) <= _MAX_WORSE_FRACTION
        )

    if abs(camera.width - 2 * camera.height) <= 2:
        spherical = pycolmap.Camera.create_from_model_name(0, "EQUIRECTANGULAR", 0, camera.width, camera.height)
        spherical_errors = _compute_log_errors(spherical, point_pairs)
        if is_better_than_pinhole(spherical_errors) and spherical_errors.mean() < fisheye_errors.mean():
            return spherical
    is_fisheye = corner_angle >= _MIN_FISHEYE_ANGLE and is_better_than_pinhole(fisheye_errors)
    model_name = "OPENCV_FISHEYE" if corner_angle >= _MIN_FOUR_COEFFICIENT_ANGLE else "SIMPLE_RADIAL_FISHEYE"
    return _make_fisheye(camera, corner_angle, model_name) if is_fisheye else None


def _make_fisheye(camera: pycolmap.Camera, corner_angle: float, model_name: str) -> pycolmap.Camera:
    """Return an equidistant camera of the same size."""
    focal_length = math.hypot(camera.width, camera.height) / 2 / corner_angle
    fisheye = pycolmap.Camera.create_from_model_name(0, model_name, focal_length, camera.width, camera.height)
    fisheye.has_prior_focal_length = True
    return fisheye


def _fit_corner_angle(camera: pycolmap.Camera, point_pairs: PointPairs) -> tuple[float, np.ndarray]:
    """Return the best equidistant projection's corner angle and its log errors, by a coarse-to-fine search."""
    errors: dict[float, np.ndarray] = {}
    angles, ratio = _CORNER_ANGLES.tolist(), _CORNER_ANGLES[1] / _CORNER_ANGLES[0]
    for _ in range(4):
        for angle in angles:
            errors[angle] = _compute_log_errors(_make_fisheye(camera, angle, "SIMPLE_FISHEYE"), point_pairs)
        best_angle, ratio = min(errors, key=lambda angle: errors[angle].mean()), math.sqrt(ratio)
        if best_angle == _CORNER_ANGLES[0]:  # no measurable distortion
            break
        angles = [best_angle / ratio, best_angle * ratio]
    return best_angle, errors[best_angle]


def _compute_log_errors(camera: pycolmap.Camera, point_pairs: PointPairs) -> np.ndarray:
    """Return the logarithm of each pair's epipolar error. It is capped, so that false pairs favour no camera."""
    pair_errors = []
    for xy0, xy1 in point_pairs:
        bearings = compute_bearings(camera, xy0), compute_bearings(camera, xy1)
        errors = compute_epipolar_errors(fit_epipolar_matrix(*bearings), *bearings)
        pair_errors.append(np.quantile(errors, 0.7, method="lower"))
    return np.log(np.clip(pair_errors, 0.01, _MAX_PAIR_ERROR * max(camera.width, camera.height)))
