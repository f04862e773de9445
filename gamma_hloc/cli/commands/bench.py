"""`gamma-hloc bench`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.matcher_options import add_matcher_arguments, get_config_overrides
from gamma_hloc.io.files import write_json
from gamma_hloc.utils.tables import format_table

HELP = "time whole jobs beside Efficient LoFTR, LoFTR and COLMAP's SIFT"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scenes",
        type=Path,
        nargs="*",
        metavar="SCENE",
        help="a directory of images, or images/ beside true poses in sparse/ (default: the demo's scene)",
    )
    parser.add_argument(
        "--count",
        type=parse_positive_int,
        action="append",
        metavar="N",
        help="use the first N images of each scene; may be repeated (default: 12)",
    )
    parser.add_argument(
        "--megapixels",
        type=parse_positive_int,
        nargs="+",
        default=[],
        metavar="N",
        help="also time the images resized to N megapixels",
    )
    parser.add_argument(
        "--tasks", nargs="+", choices=["match", "reconstruct"], default=["match"], help="(default: match)"
    )
    parser.add_argument(
        "--interfaces", nargs="+", choices=["hloc", "python"], default=[], help="also match through these"
    )
    parser.add_argument("--cold", action="store_true", help="also match with empty kernel caches, as a first run does")
    parser.add_argument(
        "--pairing", choices=["exhaustive", "sequential", "retrieval"], help="(default: that of match and reconstruct)"
    )
    parser.add_argument(
        "--neighbours", type=parse_positive_int, default=20, metavar="N", help="pairs per image (default: %(default)s)"
    )
    parser.add_argument("--confs", nargs="+", default=["gamma", "gamma_fast"], metavar="NAME")
    parser.add_argument("--peers", nargs="*", choices=["eloftr", "loftr", "sift"], default=["eloftr", "loftr", "sift"])
    parser.add_argument(
        "--scale",
        type=parse_positive_int,
        nargs="+",
        metavar="PAIRS",
        help="time only tracks and files, on synthetic matches",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the tables as JSON")
    add_matcher_arguments(parser, conf=False)


def run(arguments: Namespace) -> None:
    overrides = get_config_overrides(arguments)
    from gamma_hloc.benchmarks.timing.options import TimingOptions
    from gamma_hloc.benchmarks.timing.runner import time_matchers
    from gamma_hloc.benchmarks.timing.scale import time_scale

    options = TimingOptions(
        scenes=arguments.scenes,
        image_counts=arguments.count or [12],
        megapixels=arguments.megapixels,
        tasks=arguments.tasks,
        interfaces=arguments.interfaces,
        cold=arguments.cold,
        pairing=arguments.pairing,
        neighbor_count=arguments.neighbours,
        confs=list(dict.fromkeys(arguments.confs)),
        baselines=arguments.peers,
        device=arguments.device,
        overrides=overrides,
    )
    tables = {}
    for title, rows in [("pairs", time_scale(arguments.scale))] if arguments.scale else time_matchers(options):
        print(format_table(title, rows), end="\n\n", flush=True)
        tables[title] = rows
        if arguments.output:  # after every table, so that an interrupted run keeps its results
            write_json(arguments.output, tables)
