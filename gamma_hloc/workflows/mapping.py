"""The mapping stage of a reconstruction: from a finished matching job to models in memory."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from gamma_hloc.geometry import coordinates
from gamma_hloc.io import h5
from gamma_hloc.io.models import get_poses, read_model
from gamma_hloc.io.outputs import OutputDirectory
from gamma_hloc.jobs.job import Job
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.sfm import graph_builder, known_poses, scene_mapper
from gamma_hloc.sfm.alignment import align_model
from gamma_hloc.sfm.cameras import get_anonymous_images, separate_cameras
from gamma_hloc.sfm.database import read_view_graph, write_view_graph
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.view_graph import ViewGraph, get_cameras, sample_evenly
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)
_POSE_CHECK_PAIR_COUNT = 40
_EARLY_POSE_CHECK_PAIR_COUNT = 5  # matched separately, before a job of at least 20 times as many pairs


@dataclass(frozen=True, kw_only=True)
class MappingResult:
    models: list[pycolmap.Reconstruction]  # largest first
    coordinate_frames: list[dict[str, Any]]
    failure_reasons: Mapping[str, str] = field(default_factory=dict)  # of the images in no model
    rejected_pairs: Sequence[Pair] = ()


def read_metrics(output_directory: Path) -> dict[str, Any]:
    """Return the contents of `metrics.json`, or an empty dictionary if it is missing or not valid JSON."""
    try:
        return json.loads((output_directory / "metrics.json").read_text("utf-8"))
    except (FileNotFoundError, ValueError):
        return {}


def list_model_directories(output_directory: Path) -> list[str]:
    names = (path.name for path in output_directory.glob("sparse*"))
    return sorted((name for name in names if re.fullmatch(r"sparse(-\d+)?", name)), key=lambda name: (len(name), name))


def compute_input_digest(job: Job, options: MappingOptions) -> str:
    """Return a digest of all that the models depend on. It starts with that of `options`."""
    return f"{_compute_options_digest(options)} {_compute_matches_digest(job)}"


def _compute_options_digest(options: MappingOptions) -> str:
    known = options.poses and (
        sorted((name, pose.matrix().tolist()) for name, pose in get_poses(options.poses).items()),
        sorted((name, c.model_name, c.params.tolist()) for name, c in get_cameras(options.poses).items()),
    )
    return compute_digest(
        replace(options, poses=None, mapper_settings={}), sorted(options.mapper_settings.items()), known
    )


def _compute_matches_digest(job: Job) -> str:
    """Return a digest of the job's pairs. Images that are added to the files later, such as queries, do not count."""
    with h5.open_for_reading(job.matches) as file:
        records = h5.read_records(file)[0]
    group_names = (map(h5.get_group_name, (pair, pair[::-1])) for pair in sorted(job.pairs))
    return compute_digest([tuple(records.get(forward) or records[backward]) for forward, backward in group_names])


def check_poses_before_matching(job: Job, matcher: Matcher, model: pycolmap.Reconstruction) -> None:
    """Match a few pairs of a large job, to find poses in another convention before the long work."""
    if len(job.pairs) >= 20 * _EARLY_POSE_CHECK_PAIR_COUNT:
        samples = []
        for index in sample_evenly(np.arange(len(job.pairs)), _EARLY_POSE_CHECK_PAIR_COUNT):
            matches = matcher(*(job.images / name for name in job.pairs[index]))
            samples.append((job.pairs[index], coordinates.to_colmap(matches.xy0), coordinates.to_colmap(matches.xy1)))
        known_poses.check_pose_convention(model, samples)


def triangulate_poses(
    job: Job, options: MappingOptions, outputs: OutputDirectory, scratch_directory: Path, digest: str
) -> MappingResult:
    """Publish a database that is verified against `options.poses`, and triangulate it."""
    model = pycolmap.Reconstruction(options.poses)
    model.tear_down()
    keypoints = graph_builder.read_keypoints(job.features, list(get_poses(model)))
    pairs = [job.pairs[index] for index in sample_evenly(np.arange(len(job.pairs)), _POSE_CHECK_PAIR_COUNT)]
    samples = [
        (pair, keypoints[pair[0]][matches[:, 0]], keypoints[pair[1]][matches[:, 1]])
        for pair, matches in graph_builder.read_matches(job.matches, pairs)
    ]
    known_poses.check_pose_agreement(model, samples)
    if outputs.get_input_digest("database.db") != digest or outputs.is_edited("database.db"):
        matches = graph_builder.read_matches(job.matches, job.pairs)
        known_poses.write_posed_database(scratch_directory / "database.db", model, keypoints, matches, len(job.pairs))
        outputs.publish("database.db", scratch_directory / "database.db", digest)
    model = known_poses.triangulate_known_poses(model, outputs.path / "database.db", options)
    require(
        model.num_points3D() > 0,
        f"no point could be triangulated from {job.images}: the images overlap too little, or their poses have too "
        "short a baseline",
    )
    return MappingResult(models=[model], coordinate_frames=[{"type": "known poses"}])


def map_images(
    job: Job,
    metadata: Mapping[str, ImageMetadata],
    options: MappingOptions,
    outputs: OutputDirectory,
    scratch_directory: Path,
    digest: str,
) -> MappingResult:
    """Publish the verified database, or reuse it, and build its models."""

    def publish_database(graph: ViewGraph, input_digest: str) -> None:
        matches = graph_builder.read_matches(job.matches, job.pairs)
        write_view_graph(scratch_directory / "database.db", graph, matches, metadata)
        outputs.publish("database.db", scratch_directory / "database.db", input_digest)

    is_verified = outputs.get_input_digest("database.db") == digest and not outputs.is_edited("database.db")
    if is_verified:
        graph = read_view_graph(outputs.path / "database.db")
    else:
        keypoints = graph_builder.read_keypoints(job.features, list(metadata))
        graph = graph_builder.build_view_graph(
            metadata, keypoints, dict(graph_builder.read_matches(job.matches, job.pairs)), options
        )
    graph, inconsistent_pairs = graph_builder.analyze_view_graph(graph, metadata, job.pairs, options, scratch_directory)
    if not is_verified:
        publish_database(graph, digest)

    earlier_models, earlier_frames = ([], []) if job.overwrite else _read_earlier_models(outputs)
    has_same_options = (outputs.get_input_digest("sparse") or "").startswith(_compute_options_digest(options))
    mapper = scene_mapper.SceneMapper(
        options, scratch_directory, get_anonymous_images(metadata, options), earlier_models, extend=has_same_options
    )
    results = mapper.build_models(graph, inconsistent_pairs)
    separated_images = [
        name
        for model, _ in results
        for name, camera in get_cameras(model).items()
        if camera.camera_id != graph.cameras[name].camera_id
    ]
    if separated_images or mapper.rejected_pairs:  # COLMAP's tools need the database and the models to agree
        publish_database(separate_cameras(graph, separated_images).remove_pairs(mapper.rejected_pairs), "")
    return MappingResult(
        models=[model for model, _ in results],
        coordinate_frames=[align_model(model, metadata) if i is None else earlier_frames[i] for model, i in results],
        failure_reasons=mapper.failure_reasons,
        rejected_pairs=sorted(mapper.rejected_pairs),
    )


def _read_earlier_models(outputs: OutputDirectory) -> tuple[list[pycolmap.Reconstruction], list[dict[str, Any]]]:
    """Return the models of an earlier run, and the descriptions of their coordinate frames."""
    known_frames = {
        entry["directory"]: entry["coordinate_frame"] for entry in read_metrics(outputs.path).get("models", [])
    }
    models, frames = [], []
    for name in list_model_directories(outputs.path):
        if outputs.is_edited(name):
            known_frames.pop(name, None)
        try:
            models.append(read_model(outputs.path / name))
            frames.append(known_frames.get(name, {"type": "earlier model"}))
        except InputError as error:
            logger.warning("Mapping without the earlier model: %s", error)
    return models, frames
