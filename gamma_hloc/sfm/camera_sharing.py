"""Tests whether images really share a camera, and carries an earlier model's cameras over to a view graph."""

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pycolmap

from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm.cameras import find_shared_images, separate_cameras
from gamma_hloc.sfm.mapping import build_model_from_poses
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.triangulation import COARSE_TOLERANCE
from gamma_hloc.sfm.view_graph import ViewGraph, copy_camera, get_cameras

_MIN_FOCAL_LENGTH_CHANGE = 0.02  # from the median of the group, for an image to need a camera of its own
_MAX_ERROR_RATIO = 0.8  # of that image's reprojection error with its own camera, to that with the shared one


def find_varying_images(
    graph: ViewGraph, model: pycolmap.Reconstruction, names: set[str], options: MappingOptions
) -> set[str]:
    """Return the named images that fit `model` clearly better with another focal length than their group's."""
    cameras, poses = get_cameras(model), get_poses(model)
    graph = graph.update_cameras(cameras).select_images(poses)
    names = names & find_shared_images(graph)
    if not names or len(poses) < 3:
        return set()
    separate_model = build_model_from_poses(separate_cameras(graph, names), poses, options, tolerance=COARSE_TOLERANCE)
    shared_errors, separate_errors = _compute_image_errors(model), _compute_image_errors(separate_model)
    groups: dict[int, dict[str, float]] = defaultdict(dict)
    for name, camera in get_cameras(separate_model).items():
        if name in names and camera.is_perspective():
            groups[cameras[name].camera_id][name] = np.log(abs(camera.mean_focal_length()))
    varying_images = set()
    for log_focal_lengths in groups.values():
        median = np.median(list(log_focal_lengths.values()))
        varying_images |= {
            name
            for name, value in log_focal_lengths.items()
            if abs(value - median) > _MIN_FOCAL_LENGTH_CHANGE
            and separate_errors[name] < _MAX_ERROR_RATIO * shared_errors[name]
        }
    return varying_images


def find_compatible_images(graph: ViewGraph, model: pycolmap.Reconstruction) -> set[str]:
    """Return the graph's images that `model` has registered with the same camera model and size."""
    describe = operator.attrgetter("model_name", "width", "height")
    cameras = get_cameras(model)
    return {
        name
        for name in graph.image_ids.keys() & cameras.keys()
        if describe(cameras[name]) == describe(graph.cameras[name])
    }


def restore_cameras(graph: ViewGraph, cameras: Mapping[str, pycolmap.Camera]) -> ViewGraph:
    """Take over estimated `cameras`. Of images that share one in `graph` but not there, the majority keeps sharing."""
    groups: dict[int, Counter[int]] = defaultdict(Counter)
    for name, camera in cameras.items():
        groups[graph.cameras[name].camera_id][camera.camera_id] += 1
    majority_ids = {camera_id: counts.most_common(1)[0][0] for camera_id, counts in groups.items()}
    minority = [name for name in cameras if cameras[name].camera_id != majority_ids[graph.cameras[name].camera_id]]
    graph = separate_cameras(graph, minority)
    return graph.update_cameras({name: copy_camera(c, graph.cameras[name].camera_id) for name, c in cameras.items()})


def _compute_image_errors(model: pycolmap.Reconstruction) -> dict[str, float]:
    """Return each registered image's median reprojection error, in pixels."""
    errors = {}
    for image in map(model.image, model.reg_image_ids()):
        observations = image.get_observation_points2D()
        xyz = np.array([model.point3D(point.point3D_id).xyz for point in observations]).reshape(-1, 3)
        xy = np.array([point.xy for point in observations]).reshape(-1, 2)
        residuals = image.camera.img_from_cam(image.cam_from_world() * xyz).reshape(-1, 2) - xy
        errors[image.name] = float(np.nanmedian(np.linalg.norm(residuals, axis=1))) if len(xy) else np.inf
    return errors
