"""`gamma-hloc evaluate`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.matcher_options import add_matcher_arguments, get_config_overrides
from gamma_hloc.utils.tables import format_table

HELP = "run two-view benchmarks"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="a benchmark, or a directory of them")
    parser.add_argument("--confs", nargs="+", default=["gamma"], metavar="NAME", help="GamMa confs, sift, orb, loftr")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="for evaluation.json, and a figure of the selected cells"
    )
    add_matcher_arguments(parser, conf=False)


def run(arguments: Namespace) -> None:
    from gamma_hloc.evaluation.runner import evaluate, write_results

    overrides = get_config_overrides(arguments)
    results = evaluate(arguments.directories, arguments.confs, arguments.device, overrides)
    for name, by_conf in results.items():
        print(format_table(name, {conf: result["summary"] for conf, result in by_conf.items()}), end="\n\n")
    if arguments.output:
        write_results(arguments.output, results, arguments.confs, arguments.device, overrides)
