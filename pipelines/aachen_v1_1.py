"""Aachen Day-Night v1.1: from the dataset's directory to the file for visuallocalization.net.

    python pipelines/aachen_v1_1.py --dataset datasets/aachen_v1.1 --outputs outputs/aachen_v1.1

The same command resumes after an interruption. docs/localisation.md describes the steps.
"""

import argparse
import json
import shutil
from pathlib import Path

from gamma_hloc import cli
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.process import run_command

PAPER_MTL = 5.16
IMAGE_DIRECTORIES = "images_upright", "images/images_upright"  # hloc's layout, and the download's
MAX_REFERENCES = 50  # as in hloc's pipeline
RESULTS_NAME = "Aachen-v1.1_hloc_gamma.txt"


def run_pipeline(arguments: argparse.Namespace, localize_arguments: list[str]) -> None:
    dataset, outputs = arguments.dataset, arguments.outputs
    image_directory = next((dataset / name for name in IMAGE_DIRECTORIES if (dataset / name).is_dir()), None)
    model_directory = dataset / "3D-models/aachen_v_1_1"
    query_lists = sorted((dataset / "queries").glob("*_time_queries_with_intrinsics.txt"))
    if not (image_directory and model_directory.is_dir() and query_lists):
        raise InputError(
            f"{dataset} lacks {' or '.join(IMAGE_DIRECTORIES)}, 3D-models/{model_directory.name}, "
            "or queries/*_time_queries_with_intrinsics.txt"
        )
    pairs_paths = [path for path in (arguments.db_pairs, arguments.query_pairs) if path]
    command = [
        *("localize", image_directory, "--model", model_directory, "--queries", *query_lists, "--output", outputs),
        *("--conf", arguments.conf, "--neighbours", MAX_REFERENCES),
        *(("--pairs", *pairs_paths) if pairs_paths else ()),
    ]
    cli.execute([*map(str, command), *localize_arguments])
    shutil.copyfile(outputs / "poses.txt", outputs / RESULTS_NAME)
    metrics = json.loads((outputs / "localization.json").read_text())["map"]
    print(
        f"mtl {metrics['mtl']:.2f} (GamMa's paper: {PAPER_MTL}), mre {metrics['mre']:.2f}, mopi {metrics['mopi']:.0f}"
    )
    print(f"Upload {outputs / RESULTS_NAME} to visuallocalization.net")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to gamma-hloc localize.",
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--dataset", type=Path, default=Path("datasets/aachen_v1.1"))
    parser.add_argument("--outputs", type=Path, default=Path("outputs/aachen_v1.1"))
    parser.add_argument("--db-pairs", type=Path, help="hloc's pairs-db-covis20.txt (default: computed from the model)")
    parser.add_argument(
        "--query-pairs", type=Path, help="hloc's pairs-query-netvlad50.txt (default: built-in retrieval)"
    )
    parser.add_argument("--conf", default="gamma_aachen")
    arguments, localize_arguments = parser.parse_known_args()
    return run_command(lambda: run_pipeline(arguments, localize_arguments))


if __name__ == "__main__":
    raise SystemExit(main())
