"""What became of each image in a reconstruction or a localization, for its page, its JSON file and the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
from tqdm import tqdm

from gamma_hloc.io.inlier_counts import read_inlier_counts
from gamma_hloc.io.models import get_poses
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.pairs.generation import sort_naturally
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.workers import map_in_threads
from gamma_hloc.visualization.html import encode_scene, make_title
from gamma_hloc.visualization.report import ImageRow, write_report
from gamma_hloc.visualization.thumbnails import Thumbnail, make_thumbnail
from gamma_hloc.workflows.indexing import CACHE_DIRECTORY_NAME

_MAX_POINTS, _MIN_MODEL_POINTS = 100_000, 2000  # in all of a page's scenes, and in each
_BLURRED_EDGE_WIDTH = 1.5
_MAX_PRINTED_FAILURES = 200
_SUMMARY_LABELS = {
    "images": "images",
    "registered": "registered",
    "points": "points",
    "mtl": "mean track length",
    "mre": "mean reprojection error, px",
    "mopi": "observations per image",
}
_COLUMN_LABELS = {
    "model": "model",
    "verified_pairs": "verified pairs",
    "inliers": "inliers",
    "points": "3-D points",
    "mre": "reprojection error, px",
    "error_m": "position error, m",
    "error_deg": "rotation error, °",
    "blur": "blur, px",
}


def report_reconstruction(
    image_directory: Path,
    output_directory: Path,
    models: Mapping[str, pycolmap.Reconstruction],
    metrics: Mapping[str, Any],
    error: str | None = None,
) -> dict[str, Any]:
    """Write `report.html`, and return `failed` and `image_status` for `metrics.json`.

    `models` are by directory name, the main one first; there may be none. `metrics["unregistered"]` has the reason of
    every image that is not in the main model.
    """
    inlier_counts = read_inlier_counts(output_directory / "database.db")
    pair_counts, total_inliers = Counter[str](), Counter[str]()
    for pair, count in inlier_counts.items():
        pair_counts.update(pair)
        total_inliers.update(dict.fromkeys(pair, count))
    reasons, records = metrics["unregistered"], dict[str, dict[str, Any]]()
    for directory, model in models.items():
        images = {image.name: image for image in model.images.values() if image.has_pose}
        for name in sort_naturally(images.keys() - records.keys()):
            status = "in another model" if name in reasons else "registered"
            records[name] = {"status": status, "model": directory, "points": images[name].num_points3D}
    for name in sort_naturally({*reasons, *pair_counts} - records.keys()):
        records[name] = {"status": "not registered", "model": None, "points": 0}
    for name, record in records.items():
        reason = None if record["status"] == "registered" else reasons.get(name, "not in the model")
        record.update(reason=reason, verified_pairs=pair_counts[name], inliers=total_inliers[name])
    total_points = max(1, sum(model.num_points3D() for model in models.values()))
    write_report(
        output_directory / "report.html",
        title=f"Reconstruction of {make_title(image_directory)}",
        summary=_summarize_model(metrics) | {"verified pairs": len(inlier_counts), "models": len(models)},
        rows=_make_rows(image_directory, output_directory, records),
        scenes=[
            encode_scene(directory, model, max(_MIN_MODEL_POINTS, _MAX_POINTS * model.num_points3D() // total_points))
            for directory, model in (models or {"no model": pycolmap.Reconstruction()}).items()
        ],
        inlier_counts=inlier_counts,
        error=error,
    )
    return {"failed": sorted(name for name, record in records.items() if record["reason"]), "image_status": records}


def report_localization(
    image_directory: Path,
    output_directory: Path,
    model: pycolmap.Reconstruction,
    poses: Mapping[str, pycolmap.Rigid3d],
    summary: Mapping[str, Any],
) -> None:
    """Write `localization.html`, and add `status` and `blur` to the records in `summary["queries"]`."""
    records = summary["queries"]
    for name, record in records.items():
        record["status"] = "localised" if name in poses else "failed"
    # A query may have the name of a map image in another directory, and the page identifies images by name.
    labels = {name: f"{name} (map)" if name in records else name for name in sort_naturally(get_poses(model))}
    scene = encode_scene("map", model, _MAX_POINTS, poses)
    for camera in scene["cameras"]:
        camera["name"] = camera["name"] if camera["is_query"] else labels[camera["name"]]
    write_report(
        output_directory / "localization.html",
        title=f"Localisation of {make_title(image_directory)}",
        summary={
            "queries": len(records),
            "localised": len(poses),
            **{f"% within {threshold}": recall for threshold, recall in summary.get("recall", {}).items()},
            "map images": len(labels),
            "map points": model.num_points3D(),
        },
        rows=_make_rows(image_directory, output_directory, records),
        scenes=[scene],
        inlier_counts={
            (name, labels[reference]): count
            for name, record in records.items()
            for reference, count in record["references"].items()
            if count
        },
        map_names=list(labels.values()),
    )


def format_failures(prefix: str, reasons: Mapping[str, str]) -> str:
    """Return a line for each image. Control characters are escaped, so that a name cannot act on the terminal."""
    lines = [f"{prefix}: {name} ({reason})" for name, reason in reasons.items()]
    if len(lines) > _MAX_PRINTED_FAILURES:
        lines[_MAX_PRINTED_FAILURES:] = [f"{prefix}: {len(lines) - _MAX_PRINTED_FAILURES} more, listed in the report"]
    return "".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) + "\n" for line in lines)


def _summarize_model(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {label: metrics[key] for key, label in _SUMMARY_LABELS.items() if key in metrics}


def _make_rows(image_directory: Path, output_directory: Path, records: Mapping[str, dict[str, Any]]) -> list[ImageRow]:
    """Return the table's rows, after adding `blur` to each record and to the reason of a blurred image's failure."""
    thumbnails, rows = _load_thumbnails(image_directory, output_directory, list(records)), []
    for name, record in records.items():
        thumbnail = thumbnails.get(name)
        record["blur"] = thumbnail and round(thumbnail.edge_width, 2)
        if record["reason"] and not record.get("model") and (record["blur"] or 0) > _BLURRED_EDGE_WIDTH:
            record["reason"] = f"blurred; {record['reason']}"
        values = {label: record[key] for key, label in _COLUMN_LABELS.items() if key in record}
        webp = thumbnail.webp if thumbnail else None
        rows.append(
            ImageRow(name=name, status=record["status"], reason=record["reason"], values=values, thumbnail=webp)
        )
    return rows


def _load_thumbnails(image_directory: Path, output_directory: Path, names: Sequence[str]) -> dict[str, Thumbnail]:
    """Return the cached or new thumbnail of each image that can be decoded."""

    def try_thumbnail(name: str) -> Thumbnail | None:
        try:
            return make_thumbnail(image_directory / name)
        except InputError:
            return None

    stats = {name: (image_directory / name).stat() for name in names if (image_directory / name).is_file()}
    keys = {name: compute_digest(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    with Journal(output_directory / CACHE_DIRECTORY_NAME / "thumbnails") as journal:
        missing = [name for name, key in keys.items() if journal.get_length(key) is None]
        for name, thumbnail in tqdm(
            map_in_threads(try_thumbnail, missing), "Thumbnails", len(missing), unit="image", delay=2
        ):
            if thumbnail:
                journal.put(keys[name], [np.frombuffer(thumbnail.webp, np.uint8), np.array(thumbnail.edge_width)])
        entries = {name: journal.get(key) for name, key in keys.items()}
    return {name: Thumbnail(arrays[0].tobytes(), float(arrays[1])) for name, arrays in entries.items() if arrays}
