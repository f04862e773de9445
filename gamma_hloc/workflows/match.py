"""Matching a job into hloc's files, and optionally into a COLMAP database."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gamma_hloc.io.files import register_outputs
from gamma_hloc.jobs.driver import lock_outputs, run_job
from gamma_hloc.jobs.job import Job
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.files import write_pairs
from gamma_hloc.pairs.generation import make_sequential_pairs
from gamma_hloc.utils.settings import require
from gamma_hloc.workflows.pair_selection import PairSelectionOptions, list_job_images, select_pairs

if TYPE_CHECKING:
    from gamma_hloc.sfm.options import MappingOptions


def extract_job_frames(job: Job, max_frames: int | None = None) -> Job:
    """Return the job on frames of the video `job.images`, which are written to `images/` beside its match file."""
    from gamma_hloc.io.video import extract_frames, is_video  # matching a directory needs no FFmpeg

    require(is_video(job.images), f"{job.images} is neither a directory of images nor a video")
    register_outputs(job.matches.parent, ["images"])
    extract_frames(
        job.images, directory := job.matches.with_name("images"), max_frames=max_frames, overwrite=job.overwrite
    )
    return replace(job, images=directory)


def prepare_job(
    job: Job,
    matcher: Matcher,
    pair_options: PairSelectionOptions,
    database_options: "MappingOptions | None" = None,
    max_frames: int | None = None,
) -> Job:
    """Return the job with its pairs selected. `job.images` may be a video, of which up to `max_frames` are used."""
    if job.images.is_file():
        job, pair_options = extract_job_frames(job, max_frames), replace(pair_options, is_sequence=True)
    if database_options and not (pair_options.pairs_path or pair_options.covisible_in):
        from gamma_hloc.workflows.export import check_database_export

        # Retrieval already matches its first round, so check first, on pairs that name every image.
        check_database_export(replace(job, pairs=make_sequential_pairs(list_job_images(job), 1)), database_options)
    return replace(job, pairs=select_pairs(job, matcher, pair_options))


def match_images(job: Job, matcher: Matcher, database_options: "MappingOptions | None" = None) -> bool:
    """Run the job and write its pairs file; with `database_options`, also export `database.db` beside it.

    Returns False in a shard that finishes before the others, which writes no output.
    """
    if database_options:
        from gamma_hloc.workflows import export  # matching alone needs no pycolmap

        export.check_database_export(job, database_options)
    if not run_job(job, matcher):
        return False
    with lock_outputs(job):
        write_pairs(job.matches.with_suffix(".pairs.txt"), job.pairs)
    if database_options:
        export.export_database(job, database_options)
    return True
