"""Matching the built-in synthetic scene."""

from pathlib import Path
from typing import NamedTuple

from gamma_hloc.datasets.synthetic.demo import render_demo_views, save_views
from gamma_hloc.io import h5
from gamma_hloc.io.files import register_outputs
from gamma_hloc.jobs.job import Job
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.generation import make_exhaustive_pairs
from gamma_hloc.utils.types import Pair
from gamma_hloc.visualization.matches import draw_matches
from gamma_hloc.workflows.match import match_images


class DemoResult(NamedTuple):
    job: Job
    pair: Pair  # the pair in the figure
    match_count: int
    figure_path: Path


def run_demo(output_directory: Path) -> DemoResult:
    """Render the scene, match all its pairs and draw one of them."""
    register_outputs(output_directory, ["images", "features.h5", "matches.h5", "matches.png"])
    image_directory, figure_path = output_directory / "images", output_directory / "matches.png"
    names = save_views(render_demo_views(), image_directory)
    job = Job(
        images=image_directory,
        pairs=make_exhaustive_pairs(names),
        features=output_directory / "features.h5",
        matches=output_directory / "matches.h5",
        overwrite=True,
    )
    match_images(job, Matcher(semantic=False))
    pair = names[0], names[2]
    with h5.open_for_reading(job.matches) as file:
        matches = h5.read_dense_matches(file, pair)
    draw_matches(image_directory / pair[0], image_directory / pair[1], matches, figure_path, height=480)
    return DemoResult(job, pair, len(matches), figure_path)
