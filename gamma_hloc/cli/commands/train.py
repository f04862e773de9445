"""`gamma-hloc train`."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

HELP = "train a network; the same command resumes"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a TOML recipe, as in configs/")
    parser.add_argument(
        "--data", type=Path, nargs="+", default=[Path("data/train")], metavar="PATH", help="directories or packed files"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="(default: runs/<config name>)")
    parser.add_argument("--minutes", type=float, default=math.inf, help="save and stop after this long")
    parser.add_argument(
        "--set", action="append", default=[], metavar="OPTION=VALUE", help="change one option, such as data.size=384"
    )
    parser.add_argument("--device", default="auto")


def run(arguments: Namespace) -> None:
    from gamma_hloc.training.config import read_config
    from gamma_hloc.training.trainer import train

    config = read_config(arguments.config, tuple(arguments.set))
    output_directory = arguments.output or Path("runs", arguments.config.stem)
    train(config, arguments.data, output_directory, minutes=arguments.minutes, device=arguments.device)
    print(f"The weights are in {output_directory / 'weights.safetensors'}")
