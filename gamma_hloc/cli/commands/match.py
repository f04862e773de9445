"""`gamma-hloc match`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.camera_options import add_camera_arguments, create_mapping_options
from gamma_hloc.cli.job_options import add_job_arguments, create_job
from gamma_hloc.cli.matcher_options import create_matcher
from gamma_hloc.cli.pair_options import add_pair_arguments, create_pair_options

HELP = "write features.h5 and matches.h5 in hloc's format"


def add_arguments(parser: ArgumentParser) -> None:
    add_job_arguments(parser)
    add_pair_arguments(parser)
    parser.add_argument(
        "--features-ref", type=Path, action="append", default=[], metavar="FILE", help="keypoints that stay frozen"
    )
    parser.add_argument("--database", action="store_true", help="also export DIR/database.db for COLMAP's own tools")
    parser.add_argument(
        "--max-frames", type=parse_positive_int, metavar="N", help="if IMAGES is a video, use at most N of its frames"
    )
    add_camera_arguments(parser, mapper=False, intrinsics=True)


def run(arguments: Namespace) -> None:
    from gamma_hloc.jobs.job import read_shard_from_environment

    shards = dict(zip(("shard_index", "shard_count"), read_shard_from_environment(), strict=True))
    job, matcher = create_job(arguments, (), references=arguments.features_ref, **shards), create_matcher(arguments)
    database_options = create_mapping_options(arguments) if arguments.database else None
    from gamma_hloc.workflows.match import match_images, prepare_job

    job = prepare_job(job, matcher, create_pair_options(arguments), database_options, arguments.max_frames)
    if match_images(job, matcher, database_options):
        print(f"{len(job.pairs)} pairs are in {job.features} and {job.matches}")
    else:
        print(f"Shard {job.shard_index} of {job.shard_count} is done; the last to finish writes the files.")
