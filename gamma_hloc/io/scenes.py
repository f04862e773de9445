"""Scene directories: images alone, or `images/` beside an optional COLMAP model in `sparse/`."""

from pathlib import Path
from typing import NamedTuple


class SceneDirectory(NamedTuple):
    name: str
    image_directory: Path
    model_path: Path | None


def find_scene(directory: Path) -> SceneDirectory:
    """A directory that is itself called `images` takes the name of its parent."""
    name = directory.resolve().parent.name if directory.name == "images" else directory.resolve().name
    images, model = directory / "images", directory / "sparse"
    return SceneDirectory(name, images if images.is_dir() else directory, model if model.is_dir() else None)
