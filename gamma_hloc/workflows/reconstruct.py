"""From a matching job to COLMAP models on disk."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import pycolmap

from gamma_hloc.io.files import register_outputs, write_json
from gamma_hloc.io.images import read_image_size
from gamma_hloc.io.models import get_poses, read_model, save_model, write_point_cloud
from gamma_hloc.io.outputs import OutputDirectory
from gamma_hloc.jobs.driver import run_job
from gamma_hloc.jobs.job import Job, summarize_errors
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm import scene_mapper
from gamma_hloc.sfm.cameras import create_cameras
from gamma_hloc.sfm.colors import extract_colors
from gamma_hloc.sfm.exif import ImageMetadata, read_image_metadata
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.statistics import compute_model_statistics
from gamma_hloc.sfm.view_graph import get_cameras
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.workflows.mapping import (
    MappingResult,
    check_poses_before_matching,
    compute_input_digest,
    list_model_directories,
    map_images,
    read_metrics,
    triangulate_poses,
)
from gamma_hloc.workflows.report import format_failures, report_reconstruction

logger = logging.getLogger(__name__)
RECONSTRUCTION_OUTPUTS = "sparse", "database.db", "points.ply", "metrics.json", "report.html"
_FAILURE_CAUSES = {
    scene_mapper.NO_VERIFIED_PAIR: "no pair of images has enough matches; they may not overlap",
    scene_mapper.PURE_ROTATION: (
        "the images match, but share one viewpoint (pure rotation), so there is no parallax; move the camera sideways "
        "between images"
    ),
    scene_mapper.NO_INITIAL_PAIR: (
        "the images match, but no pair has both enough matches and a wide enough baseline (parallax) to start a model"
    ),
}


def check_image_size(path: Path, camera: pycolmap.Camera) -> None:
    size = read_image_size(path)
    require(
        size == (camera.width, camera.height),
        f"image {path} is {size.width} x {size.height}, but its camera is {camera.width} x {camera.height}",
    )


def check_inputs(
    image_directory: Path, names: Sequence[str], options: MappingOptions, output_directory: Path
) -> dict[str, ImageMetadata]:
    """Raise `InputError` for all that would fail after the matching, and return the images' metadata."""
    metadata, errors = {}, []
    for name in names:
        try:
            metadata[name] = read_image_metadata(image_directory / name)
        except InputError as error:
            errors.append(str(error))
    require(not errors, summarize_errors(errors))
    if options.poses is None:
        create_cameras(metadata, options)
    else:
        cameras = get_cameras(options.poses)
        for name in names:
            require(name in cameras, f"image {name} is in a pair, but has no pose in the model")
            check_image_size(image_directory / name, cameras[name])
    register_outputs(output_directory, [*RECONSTRUCTION_OUTPUTS, *list_model_directories(output_directory)])
    return metadata


def reconstruct(job: Job, matcher: Matcher, options: MappingOptions, output_directory: Path) -> pycolmap.Reconstruction:
    """Match, map, write `RECONSTRUCTION_OUTPUTS`, and return the largest model.

    A model that is there for the same inputs is reused, with any edits. One for other inputs is extended, and keeps
    its coordinates, unless `job.overwrite` is set.
    """
    with OutputDirectory.lock(output_directory) as outputs:
        metadata = check_inputs(job.images, get_image_names(job.pairs), options, output_directory)
        if options.poses is not None and not job.matches.exists():
            check_poses_before_matching(job, matcher, options.poses)
        run_job(job, matcher)
        digest = compute_input_digest(job, options)
        is_current = outputs.get_input_digest("sparse") == digest and all(
            (output_directory / name).exists() for name in RECONSTRUCTION_OUTPUTS if name != "report.html"
        )
        if is_current and not job.overwrite and read_metrics(output_directory).get("digest") == digest:
            if outputs.is_edited("sparse"):
                logger.info("Keeping the edited model %s; --overwrite builds it again", output_directory / "sparse")
            models = {name: read_model(output_directory / name) for name in list_model_directories(output_directory)}
        else:
            with outputs.stage("reconstruction", digest) as scratch_directory:
                if options.poses is None:
                    result = map_images(job, metadata, options, outputs, scratch_directory, digest)
                else:
                    result = triangulate_poses(job, options, outputs, scratch_directory, digest)
                if not result.models:
                    raise _report_failure(job, result.failure_reasons, output_directory)
                models = _write_outputs(job, result, outputs, scratch_directory, digest)
        metrics = read_metrics(output_directory) | _describe_inputs(job, output_directory)
        metrics |= report_reconstruction(job.images, output_directory, models, metrics)
        write_json(output_directory / "metrics.json", metrics)
        return models["sparse"]


def _write_outputs(
    job: Job, result: MappingResult, outputs: OutputDirectory, scratch_directory: Path, digest: str
) -> dict[str, pycolmap.Reconstruction]:
    """Write the outputs, and return the models by directory name.

    No output is replaced until all new ones are complete. `metrics.json` comes last, and marks the run as finished.
    """
    models = {f"sparse-{index}" if index else "sparse": model for index, model in enumerate(result.models)}
    for name, model in models.items():
        extract_colors(model, job.images)
        save_model(model, scratch_directory / name)
    write_point_cloud(result.models[0], scratch_directory / "points.ply")
    register_outputs(outputs.path, models)
    for name in [*models, "points.ply"]:
        outputs.publish(name, scratch_directory / name, digest)
    for name in set(list_model_directories(outputs.path)) - models.keys():
        outputs.remove(name, scratch_directory)
    in_other_models = {name: "in another model" for model in result.models[1:] for name in get_poses(model)}
    metrics = {
        **compute_model_statistics(result.models[0], len(get_image_names(job.pairs))),
        "coordinate_frame": result.coordinate_frames[0],
        "models": [
            {"directory": name, "coordinate_frame": frame, "images": sorted(get_poses(model))}
            for (name, model), frame in zip(models.items(), result.coordinate_frames, strict=True)
        ],
        "unregistered": dict(sorted({**result.failure_reasons, **in_other_models}.items())),
        "rejected_pairs": result.rejected_pairs,
        "digest": digest,
    }
    write_json(outputs.path / "metrics.json", metrics)
    return models


def _report_failure(job: Job, failure_reasons: Mapping[str, str], output_directory: Path) -> InputError:
    """Write the report of a run that built no model, and return its error. An earlier model keeps its metrics."""
    counts = Counter(failure_reasons.values())
    cause = _FAILURE_CAUSES[max(counts, key=lambda reason: (reason != scene_mapper.NO_VERIFIED_PAIR, counts[reason]))]
    metrics = {"images": len(failure_reasons), "registered": 0, "unregistered": dict(failure_reasons)}
    facts = report_reconstruction(job.images, output_directory, {}, metrics, f"No 3-D model could be built: {cause}.")
    if not (output_directory / "sparse").exists():
        write_json(output_directory / "metrics.json", metrics | facts)
    reasons = {name: record["reason"] for name, record in facts["image_status"].items()}
    logger.warning("%sThe report is %s", format_failures("not registered", reasons), output_directory / "report.html")
    return InputError(f"no 3-D model could be built from {job.images}: {cause}")


def _describe_inputs(job: Job, output_directory: Path) -> dict[str, str | None]:
    """Return where the images are, which localisation against this output needs."""
    image_directory = job.images.resolve()
    is_same_drive = image_directory.drive == output_directory.resolve().drive
    relative_directory = (
        os.path.relpath(image_directory, output_directory.resolve()) if is_same_drive else image_directory
    )
    return {
        "image_directory": str(image_directory),
        "relative_image_directory": Path(relative_directory).as_posix(),
        "mask_directory": str(job.masks.resolve()) if job.masks else None,
    }
