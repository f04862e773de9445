"""Localization of a list of queries: from a model and images to `poses.txt` and its report."""

import filecmp
import json
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

from gamma_hloc.io.files import register_outputs, write_json
from gamma_hloc.io.images import read_image_size
from gamma_hloc.io.maps import MapPaths, find_map_paths
from gamma_hloc.io.models import get_poses, read_model, save_model
from gamma_hloc.io.outputs import OutputDirectory
from gamma_hloc.io.queries import get_result_names, write_poses
from gamma_hloc.jobs.job import Job, find_mask
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.jobs.progress import ProgressBar
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.covisibility import make_covisible_pairs
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.statistics import compute_model_statistics
from gamma_hloc.utils.digests import compute_digest, compute_file_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.workers import map_in_threads
from gamma_hloc.workflows.indexing import CACHE_DIRECTORY_NAME
from gamma_hloc.workflows.localizer import LocalizationResult, Localizer
from gamma_hloc.workflows.pair_selection import list_job_images
from gamma_hloc.workflows.reconstruct import check_image_size, reconstruct
from gamma_hloc.workflows.report import report_localization

logger = logging.getLogger(__name__)
LOCALIZATION_OUTPUTS = "poses.txt", "localization.json", "localization.html"
RECALL_THRESHOLDS = (0.25, 2), (0.5, 5), (5, 10)  # metres and degrees
_MAP_NEIGHBOR_COUNT = 20
_ALGORITHM_VERSION = 1  # increment it whenever the same inputs give another pose

Queries = Mapping[str, pycolmap.Camera | None]


@dataclass(frozen=True, kw_only=True)
class LocalizationOptions:
    model_path: Path
    queries: Queries | None = None  # None selects every image that is not in the model
    true_poses: Mapping[str, pycolmap.Rigid3d] | None = None
    max_references: int = 20
    prepend_camera_name: bool = False


def localize(job: Job, matcher: Matcher, options: LocalizationOptions, output_directory: Path) -> dict[str, Any]:
    """Localize the queries, write `LOCALIZATION_OUTPUTS`, and return the contents of `localization.json`.

    `job.images` contains the queries. `job.pairs` may have pairs within the map, pairs of a query and a map image,
    both or neither.
    """
    model = read_model(options.model_path)
    map_paths = find_map_paths(options.model_path)
    if map_paths and not map_paths.image_directory.is_dir():
        map_paths = map_paths._replace(image_directory=job.images)
    map_names = _find_map_images(job.images, model, map_paths)
    queries = options.queries or dict.fromkeys(name for name in list_job_images(job, 1) if name not in map_names)
    require(bool(queries), f"every image in {job.images} is in the model, so there is no query")
    result_names = get_result_names(list(queries), prepend_camera_name=options.prepend_camera_name)
    true_poses = _match_true_poses(options.true_poses, result_names)
    for name, camera in queries.items():
        check_image_size(job.images / name, camera) if camera else read_image_size(job.images / name)
    register_outputs(output_directory, LOCALIZATION_OUTPUTS)

    references = set(get_poses(model)) - (map_names & queries.keys())
    for name in sorted(set(get_image_names(job.pairs)) - {*references, *queries})[:1]:
        logger.warning("Ignoring the pairs of images that are neither queries nor in the model, such as %s", name)
    map_pairs = [pair for pair in job.pairs if references.issuperset(pair) and not queries.keys() & pair]
    image_directory = map_paths.image_directory if map_paths else job.images
    if map_paths and not map_pairs and map_names.isdisjoint(queries):
        map_directory = options.model_path
        if map_paths.root != output_directory.resolve():
            _copy_model(model, output_directory)
    else:
        model = _remove_images(read_model(options.model_path, apart_from=output_directory), map_names & queries.keys())
        map_pairs = map_pairs or make_covisible_pairs(model, _MAP_NEIGHBOR_COUNT)
        map_job = replace(job, images=image_directory, pairs=map_pairs)
        reconstruct(map_job, matcher, MappingOptions(poses=model), output_directory)
        map_directory = output_directory
    del model  # the localizer loads its own
    localizer = Localizer(
        map_directory,
        image_directory=image_directory,
        matcher=matcher,
        max_references=options.max_references,
        cache_mb=job.cache_mb,
    )
    with OutputDirectory.lock(output_directory):
        records = _localize_queries(job, localizer, queries, options, output_directory)
        poses = {name: _deserialize_pose(pose) for name, record in records.items() if (pose := record.pop("pose"))}
        write_poses(output_directory / "poses.txt", {result_names[name]: pose for name, pose in poses.items()})
        summary = {
            "map": compute_model_statistics(localizer.model, len(references)),
            "failed": [name for name in queries if name not in poses],
            "queries": records,
        }
        if true_poses:
            summary["recall"] = _evaluate_poses(poses, true_poses, records)
        report_localization(job.images, output_directory, localizer.model, poses, summary)
        write_json(output_directory / "localization.json", summary)
    return summary


def _find_map_images(image_directory: Path, model: pycolmap.Reconstruction, map_paths: MapPaths | None) -> set[str]:
    """Return the names in `image_directory` that are images of the model, and not other images of the same name."""
    names = set(get_poses(model))
    if map_paths is None or map_paths.image_directory == image_directory.resolve():
        return names
    paths = {name: (image_directory / name, map_paths.image_directory / name) for name in names}
    return {name for name, both in paths.items() if all(map(os.path.isfile, both)) and filecmp.cmp(*both)}


def _match_true_poses(
    true_poses: Mapping[str, pycolmap.Rigid3d] | None, result_names: Mapping[str, str]
) -> dict[str, pycolmap.Rigid3d]:
    if true_poses is None:
        return {}
    keys = ((name, key) for name, result_name in result_names.items() for key in (result_name, name))
    matched = {name: true_poses[key] for name, key in keys if key in true_poses}
    require(bool(matched), "the true poses name none of the queries")
    return matched


def _remove_images(model: pycolmap.Reconstruction, names: Collection[str]) -> pycolmap.Reconstruction:
    """Deregister the queries, so that none contributes to the map that it is localized in."""
    for frame_id in {image.frame_id for image in model.images.values() if image.name in names and image.has_pose}:
        model.deregister_frame(frame_id)
    model.tear_down()
    require(model.num_reg_images() >= 2, "the model needs at least two posed images that are not queries")
    return model


def _compute_model_digest(model: pycolmap.Reconstruction) -> str:
    poses = sorted((name, pose.matrix().tolist()) for name, pose in get_poses(model).items())
    return compute_digest(
        poses, model.num_points3D(), model.compute_num_observations(), model.compute_centroid().tolist()
    )


def _copy_model(model: pycolmap.Reconstruction, output_directory: Path) -> None:
    """Write the map to `sparse`, where a triangulated one would be."""
    register_outputs(output_directory, ["sparse"])
    digest = _compute_model_digest(model)
    with OutputDirectory.lock(output_directory) as outputs:
        if outputs.get_input_digest("sparse") != digest:
            with outputs.stage("map", digest) as scratch_directory:
                save_model(model, scratch_directory / "sparse")
                outputs.publish("sparse", scratch_directory / "sparse", digest)


def _localize_queries(
    job: Job, localizer: Localizer, queries: Queries, options: LocalizationOptions, output_directory: Path
) -> dict[str, dict[str, Any]]:
    """Return a JSON record of each query. Records are cached, so an interrupted run resumes."""
    references = defaultdict(set)
    for pair in job.pairs:
        for name, other in (pair, pair[::-1]):
            if name in queries and other not in queries:
                references[name].add(other)
    settings = (
        _ALGORITHM_VERSION,
        localizer.matcher.digest,
        _compute_model_digest(localizer.model),
        options.max_references,
    )
    keys = {}
    for name, camera in queries.items():
        files = [compute_file_digest(path) for path in (job.images / name, find_mask(job.masks, name)) if path]
        intrinsics = camera and (camera.model_name, camera.params.tolist())
        keys[name] = compute_digest(settings, files, intrinsics, sorted(references[name]))

    def localize_query(name: str) -> LocalizationResult:
        mask = find_mask(job.masks, name)
        try:
            return localizer.localize(job.images / name, queries[name], mask=mask, references=references[name] or None)
        except InputError as error:
            errors.append(name)
            return LocalizationResult(reason=str(error))

    errors: list[str] = []
    with Journal(output_directory / CACHE_DIRECTORY_NAME / "poses") as journal:
        stored = {name: None if job.overwrite else journal.get(key) for name, key in keys.items()}
        records = {name: json.loads(arrays[0].tobytes()) for name, arrays in stored.items() if arrays}
        results = map_in_threads(localize_query, [name for name in queries if name not in records])
        with ProgressBar(results, "Localising", len(queries), initial=len(records), unit="query", delay=2) as progress:
            for name, result in progress:
                records[name] = _serialize_result(result, queries[name])
                if name not in errors:  # the damaged file may be a map image, which the key does not cover
                    journal.put(keys[name], [np.frombuffer(json.dumps(records[name]).encode(), np.uint8)])
    if replaced := [name for name in queries if records[name]["pose"] and records[name]["camera_replaced"]]:
        logger.warning(
            "The matches of %d queries, such as %s, contradict the given intrinsics; localization.json has the "
            "estimated ones",
            len(replaced),
            replaced[0],
        )
    return {name: records[name] for name in queries}


def _serialize_result(result: LocalizationResult, given_camera: pycolmap.Camera | None) -> dict[str, Any]:
    pose, camera = result.cam_from_world, result.camera
    return {
        "pose": None if pose is None else [*pose.rotation.quat.tolist(), *pose.translation.tolist()],
        "inliers": result.num_inliers,
        "reason": result.reason,
        "mre": result.mean_error,
        "camera": camera
        and {
            "model": camera.model_name,
            "width": camera.width,
            "height": camera.height,
            "params": camera.params.tolist(),
        },
        "camera_replaced": bool(camera and given_camera and camera != given_camera),
        "references": dict(result.references),
    }


def _deserialize_pose(values: list[float]) -> pycolmap.Rigid3d:
    return pycolmap.Rigid3d(pycolmap.Rotation3d(np.array(values[:4])), np.array(values[4:]))


def _evaluate_poses(
    poses: Mapping[str, pycolmap.Rigid3d], true_poses: Mapping[str, pycolmap.Rigid3d], records: Mapping[str, dict]
) -> dict[str, float]:
    """Add each pose's errors to its record, and return the recall in percent at `RECALL_THRESHOLDS`."""
    errors = np.full((len(true_poses), 2), np.inf)
    for row, (name, expected) in zip(errors, true_poses.items(), strict=True):
        if name in poses:
            row[0] = np.linalg.norm(poses[name].tgt_origin_in_src() - expected.tgt_origin_in_src())
            row[1] = np.degrees(poses[name].rotation.angle_to(expected.rotation))
            records[name].update(error_m=float(row[0]), error_deg=float(row[1]))
    return {
        f"{metres} m, {degrees} deg": 100 * float((errors <= (metres, degrees)).all(1).mean())
        for metres, degrees in RECALL_THRESHOLDS
    }
