"""`gamma-hloc compare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.camera_options import add_camera_arguments
from gamma_hloc.cli.matcher_options import add_matcher_arguments, get_config_overrides
from gamma_hloc.cli.pair_options import add_pair_arguments, select_pairs_from_arguments
from gamma_hloc.utils.tables import format_table

HELP = "reconstruct with several matchers, and report"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a directory of images")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--confs", nargs="+", default=["gamma", "sift"], metavar="NAME", help="GamMa confs, sift, orb, loftr"
    )
    parser.add_argument("--truth", type=Path, metavar="MODEL", help="true poses")
    add_pair_arguments(parser)
    add_camera_arguments(parser)
    add_matcher_arguments(parser, conf=False)


def run(arguments: Namespace) -> None:
    from gamma_hloc.benchmarks.comparison.runner import ComparisonOptions, compare
    from gamma_hloc.visualization.comparison import write_comparison_report

    options = ComparisonOptions(
        pairs=select_pairs_from_arguments(arguments, arguments.images),
        overrides=get_config_overrides(arguments),
        **{name: getattr(arguments, name) for name in ("images", "output", "mapper", "cameras", "device")},
    )
    rows = compare(options, arguments.confs, arguments.truth)
    print(format_table("conf", {conf: {} if "error" in row else row for conf, row in rows.items()}))
    print(f"The report is {write_comparison_report(arguments.images, arguments.output, rows)}")
