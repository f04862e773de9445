"""COLMAP's incremental and global mappers, applied to a view graph."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pycolmap

from gamma_hloc.sfm.bearings import compute_bearings, compute_epipolar_errors, compute_posed_errors, fit_epipolar_matrix
from gamma_hloc.sfm.database import create_database_cache, write_view_graph
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.triangulation import FINE_TOLERANCE, VariableParameters, triangulate_tracks
from gamma_hloc.sfm.view_graph import ViewGraph, create_model, sample_evenly

ModelCallback = Callable[[list[pycolmap.Reconstruction]], None]
# The mapper's bundle adjustments only need to be good enough to register the next image.
_MAPPER_DEFAULTS = {
    "ba_local_function_tolerance": 1e-5,
    "ba_local_max_refinements": 1,
    "ba_global_function_tolerance": 1e-4,
    "ba_global_max_refinements": 2,
    "ba_global_frames_ratio": 1.3,
    "ba_global_points_ratio": 1.3,
    # Parts of one track are merged before their depths are refined. Filtering at 4 pixels follows.
    "triangulation.merge_max_reproj_error": 12.0,
}
# COLMAP's defaults reject every initial pair of a forward walk, and of a sequence with short baselines.
_RELAXED_INITIALIZATION = {"mapper.init_max_forward_motion": 1.0, "mapper.init_min_tri_angle": 4.0}
_MIN_AGREEMENT = 0.8
_AGREEMENT_PAIR_COUNT = 60


class _Candidate(NamedTuple):
    model: pycolmap.Reconstruction
    image_count: int
    agreement: float

    @property
    def score(self) -> float:
        return self.image_count * self.agreement


def make_pipeline_options(options: MappingOptions, image_count: int, defaults: Mapping[str, Any] | None = None) -> Any:
    # COLMAP ignores tracks of two views, which are all that two images have.
    settings = _MAPPER_DEFAULTS | {"triangulation.ignore_two_view_tracks": image_count > 2}
    if options.camera_model not in (None, "SIMPLE_RADIAL"):
        settings["max_extra_param"] = 100.0  # valid high-order coefficients exceed COLMAP's limit of 1
    return options.make_incremental_options(settings | dict(defaults or {}))


def run_mapper(
    graph: ViewGraph, options: MappingOptions, scratch_directory: Path, on_progress: ModelCallback
) -> list[pycolmap.Reconstruction]:
    """Return the models of a connected `graph`, best first. They may overlap.

    Other settings, and the other mapper, are tried while the best model is small or contradicts the pairs.
    """
    image_count = len(graph.image_ids)

    def run_incremental_mapper(defaults: Mapping[str, Any]) -> list[pycolmap.Reconstruction]:
        pipeline_options = make_pipeline_options(options, image_count, defaults)
        return _run_incremental_pipeline(create_database_cache(graph), pipeline_options, None, on_progress)

    def list_attempts() -> Iterator[list[pycolmap.Reconstruction]]:
        if options.mapper == "global":
            yield _run_global_mapper(graph, options, scratch_directory)
        yield run_incremental_mapper({})
        if not candidates or 2 * candidates[0].image_count <= image_count:
            yield run_incremental_mapper(_RELAXED_INITIALIZATION)
        # The user's settings are for the other mapper, and would be ignored.
        if (
            candidates
            and candidates[0].agreement < _MIN_AGREEMENT
            and options.mapper != "global"
            and not options.mapper_settings
        ):
            yield _run_global_mapper(graph, options, scratch_directory)

    candidates: list[_Candidate] = []
    for models in list_attempts():
        attempt = [_Candidate(model, model.num_reg_images(), compute_agreement(graph, model)) for model in models]
        attempt.sort(key=lambda candidate: -candidate.score)
        if attempt and (not candidates or attempt[0].score > candidates[0].score):
            candidates = attempt
        if candidates and 2 * candidates[0].image_count > image_count and candidates[0].agreement >= _MIN_AGREEMENT:
            break
    return [candidate.model for candidate in candidates]


def compute_agreement(graph: ViewGraph, model: pycolmap.Reconstruction) -> float:
    """Return the fraction of the pairs in `model` that fit its poses nearly as well as their own epipolar geometry."""
    images = {image.name: image for image in model.images.values() if image.has_pose}
    pairs = [pair for pair in graph.inliers if images.keys() >= set(pair)]
    agreements = []
    for index in sample_evenly(np.arange(len(pairs)), _AGREEMENT_PAIR_COUNT):
        image0, image1 = (images[name] for name in pairs[index])
        xy0, xy1 = graph.get_matched_points(pairs[index], sample_evenly(graph.inliers[pairs[index]], 100))
        bearings = compute_bearings(image0.camera, xy0), compute_bearings(image1.camera, xy1)
        own_error = np.median(compute_epipolar_errors(fit_epipolar_matrix(*bearings, 3), *bearings))
        max_error = 2 * own_error + 0.0005 * max(image1.camera.width, image1.camera.height)
        agreements.append(np.median(compute_posed_errors(image0, image1, xy0, xy1)) <= max_error)
    return float(np.mean(agreements or [0]))


def _run_global_mapper(graph: ViewGraph, options: MappingOptions, scratch_directory: Path) -> list[Any]:
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        write_view_graph(database_path := Path(directory, "database.db"), graph, graph.inliers.items())
        pycolmap.calibrate_view_graph(database_path, pycolmap.ViewGraphCalibrationOptions(random_seed=0))
        models = pycolmap.global_mapping(database_path, directory, directory, options.make_global_options())
    return [model for model in models.values() if model.num_points3D()]


def _run_incremental_pipeline(
    cache: pycolmap.DatabaseCache, options: Any, model: pycolmap.Reconstruction | None, on_progress: ModelCallback
) -> list[pycolmap.Reconstruction]:
    manager = pycolmap.ReconstructionManager()

    def list_models() -> list[pycolmap.Reconstruction]:
        return [manager.get(index) for index in range(manager.size())]

    pipeline = pycolmap.IncrementalPipeline(options, cache, manager)
    pipeline.add_callback(
        pycolmap.IncrementalPipelineCallback.NEXT_IMAGE_REG_CALLBACK, lambda: on_progress(list_models() or [model])
    )
    if model is None:
        pipeline.run()
        return [model for model in list_models() if model.num_points3D()]
    mapper = pycolmap.IncrementalMapper(cache)
    pipeline.reconstruct_sub_model(mapper, options.get_mapper(), model)
    mapper.end_reconstruction(False)
    return [model]


def register_images(
    graph: ViewGraph, poses: Mapping[str, pycolmap.Rigid3d], options: MappingOptions, on_progress: ModelCallback
) -> pycolmap.Reconstruction:
    """Triangulate `poses`, and continue incremental mapping from there. The result has coordinates of its own."""
    model, cache = create_model(graph, poses), create_database_cache(graph)
    triangulate_tracks(model, cache, make_pipeline_options(options, len(poses)))
    pipeline_options = make_pipeline_options(options, len(graph.image_ids))
    return _run_incremental_pipeline(cache, pipeline_options, model, on_progress)[0] if model.num_points3D() else model


def build_model_from_poses(
    graph: ViewGraph,
    poses: Mapping[str, pycolmap.Rigid3d],
    options: MappingOptions,
    constant_images: Collection[str] = (),
    tolerance: float = FINE_TOLERANCE,
) -> pycolmap.Reconstruction:
    """Triangulate all tracks of `graph`, and refine points, cameras and all poses but those of `constant_images`."""
    model, cache = create_model(graph, poses), create_database_cache(graph.select_images(poses))
    parameters = VariableParameters(poses.keys() - set(constant_images), set(model.cameras))
    triangulate_tracks(model, cache, make_pipeline_options(options, len(poses)), parameters, tolerance)
    return model
