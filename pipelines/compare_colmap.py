"""The COLMAP comparison (mtl, mre, mopi) over several scenes, with one table for all.

    python pipelines/compare_colmap.py SCENE [SCENE ...] --outputs outputs/comparison --confs gamma sift

A scene is a directory of images, or a directory with `images/` and, if true poses are known, `sparse/`.
"""

import argparse
import json
from pathlib import Path

from gamma_hloc import cli
from gamma_hloc.io.files import write_json
from gamma_hloc.io.scenes import find_scene
from gamma_hloc.utils.process import run_command
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.tables import format_table


def compare_scenes(scene_paths: list[Path], outputs: Path, extra_arguments: list[str]) -> None:
    scenes = [find_scene(path) for path in scene_paths]
    require(
        len({scene.name for scene in scenes}) == len(scenes), "two scenes have the same name, and would share an output"
    )
    rows = {}
    for name, image_directory, model_path in scenes:
        truth = ["--truth", str(model_path)] if model_path else []
        cli.execute(["compare", str(image_directory), "--output", str(outputs / name), *truth, *extra_arguments])
        for conf, row in json.loads((outputs / name / "comparison.json").read_text()).items():
            rows[f"{name} {conf}"] = {} if "error" in row else row
    write_json(outputs / "summary.json", rows)
    print(format_table("scene and conf", rows))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to gamma-hloc compare.",
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("scenes", type=Path, nargs="+", metavar="SCENE")
    parser.add_argument("--outputs", "--output", type=Path, default=Path("outputs/comparison"))
    parser.add_argument("--confs", nargs="+", default=["gamma", "sift"])
    arguments, extra_arguments = parser.parse_known_args()
    return run_command(
        lambda: compare_scenes(arguments.scenes, arguments.outputs, ["--confs", *arguments.confs, *extra_arguments])
    )


if __name__ == "__main__":
    raise SystemExit(main())
