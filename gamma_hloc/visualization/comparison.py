"""The page that compares several matchers' reconstructions."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
from matplotlib.figure import Figure

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.io.inlier_counts import read_inlier_counts
from gamma_hloc.utils.tables import get_columns
from gamma_hloc.utils.types import Pair
from gamma_hloc.visualization.html import encode_scene, make_data_url, make_title, write_page
from gamma_hloc.visualization.matches import draw_matches

_MAX_POINTS = 20_000
_MAX_TRACK_LENGTH, _MAX_ERROR_PIXELS = 30, 2  # the last bin of each histogram also counts larger values


def write_comparison_report(
    image_directory: Path, output_directory: Path, rows: Mapping[str, Mapping[str, Any]]
) -> Path:
    completed = {conf: row for conf, row in rows.items() if "error" not in row}
    models = {conf: pycolmap.Reconstruction(output_directory / conf / "sparse") for conf in completed}
    databases = {conf: output_directory / conf / "database.db" for conf in completed}
    pairs = _select_example_pairs(next(iter(databases.values())))
    write_page(
        path := output_directory / "comparison.html",
        "comparison.html",
        title=f"Matchers compared on {make_title(image_directory)}",
        columns=get_columns(completed),
        rows=rows,
        histograms=_draw_histograms(models),
        match_figures={
            conf: [_draw_inliers(image_directory, database, pair) for pair in pairs]
            for conf, database in databases.items()
        },
        scenes=[encode_scene(conf, model, _MAX_POINTS) for conf, model in models.items()],
    )
    return path


def _select_example_pairs(database_path: Path) -> list[Pair]:
    """Return an easy, a median and a hard pair, by inlier count."""
    counts = read_inlier_counts(database_path)
    ranked = sorted(counts, key=lambda pair: -counts[pair])
    return list(dict.fromkeys(ranked[int(quantile * len(ranked))] for quantile in (0.1, 0.5, 0.85) if ranked))


def _read_inliers(database_path: Path, pair: Pair) -> Matches:
    with pycolmap.Database.open(database_path) as database:
        image_ids = [database.read_image_with_name(name).image_id for name in pair]
        if not database.exists_two_view_geometry(*image_ids):
            return Matches.empty()
        inliers = database.read_two_view_geometry(*image_ids).inlier_matches
        xy0, xy1 = (
            coordinates.from_colmap(database.read_keypoints(image_id)[indices, :2])
            for image_id, indices in zip(image_ids, inliers.T, strict=True)
        )
    return Matches.from_points(xy0, xy1, np.ones(len(inliers)))


def _draw_inliers(image_directory: Path, database_path: Path, pair: Pair) -> dict[str, Any]:
    matches, stream = _read_inliers(database_path, pair), io.BytesIO()
    figure = draw_matches(image_directory / pair[0], image_directory / pair[1], matches, height=360)
    figure.save(stream, "JPEG", quality=80)
    return {"pair": pair, "count": len(matches), "url": make_data_url("jpeg", stream.getvalue())}


def _draw_histograms(models: Mapping[str, pycolmap.Reconstruction]) -> str:
    figure, stream = Figure((11, 3.4), layout="constrained"), io.BytesIO()
    length_axes, error_axes = figure.subplots(1, 2)
    max_length = np.clip(max(model.num_reg_images() for model in models.values()), 2, _MAX_TRACK_LENGTH)
    for conf, model in models.items():
        points = list(model.points3D.values())
        lengths = np.minimum([point.track.length() for point in points], _MAX_TRACK_LENGTH)
        length_axes.hist(lengths, np.arange(1.5, max_length + 1), histtype="step", label=conf, linewidth=2)
        errors = np.minimum([point.error for point in points], _MAX_ERROR_PIXELS)
        error_axes.hist(errors, np.linspace(0, _MAX_ERROR_PIXELS, 41), histtype="step", linewidth=2)
    length_axes.set(xlabel="track length (images)", ylabel="points")
    length_axes.xaxis.get_major_locator().set_params(integer=True)
    error_axes.set(xlabel="reprojection error (pixels)", ylabel="points")
    length_axes.legend()
    figure.savefig(stream, format="png", dpi=130)
    return make_data_url("png", stream.getvalue())
