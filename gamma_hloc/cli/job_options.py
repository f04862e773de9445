"""The arguments that define a matching job."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.matcher_options import add_matcher_arguments
from gamma_hloc.utils.types import Pair

if TYPE_CHECKING:
    from gamma_hloc.jobs.job import Job


def add_job_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a directory of images")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--masks", type=Path, metavar="DIR", help="<image name>.png, black where no match may lie")
    parser.add_argument("--allow-missing-masks", action="store_true", help="match an image without a mask whole")
    parser.add_argument(
        "--max-kps",
        type=parse_positive_int,
        default=8192,
        metavar="N",
        help="keypoints per image (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-mb",
        type=parse_positive_int,
        default=300,
        metavar="N",
        help="memory for image features, per process (default: %(default)s)",
    )
    parser.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="pairs matched at a time (default: one per core)"
    )
    parser.add_argument("--overwrite", action="store_true", help="match again the pairs that the output already has")
    add_matcher_arguments(parser)


def create_job(arguments: Namespace, pairs: Sequence[Pair], **options: Any) -> "Job":
    from gamma_hloc.jobs.job import Job

    return Job(
        images=arguments.images,
        pairs=pairs,
        features=arguments.output / "features.h5",
        matches=arguments.output / "matches.h5",
        masks=arguments.masks,
        allow_missing_masks=arguments.allow_missing_masks,
        workers=arguments.workers or 0,
        max_kps=arguments.max_kps,
        cache_mb=arguments.cache_mb,
        overwrite=arguments.overwrite,
        **options,
    )
