"""The arguments that select image pairs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.matcher_options import get_config_overrides
from gamma_hloc.utils.types import Pair

if TYPE_CHECKING:
    from gamma_hloc.workflows.pair_selection import PairSelectionOptions

# Retrieval prefers the pairs that are easy for our matcher, which would bias a comparison or a training set.
_MAX_EXHAUSTIVE_IMAGES_WITHOUT_JOB = 200


def add_pair_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("pairs")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--pairs", type=Path, metavar="FILE", help="two image names a line")
    choice.add_argument(
        "--pairing",
        choices=["exhaustive", "sequential", "covisibility", "retrieval"],
        help="(default: exhaustive for a small set, otherwise retrieval)",
    )
    group.add_argument(
        "--neighbours", type=parse_positive_int, default=20, metavar="N", help="pairs per image (default: %(default)s)"
    )
    group.add_argument(
        "--covisible-in", type=Path, metavar="MODEL", help="the COLMAP model for pairing by covisibility"
    )


def create_pair_options(arguments: Namespace, **options: Any) -> "PairSelectionOptions":
    from gamma_hloc.workflows.pair_selection import PairSelectionOptions

    return PairSelectionOptions(
        pairs_path=arguments.pairs,
        pairing=arguments.pairing,
        neighbor_count=arguments.neighbours,
        covisible_in=arguments.covisible_in,
        **options,
    )


def select_pairs_from_arguments(
    arguments: Namespace, image_directory: Path, model_path: Path | None = None
) -> list[Pair]:
    """Select pairs without matching any, for the commands that have no matching job of their own."""
    overrides = get_config_overrides(arguments)
    from gamma_hloc.io.models import read_model
    from gamma_hloc.jobs.job import Job
    from gamma_hloc.matching.matcher import Matcher
    from gamma_hloc.workflows.pair_selection import select_pairs

    output = arguments.output
    job = Job(images=image_directory, pairs=(), features=output / "features.h5", matches=output / "matches.h5")
    matcher = Matcher("gamma_fast", device=arguments.device, weights=overrides.get("weights", ""))
    options = create_pair_options(
        arguments, second_round=False, max_exhaustive_images=_MAX_EXHAUSTIVE_IMAGES_WITHOUT_JOB
    )
    return select_pairs(job, matcher, options, read_model(model_path) if model_path else None)
