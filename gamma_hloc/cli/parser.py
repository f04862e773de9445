"""The top-level argument parser. It imports nothing heavy, so that `--help` is immediate."""

from argparse import ArgumentParser
from typing import Any, NoReturn

from gamma_hloc import __version__
from gamma_hloc.cli.commands import bench, compare, demo, evaluate, label, localize, match, pack, reconstruct, train

COMMANDS = {
    "match": match,
    "reconstruct": reconstruct,
    "localize": localize,
    "compare": compare,
    "demo": demo,
    "train": train,
    "label": label,
    "pack": pack,
    "evaluate": evaluate,
    "bench": bench,
}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="gamma-hloc", description="GamMa, a light semi-dense image matcher for hloc and COLMAP.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        description = f"{command.HELP[0].upper()}{command.HELP[1:]}."
        command.add_arguments(subparsers.add_parser(name, help=command.HELP, description=description))
    return parser
