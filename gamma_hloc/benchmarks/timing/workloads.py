"""The image sets that are timed: each scene at each image count and resolution."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from gamma_hloc.benchmarks.timing.options import TimingOptions
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import MAX_PIXELS, list_images, open_image
from gamma_hloc.io.scenes import find_scene
from gamma_hloc.utils.settings import require


@dataclass(frozen=True)
class Workload:
    scene_name: str
    image_directory: Path
    names: tuple[str, ...]
    model_path: Path | None  # true poses
    megapixels: int | None  # None for the images' own resolution

    @property
    def title(self) -> str:
        resolution = f" at {self.megapixels} MP" if self.megapixels else ""
        return f"{self.scene_name}, {len(self.names)} images{resolution}"


def list_workloads(options: TimingOptions) -> list[Workload]:
    """Check every scene before anything is timed. A count beyond a scene's size selects all its images, once."""
    require(min(options.image_counts) >= 2, f"--count must be at least 2, got {min(options.image_counts)}")
    require(
        max(options.megapixels, default=0) * 10**6 < MAX_PIXELS, f"--megapixels must be below {MAX_PIXELS // 10**6}"
    )
    scenes, workloads = [find_scene(path) for path in options.scenes], []
    for path, scene in zip(options.scenes, scenes, strict=True):
        names = tuple(list_images(scene.image_directory))
        require(len(names) >= 2, f"timing needs two images in {scene.image_directory}, which has {len(names)}")
        name = scene.name if sum(other.name == scene.name for other in scenes) == 1 else str(path)
        workloads += [
            Workload(name, scene.image_directory, names[:count], scene.model_path, megapixels)
            for count, megapixels in itertools.product(options.image_counts, [None, *options.megapixels])
        ]
    return list(dict.fromkeys(workloads))


def _write_resized(source: Path, target: Path, megapixels: int) -> None:
    """Keep the file format and the EXIF tags, which give the orientation and the focal length."""
    with open_image(source) as image:
        size = ImageSize(*image.size).scaled((megapixels * 10**6 / (image.width * image.height)) ** 0.5)
        file_format = "JPEG" if image.format == "MPO" else image.format
        image.resize(size, Image.Resampling.LANCZOS).save(target, file_format, quality=95, exif=image.getexif())


@contextmanager
def stage_images(workload: Workload) -> Iterator[Workload]:
    """Yield the workload in a temporary directory that contains its images only, as the commands expect."""
    with tempfile.TemporaryDirectory() as directory:
        for name in workload.names:
            source, target = workload.image_directory / name, Path(directory, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if workload.megapixels:
                _write_resized(source, target, workload.megapixels)
            else:
                shutil.copyfile(source, target)
        yield replace(workload, image_directory=Path(directory))
