"""The `gamma-hloc` command."""

from collections.abc import Sequence

from gamma_hloc.cli.parser import COMMANDS, build_parser
from gamma_hloc.utils.process import run_command


def execute(argv: Sequence[str] | None) -> None:
    """Run a command and propagate its exceptions, for scripts that chain commands."""
    arguments = build_parser().parse_args(argv)
    COMMANDS[arguments.command].run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: execute(argv))
