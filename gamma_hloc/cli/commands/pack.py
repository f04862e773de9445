"""`gamma-hloc pack`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.argument_types import parse_positive_int

HELP = "pack training data into one small file"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--long-side", type=parse_positive_int, default=640, metavar="PIXELS", help="(default: %(default)s)"
    )
    parser.add_argument("--quality", type=parse_positive_int, default=45, help="of WebP (default: %(default)s)")


def run(arguments: Namespace) -> None:
    import torch

    from gamma_hloc.datasets.image_dataset import ImageDataset

    ImageDataset(arguments.data, torch.device("cpu")).pack(arguments.output, arguments.long_side, arguments.quality)
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e6:.1f} MB")
