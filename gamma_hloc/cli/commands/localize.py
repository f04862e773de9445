"""`gamma-hloc localize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.job_options import add_job_arguments, create_job
from gamma_hloc.cli.matcher_options import create_matcher
from gamma_hloc.utils.tables import format_table

HELP = "estimate the poses of query images in a model"


def add_arguments(parser: ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument(
        "--model", type=Path, required=True, help="an output of reconstruct, or a COLMAP model with or without points"
    )
    parser.add_argument(
        "--queries",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="lines of name [MODEL width height parameters] (default: the images that are not in the model)",
    )
    parser.add_argument(
        "--pairs", type=Path, nargs="+", default=[], metavar="FILE", help="query pairs, pairs of the map, or both"
    )
    parser.add_argument(
        "--neighbours",
        type=parse_positive_int,
        default=20,
        metavar="N",
        help="the most map images that a query is matched with (default: %(default)s)",
    )
    parser.add_argument("--truth", type=Path, metavar="POSES", help="a COLMAP model or a poses file, to print recall")
    parser.add_argument(
        "--prepend-camera-name",
        action="store_true",
        help="write directory/name to poses.txt, for RobotCar, Cambridge and 7Scenes",
    )


def run(arguments: Namespace) -> None:
    from gamma_hloc.io.queries import read_poses, read_queries
    from gamma_hloc.pairs.files import read_pairs
    from gamma_hloc.pairs.generation import deduplicate_pairs

    queries = read_queries(arguments.queries, arguments.images) if arguments.queries else None
    true_poses = read_poses(arguments.truth) if arguments.truth else None
    pairs = deduplicate_pairs(pair for path in arguments.pairs for pair in read_pairs(path, arguments.images))
    job, matcher = create_job(arguments, pairs), create_matcher(arguments)
    from gamma_hloc.workflows.localize import LocalizationOptions, localize
    from gamma_hloc.workflows.report import format_failures

    options = LocalizationOptions(
        model_path=arguments.model,
        queries=queries,
        true_poses=true_poses,
        max_references=arguments.neighbours,
        prepend_camera_name=arguments.prepend_camera_name,
    )
    summary = localize(job, matcher, options, arguments.output)
    records, failed = summary["queries"], summary["failed"]
    print(format_table("model", {"map": summary["map"]}))
    print(format_failures("failed", {name: records[name]["reason"] for name in failed}), end="")
    print(f"{len(records) - len(failed)} of {len(records)} queries are localised in {arguments.output / 'poses.txt'}")
    if "recall" in summary:
        print(format_table("recall", {"%": summary["recall"]}))
    print(f"The report is {arguments.output / 'localization.html'}")
