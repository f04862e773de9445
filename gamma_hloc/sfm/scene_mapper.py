"""Builds all models of a view graph: poses from a subset of the tracks, then points from all of them."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycolmap
from tqdm import tqdm

from gamma_hloc.io.models import get_poses, save_model
from gamma_hloc.sfm import mapping
from gamma_hloc.sfm.alignment import estimate_pose_alignment, get_centers, make_translation, transform_poses
from gamma_hloc.sfm.bearings import compute_posed_errors
from gamma_hloc.sfm.camera_sharing import find_compatible_images, find_varying_images, restore_cameras
from gamma_hloc.sfm.cameras import find_shared_images, separate_cameras
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.parallax import is_pure_rotation
from gamma_hloc.sfm.subsampling import subsample_tracks
from gamma_hloc.sfm.triangulation import COARSE_TOLERANCE, refine_principal_points
from gamma_hloc.sfm.verification import MAX_EPIPOLAR_ERROR
from gamma_hloc.sfm.view_graph import ViewGraph, create_model, get_cameras
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)
Poses = Mapping[str, pycolmap.Rigid3d]
NO_VERIFIED_PAIR = "no verified pair"
PURE_ROTATION = "no parallax: taken from one viewpoint, as for a panorama"
NO_INITIAL_PAIR = "no pair has both enough matches and a wide enough baseline to start a model"
TOO_FEW_POINTS = "too few 3-D points in view"
_CHECKPOINT_INTERVAL_SECONDS = 60
_MIN_OBSERVATIONS = 10  # that support an image's pose in the final model
_MAX_VARYING_FRACTION = 0.25  # of the images with a focal length of their own, above which no camera is shared
_MAX_FIXED_POSE_ERROR_RATIO = 1.1  # by which keeping earlier poses constant may raise the reprojection error


class MappedModel(NamedTuple):
    model: pycolmap.Reconstruction
    reference_index: int | None  # of the reference model whose coordinates it has


class SceneMapper:
    def __init__(
        self,
        options: MappingOptions,
        scratch_directory: Path,
        anonymous_images: Collection[str] = (),
        reference_models: Sequence[pycolmap.Reconstruction] = (),
        *,
        extend: bool = False,
    ) -> None:
        """Mapping continues from a checkpoint in `scratch_directory` or, with `extend`, from `reference_models`.

        A model that has two images in common with one of `reference_models` gets its coordinates. The shared cameras
        of `anonymous_images` are a hypothesis, and are separated where the reprojection errors contradict it.
        """
        self.options, self.scratch_directory, self.anonymous_images = options, scratch_directory, set(anonymous_images)
        checkpoints = [pycolmap.Reconstruction(path) for path in scratch_directory.glob("checkpoint-*")]
        self.initial_models = [*checkpoints, *(reference_models if extend else ())]
        self.extend = extend
        self.reference_poses = [get_poses(model) for model in reference_models]
        self.failure_reasons: dict[str, str] = {}  # of the images in no model
        self.rejected_pairs: set[Pair] = set()
        self._finished_count = 0
        self._checkpoint_time = time.monotonic()

    def build_models(self, verified_graph: ViewGraph, suspect_pairs: Collection[Pair] = ()) -> list[MappedModel]:
        """Return disjoint models, largest first, and fill `failure_reasons` and `rejected_pairs`.

        The poses are estimated without `suspect_pairs`. Those that then agree with the poses are triangulated.
        """
        self.rejected_pairs = set(suspect_pairs)
        graph = verified_graph.remove_pairs(self.rejected_pairs)
        self.failure_reasons = dict.fromkeys(graph.image_ids, NO_VERIFIED_PAIR)
        results, pending = [], [(names, self.initial_models) for names in graph.find_components()]
        with tqdm(desc="Mapping", unit="image", total=len(graph.image_ids), delay=2) as self._progress:
            while pending:
                names, initial_models = pending.pop(0)
                component = graph.select_images(names)
                if is_pure_rotation(component):
                    self._record_failure(names, PURE_ROTATION)
                    continue
                model, other_models = self._estimate_poses(component, initial_models)
                if model is not None:
                    self.rejected_pairs -= _find_agreeing_pairs(verified_graph, model, self.rejected_pairs)
                result = model and self._triangulate_all_tracks(verified_graph.remove_pairs(self.rejected_pairs), model)
                if not result or not result.model.num_points3D():
                    self._record_failure(names, NO_INITIAL_PAIR)
                    continue
                results.append(result)
                self._finished_count += result.model.num_reg_images()
                remaining_names = set(names) - get_poses(result.model).keys()
                self.failure_reasons |= dict.fromkeys(remaining_names, TOO_FEW_POINTS)
                for name in set(names) - remaining_names:
                    del self.failure_reasons[name]
                remaining_components = graph.select_images(remaining_names).find_components()
                pending += [(names, [*other_models, *initial_models]) for names in remaining_components]
            self._progress.update(len(graph.image_ids) - self._progress.n)
        return sorted(results, key=lambda result: (-result.model.num_reg_images(), -result.model.num_points3D()))

    def _record_failure(self, names: Collection[str], reason: str) -> None:
        self.failure_reasons |= {name: reason for name in names if self.failure_reasons[name] == NO_VERIFIED_PAIR}

    def _estimate_poses(
        self, graph: ViewGraph, initial_models: Sequence[pycolmap.Reconstruction]
    ) -> tuple[pycolmap.Reconstruction | None, list[pycolmap.Reconstruction]]:
        """Return the largest model of a connected `graph`, and the others that the mapper started."""
        sparse_graph = subsample_tracks(graph)
        other_models: list[pycolmap.Reconstruction] = []
        shared_images = find_shared_images(graph) & self.anonymous_images
        model = self._continue_mapping(sparse_graph, initial_models)
        if model is None:
            model, other_models = self._run_mapper(sparse_graph)
        if shared_images:
            varying_images = (
                find_varying_images(sparse_graph, model, shared_images, self.options) if model else shared_images
            )
            if len(varying_images) > _MAX_VARYING_FRACTION * len(shared_images):
                varying_images = shared_images
                model, other_models = self._run_mapper(separate_cameras(sparse_graph, shared_images))
        if model is None:
            return None, []
        graph, poses = graph.update_cameras(get_cameras(model)), get_poses(model)
        unregistered_images = graph.image_ids.keys() - poses.keys()
        retried_images = set(unregistered_images)
        if shared_images and varying_images != shared_images:
            retried_images |= varying_images
        if (
            retried_images and len(poses.keys() - retried_images) >= 2
        ):  # with all their matches, and with cameras of their own
            graph = separate_cameras(graph, retried_images & shared_images)
            poses = {name: pose for name, pose in poses.items() if name not in retried_images}
            sparse_graph = subsample_tracks(graph, retried_images)
            retried_model = mapping.register_images(sparse_graph, poses, self.options, self._report_progress)
            if retried_model.num_points3D() and max(retried_model.num_reg_images(), model.num_reg_images()) > len(
                poses
            ):
                model = self._refine_model(sparse_graph, retried_model)
        self._write_checkpoint(model)
        return model, other_models

    def _run_mapper(self, graph: ViewGraph) -> tuple[pycolmap.Reconstruction | None, list[pycolmap.Reconstruction]]:
        models = mapping.run_mapper(graph, self.options, self.scratch_directory, self._report_progress)
        return (self._refine_model(graph, models[0]), models[1:]) if models else (None, [])

    def _refine_model(self, graph: ViewGraph, model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
        """Converge on the subsampled `graph`, so that few iterations are needed on all tracks."""
        model = mapping.build_model_from_poses(graph.update_cameras(get_cameras(model)), get_poses(model), self.options)
        if not self.options.estimates_principal_point:
            return model
        return refine_principal_points(model, self.options.make_incremental_options())

    def _continue_mapping(
        self, graph: ViewGraph, initial_models: Sequence[pycolmap.Reconstruction]
    ) -> pycolmap.Reconstruction | None:
        """Register the graph's other images in the initial model that has most of them."""
        candidates = [(find_compatible_images(graph, model), model) for model in initial_models]
        names, initial_model = max(candidates, key=lambda candidate: len(candidate[0]), default=((), None))
        if initial_model is None or len(names) < 3:  # two images determine their cameras too poorly to build on
            return None
        poses = {name: pose for name, pose in get_poses(initial_model).items() if name in names}
        poses = transform_poses(make_translation(-get_centers(poses).mean(0)), poses)
        cameras = {name: camera for name, camera in get_cameras(initial_model).items() if name in names}
        model = mapping.register_images(restore_cameras(graph, cameras), poses, self.options, self._report_progress)
        is_complete = model.num_points3D() and model.num_reg_images() >= len(names)
        return self._refine_model(graph, model) if is_complete else None

    def _triangulate_all_tracks(self, graph: ViewGraph, model: pycolmap.Reconstruction) -> MappedModel:
        """Return the final model, in the coordinates of the first reference model that it overlaps."""
        poses = get_poses(model)
        graph = graph.update_cameras(get_cameras(model)).select_images(poses)
        for index, reference_poses in enumerate(self.reference_poses):
            if reference_from_world := estimate_pose_alignment(poses, reference_poses):
                common_poses = {name: pose for name, pose in reference_poses.items() if name in poses}
                fixed_poses = transform_poses(reference_from_world.inverse(), common_poses)
                if self.extend and (fixed_model := self._fix_poses(graph, poses, fixed_poses)):
                    graph, poses = graph.update_cameras(get_cameras(fixed_model)), get_poses(fixed_model)
                else:
                    fixed_poses = {}
                model = self._build_final_model(graph, poses, fixed_poses)
                model.transform(estimate_pose_alignment(get_poses(model), reference_poses) or reference_from_world)
                return MappedModel(model, index)
        return MappedModel(self._build_final_model(graph, poses, {}), None)

    def _build_final_model(self, graph: ViewGraph, poses: Poses, fixed_poses: Poses) -> pycolmap.Reconstruction:
        model = mapping.build_model_from_poses(graph, poses, self.options, fixed_poses, COARSE_TOLERANCE)
        for frame_id in [image.frame_id for image in model.images.values() if image.num_points3D < _MIN_OBSERVATIONS]:
            model.deregister_frame(frame_id)
        model.tear_down()
        return model

    def _fix_poses(self, graph: ViewGraph, poses: Poses, fixed_poses: Poses) -> pycolmap.Reconstruction | None:
        """Return a model that has exactly `fixed_poses`, or None if they would make it clearly less accurate."""
        graph = subsample_tracks(graph)
        free_model = mapping.build_model_from_poses(graph, poses, self.options)
        fixed_model = mapping.build_model_from_poses(graph, {**poses, **fixed_poses}, self.options, fixed_poses)
        if _is_equally_accurate(fixed_model, free_model):
            return fixed_model
        logger.info("The new matches contradict the earlier poses; refining those too, in the same coordinates")
        return None

    def _report_progress(self, models: list[pycolmap.Reconstruction]) -> None:
        model = max(models, key=lambda model: model.num_reg_images())
        self._progress.update(max(0, self._finished_count + model.num_reg_images() - self._progress.n))
        self._write_checkpoint(model)

    def _write_checkpoint(self, model: pycolmap.Reconstruction) -> None:
        """Save the cameras and poses, unless the last checkpoint is recent."""
        if time.monotonic() - self._checkpoint_time >= _CHECKPOINT_INTERVAL_SECONDS:
            image_ids = {image.name: image.image_id for image in model.images.values()}
            graph = ViewGraph(image_ids=image_ids, cameras=get_cameras(model), keypoints={})
            directory = self.scratch_directory / f"checkpoint-{time.time_ns()}"
            save_model(create_model(graph, get_poses(model)), directory)
            self._checkpoint_time = time.monotonic()


def _find_agreeing_pairs(graph: ViewGraph, model: pycolmap.Reconstruction, pairs: Collection[Pair]) -> set[Pair]:
    """Return the pairs of which most matches fit the model's poses."""
    images = {image.name: image for image in model.images.values() if image.has_pose}
    errors = {
        pair: compute_posed_errors(
            images[pair[0]], images[pair[1]], *graph.get_matched_points(pair, graph.inliers[pair])
        )
        for pair in pairs
        if images.keys() >= set(pair)
    }
    return {pair for pair in errors if np.median(errors[pair]) <= MAX_EPIPOLAR_ERROR / 2}


def _is_equally_accurate(model: pycolmap.Reconstruction, baseline: pycolmap.Reconstruction) -> bool:
    return (
        model.compute_mean_reprojection_error()
        <= _MAX_FIXED_POSE_ERROR_RATIO * baseline.compute_mean_reprojection_error()
        and _MAX_FIXED_POSE_ERROR_RATIO * model.compute_num_observations() >= baseline.compute_num_observations()
    )
