"""`gamma-hloc label`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.matcher_options import add_matcher_arguments, create_matcher
from gamma_hloc.cli.pair_options import add_pair_arguments, select_pairs_from_arguments

HELP = "turn directories of images into training pairs"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scenes", type=Path, nargs="+", metavar="SCENE", help="images, or images/ beside a COLMAP model in sparse/"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DATA", help="the training tree to add to")
    parser.add_argument("--pairs-an-image", type=float, default=4, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--two-view", action="store_true", help="confirm each pair by itself, without SfM")
    add_pair_arguments(parser)
    add_matcher_arguments(parser)


def run(arguments: Namespace) -> None:
    from gamma_hloc.io.models import read_model
    from gamma_hloc.io.scenes import find_scene
    from gamma_hloc.pairs.generation import get_image_names
    from gamma_hloc.workflows.label import LABELING_MATCHER_OPTIONS, label_scene, reconstruct_scene

    matcher = create_matcher(arguments, **LABELING_MATCHER_OPTIONS)
    for scene in map(find_scene, arguments.scenes):
        model_path = None if arguments.two_view else scene.model_path
        pairs = select_pairs_from_arguments(arguments, scene.image_directory, model_path)
        model = read_model(model_path) if model_path else None
        if model is None and not arguments.two_view:
            model = reconstruct_scene(create_matcher(arguments), scene.image_directory, pairs)
        max_pairs = max(1, int(arguments.pairs_an_image * len(get_image_names(pairs))))
        pair_count = label_scene(matcher, scene.image_directory, pairs, model, scene.name, arguments.output, max_pairs)
        print(f"{scene.name}: {pair_count} pairs")
