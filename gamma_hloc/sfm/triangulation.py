"""Triangulation and robust bundle adjustment. `options` are `pycolmap.IncrementalPipelineOptions`."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pycolmap

from gamma_hloc.pairs.ordering import build_graph, order_by_connectivity

# Relative changes of the cost at which bundle adjustment stops. The coarse one suffices once the poses have converged.
FINE_TOLERANCE, COARSE_TOLERANCE = 1e-5, 1e-3
_LOSS_SCALE = 3.0  # of the Cauchy loss, in mean reprojection errors
_MAX_CHANGED_FRACTION = 0.01  # of the observations, above which the adjustment is repeated
_MAX_JOINT_OBSERVATIONS = 2_000_000  # in one bundle adjustment; the solver's memory grows with them
_MIN_IMAGES_FOR_PRINCIPAL_POINT = 6
_MAX_PRINCIPAL_POINT_OFFSET = 0.05  # from the image centre, in long sides. Larger estimates are unconstrained ones
_MIN_PRINCIPAL_POINT_GAIN = 0.005  # of the mean reprojection error


class VariableParameters(NamedTuple):
    """What bundle adjustment refines besides the points."""

    image_names: Collection[str] = ()
    camera_ids: Collection[int] = ()


def triangulate_tracks(
    model: pycolmap.Reconstruction,
    cache: pycolmap.DatabaseCache,
    options: Any,
    parameters: VariableParameters | None = None,
    tolerance: float = COARSE_TOLERANCE,
) -> None:
    """Add the points of `cache` to `model`, and refine them together with `parameters`."""
    mapper, triangulation = pycolmap.IncrementalMapper(cache), options.get_triangulation()
    # The cameras are given or already accepted. COLMAP would skip telephoto lenses and high-order coefficients.
    triangulation.mergedict({"min_focal_length_ratio": 1e-3, "max_focal_length_ratio": 1e3, "max_extra_param": 1e6})
    mapper.begin_reconstruction(model)
    for image_id in _order_images(model, cache):
        mapper.triangulate_image(triangulation, image_id)
    mapper.complete_and_merge_tracks(triangulation)
    for _ in range(options.ba_global_max_refinements):
        mapper.observation_manager.filter_observations_with_negative_depth()
        _adjust_bundle(model, options.get_global_bundle_adjustment(), parameters or VariableParameters(), tolerance)
        change_count = mapper.complete_and_merge_tracks(triangulation) + mapper.filter_points(options.get_mapper())
        if change_count <= _MAX_CHANGED_FRACTION * model.compute_num_observations():
            break
    mapper.end_reconstruction(False)
    model.update_point_3d_errors()


def _order_images(model: pycolmap.Reconstruction, cache: pycolmap.DatabaseCache) -> list[int]:
    """Return the registered images along their strongest pairs, so that no track is started from two ends."""
    names = {image_id: model.image(image_id).name for image_id in model.reg_image_ids()}
    match_counts = {}
    for pair_id, count in cache.correspondence_graph.num_matches_between_all_images().items():
        image_id0, image_id1 = pycolmap.pair_id_to_image_pair(pair_id)
        if image_id0 in names and image_id1 in names:
            match_counts[names[image_id0], names[image_id1]] = count
    image_ids = {name: image_id for image_id, name in names.items()}
    return [image_ids[name] for name in order_by_connectivity(build_graph(match_counts))]


def refine_principal_points(model: pycolmap.Reconstruction, options: Any) -> pycolmap.Reconstruction:
    """Return a copy with estimated principal points for cameras of many images, or `model` if they are implausible."""
    images = [image for image in model.images.values() if image.has_pose]
    counts = Counter(image.camera_id for image in images if image.camera.is_perspective())
    camera_ids = {camera_id for camera_id, count in counts.items() if count >= _MIN_IMAGES_FOR_PRINCIPAL_POINT}
    if not camera_ids:
        return model
    refined_model, adjustment = pycolmap.Reconstruction(model), options.get_global_bundle_adjustment()
    adjustment.refine_principal_point = True
    _adjust_bundle(
        refined_model, adjustment, VariableParameters({image.name for image in images}, camera_ids), FINE_TOLERANCE
    )
    refined_model.update_point_3d_errors()
    max_offset = max(
        np.hypot(camera.principal_point_x - camera.width / 2, camera.principal_point_y - camera.height / 2)
        / max(camera.width, camera.height)
        for camera in map(refined_model.camera, camera_ids)
    )
    max_error = (1 - _MIN_PRINCIPAL_POINT_GAIN) * model.compute_mean_reprojection_error()
    is_better = (
        max_offset <= _MAX_PRINCIPAL_POINT_OFFSET and refined_model.compute_mean_reprojection_error() < max_error
    )
    return refined_model if is_better else model


def _adjust_bundle(
    model: pycolmap.Reconstruction,
    adjustment: pycolmap.BundleAdjustmentOptions,
    parameters: VariableParameters,
    tolerance: float,
) -> None:
    """Refine the points and `parameters`. In a very large model only the points are refined, in chunks."""
    model.update_point_3d_errors()
    # Aligned matches have heavy-tailed errors, far below COLMAP's threshold for outliers.
    adjustment.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    adjustment.ceres.loss_function_scale = float(
        np.clip(_LOSS_SCALE * model.compute_mean_reprojection_error(), 0.01, 4)
    )
    adjustment.ceres.solver_options.function_tolerance = tolerance
    adjustment.refine_sensor_from_rig = False
    chunk_count = -(-model.compute_num_observations() // _MAX_JOINT_OBSERVATIONS)
    if chunk_count == 1:
        config = pycolmap.BundleAdjustmentConfig()
        for image in map(model.image, model.reg_image_ids()):
            config.add_image(image.image_id)
            if image.name not in parameters.image_names:
                config.set_constant_rig_from_world_pose(image.frame_id)
            if image.camera_id not in parameters.camera_ids:
                config.set_constant_cam_intrinsics(image.camera_id)
        config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        pycolmap.create_default_bundle_adjuster(adjustment, config, model).solve()
    elif chunk_count:  # images outside a config are constant, so the points are independent of each other
        for point_ids in np.array_split(sorted(model.point3D_ids()), chunk_count):
            config = pycolmap.BundleAdjustmentConfig()
            for point_id in point_ids.tolist():
                config.add_variable_point(point_id)
            pycolmap.create_default_bundle_adjuster(adjustment, config, model).solve()
