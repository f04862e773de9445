"""The arguments that configure the matcher."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from gamma_hloc.confs import CONFS, get_conf
from gamma_hloc.utils.settings import parse_assignment, update_config

if TYPE_CHECKING:
    from gamma_hloc.matching.matcher import Matcher


def add_matcher_arguments(parser: ArgumentParser, *, conf: bool = True) -> None:
    group = parser.add_argument_group("matcher")
    if conf:
        group.add_argument("--conf", default="gamma", metavar="NAME", help=f"{', '.join(CONFS)} (default: %(default)s)")
    group.add_argument("--weights", metavar="FILE", help="a weights file, or hf://owner/repository[/file]")
    group.add_argument(
        "--set", action="append", default=[], metavar="OPTION=VALUE", help="change one option, such as size=1024"
    )
    group.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ... (default: CUDA if there is any)")


def get_config_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the validated `MatcherConfig` fields that `--set` and `--weights` override."""
    overrides = {name: value for line in arguments.set for name, value in parse_assignment(line).items()}
    overrides |= {"weights": arguments.weights} if arguments.weights is not None else {}
    update_config(get_conf(getattr(arguments, "conf", "gamma")), overrides)
    return overrides


def create_matcher(arguments: Namespace, **options: Any) -> "Matcher":
    """Validate the configuration before importing torch, so that a misspelled option fails immediately."""
    config = update_config(get_conf(arguments.conf), get_config_overrides(arguments))
    from gamma_hloc.matching.matcher import Matcher

    return Matcher(config, device=arguments.device, **options)
