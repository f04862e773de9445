"""`gamma-hloc demo`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "match a small built-in scene, and draw the matches"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("gamma-demo"), metavar="DIR", help="(default: %(default)s)")


def run(arguments: Namespace) -> None:
    from gamma_hloc.workflows.demo import run_demo

    result = run_demo(arguments.output.absolute())
    print(f"{len(result.job.pairs)} pairs are in {result.job.features} and {result.job.matches}")
    print(f"{result.match_count} matches between {' and '.join(result.pair)} are drawn in {result.figure_path}")
