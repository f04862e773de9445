"""All stages of `gamma-hloc reconstruct`: from a directory of images, or a video, to models and exports."""

from collections.abc import Sequence
from dataclasses import replace

import pycolmap

from gamma_hloc.io.export import ExportFormat
from gamma_hloc.io.files import register_outputs
from gamma_hloc.io.models import get_poses
from gamma_hloc.jobs.job import Job
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.workflows.export import export_reconstruction
from gamma_hloc.workflows.match import extract_job_frames
from gamma_hloc.workflows.pair_selection import PairSelectionOptions, list_job_images, select_pairs
from gamma_hloc.workflows.reconstruct import check_inputs, reconstruct


def reconstruct_capture(
    job: Job,
    matcher: Matcher,
    options: MappingOptions | None = None,
    pair_options: PairSelectionOptions | None = None,
    *,
    export_formats: Sequence[ExportFormat] = (),
    max_frames: int | None = None,
) -> pycolmap.Reconstruction:
    """Select pairs, match, map and export, and return the largest model.

    `job.images` may be a video, of which up to `max_frames` frames are written to `images/`. `job.pairs` is ignored.
    All outputs go to the directory of `job.matches`.
    """
    options, pair_options = options or MappingOptions(), pair_options or PairSelectionOptions()
    output_directory = job.matches.parent
    register_outputs(output_directory, export_formats)
    if job.images.is_file():
        job, pair_options = extract_job_frames(job, max_frames), replace(pair_options, is_sequence=True)
        options = replace(options, cameras="shared") if options.cameras == "auto" else options
    if not (pair_options.pairs_path or pair_options.covisible_in):  # retrieval already matches its first round
        names = list_job_images(job) if options.poses is None else sorted(get_poses(options.poses))
        check_inputs(job.images, names, options, output_directory)
    job = replace(job, pairs=select_pairs(job, matcher, pair_options, options.poses))
    model = reconstruct(job, matcher, options, output_directory)
    for export_format in export_formats:
        export_reconstruction(job, output_directory, export_format)
    return model
