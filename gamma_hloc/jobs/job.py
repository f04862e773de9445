"""A job: what to match and where to write it, validated before the matching starts."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io import h5
from gamma_hloc.io.images import read_image_size
from gamma_hloc.utils.digests import compute_digest, compute_file_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)
MAX_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class Job:
    images: Path
    pairs: Sequence[Pair]
    features: Path
    matches: Path
    references: Sequence[Path] = ()  # feature files whose keypoints are frozen
    max_kps: int | None = 8192  # None leaves the points of queries unquantized
    overwrite: bool = False
    masks: Path | None = None
    allow_missing_masks: bool = False
    cache_mb: int = 300  # for each process
    workers: int = 0  # pairs that are matched at a time; 0 is one a core
    shard_index: int = 0
    shard_count: int = 1

    def __post_init__(self) -> None:
        require(self.max_kps is None or self.max_kps > 0, f"max_kps must be positive, got {self.max_kps}")
        require(self.cache_mb > 0, f"cache_mb must be positive, got {self.cache_mb}")
        require(0 <= self.workers <= MAX_WORKERS, f"workers must be from 0 to {MAX_WORKERS}, got {self.workers}")
        require(
            0 <= self.shard_index < self.shard_count,
            f"expected 0 <= RANK < WORLD_SIZE, got RANK={self.shard_index} and WORLD_SIZE={self.shard_count}",
        )
        require(self.masks is None or self.masks.is_dir(), f"mask directory {self.masks} does not exist")
        require(self.features.resolve() != self.matches.resolve(), f"features and matches cannot share {self.matches}")
        for path in self.references:
            require(path.is_file(), f"reference features {path} do not exist")

    @property
    def journal_directory(self) -> Path:
        return self.matches.with_name(f"{self.matches.name}.unfinished")

    @property
    def cache_bytes(self) -> int:
        return self.cache_mb * 2**20


def read_shard_from_environment() -> tuple[int, int]:
    """Return `shard_index` and `shard_count` from torchrun's variables RANK and WORLD_SIZE."""
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    try:
        shard_index, shard_count = int(rank or 0), int(world_size or 1)
    except ValueError as error:
        raise InputError(f"RANK and WORLD_SIZE must be integers, got {rank!r} and {world_size!r}") from error
    require(bool(rank) or shard_count <= 1, f"WORLD_SIZE is {shard_count}, but RANK is not set")
    return shard_index, shard_count


@dataclass(frozen=True)
class ImageFile:
    path: Path
    mask: Path | None
    size: ImageSize
    input_digest: str  # of the image and its mask


def find_mask(mask_directory: Path | None, name: str) -> Path | None:
    """Follow COLMAP's convention: the mask of `a/b.jpg` is `a/b.jpg.png`, or else `a/b.png`."""
    if mask_directory is None:
        return None
    return next(
        filter(Path.is_file, (mask_directory / f"{name}.png", (mask_directory / name).with_suffix(".png"))), None
    )


def _check_names(job: Job, names: Sequence[str]) -> None:
    names_by_group: dict[str, str] = {}
    for name in names:
        require(name == name.encode(errors="replace").decode(), f"the name {name!a} is not valid UTF-8")
        require(
            ".." not in name.split("/") and name[0] != "/",
            f"image {name} must be named by its path inside {job.images}",
        )
        other = names_by_group.setdefault(h5.get_group_name([name]), name)
        require(other == name, f"{other} and {name} would share one group in hloc's match file; rename one")


def _inspect_image(path: Path, mask: Path | None) -> ImageFile:
    size = read_image_size(path)
    require(
        mask is None or read_image_size(mask) == size,
        f"mask {mask} does not have its image's size, {size.width} x {size.height}",
    )
    return ImageFile(path, mask, size, compute_digest(compute_file_digest(path), mask and compute_file_digest(mask)))


def inspect_images(job: Job, names: Sequence[str]) -> dict[str, ImageFile]:
    """Refuse what would stop the job later: unreadable headers, wrong or missing masks, and names that collide."""
    _check_names(job, names)
    masks = {name: find_mask(job.masks, name) for name in names}
    if job.masks and (missing := [name for name in names if not masks[name]]):
        require(
            job.allow_missing_masks,
            f"{job.masks} has no mask for {len(missing)} of {len(names)} images: {summarize_errors(missing)}. Add "
            f"{missing[0]}.png and so on, or match those images whole with --allow-missing-masks",
        )
        logger.info("%d images have no mask and are matched whole, such as %s", len(missing), missing[0])
    files, errors = {}, []
    for name in names:
        try:
            files[name] = _inspect_image(job.images / name, masks[name])
        except InputError as error:
            errors.append(str(error))
    require(not errors, summarize_errors(errors))
    return files


def summarize_errors(errors: Sequence[str], max_count: int = 10) -> str:
    return "; ".join(errors[:max_count]) + (f"; and {len(errors) - max_count} more" if len(errors) > max_count else "")
