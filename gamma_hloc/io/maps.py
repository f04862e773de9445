"""Finding the images of a map, which is an output directory of `reconstruct`."""

import json
from pathlib import Path
from typing import NamedTuple


class MapPaths(NamedTuple):
    root: Path
    image_directory: Path
    mask_directory: Path | None


def find_map_paths(path: Path) -> MapPaths | None:
    """Return what `metrics.json` records, for an output directory or one of its models; None for another model."""
    path = path.resolve()
    root = path.parent if (path / "cameras.bin").exists() or (path / "cameras.txt").exists() else path
    try:
        metrics = json.loads((root / "metrics.json").read_text("utf-8"))
        candidates = [root / metrics[key] for key in ("relative_image_directory", "image_directory")]
        directories = {entry["directory"] for entry in metrics["models"]}
        first_name = metrics["models"][0]["images"][0]
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None
    if path != root and path.name not in directories:
        return None
    # The relative path holds if the images and the output were moved together.
    image_directory = next((path for path in candidates if (path / first_name).exists()), candidates[1]).resolve()
    masks = metrics.get("mask_directory")
    return MapPaths(root, image_directory, Path(masks) if masks and Path(masks).is_dir() else None)
