"""The training images: a directory tree, or the same tree packed into one zip file.

photos/**                     single images
aligned/<scene>/*             frames of one fixed camera
multiview/<scene>/images/*    views of one scene
labels/<scene>.npz            verified matches between those views
"""

import io
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gamma_hloc.io.files import write_atomically
from gamma_hloc.io.images import is_image_name, read_image
from gamma_hloc.io.labels import LABEL_UNITS, SceneLabels, read_labels, write_labels
from gamma_hloc.kernels.neighbors import suppress_by_radius
from gamma_hloc.utils.errors import InputError

LONG_SIDE = 1024
_CACHED_IMAGE_COUNT = 4096
_PACKED_SUPPRESSION_RADIUS = 10  # in 1/1024 of the image's sides


class ImageDataset:
    def __init__(self, roots: Sequence[Path], device: torch.device) -> None:
        """Several roots are merged into one tree."""
        self.root, self.device = " and ".join(map(str, roots)), device
        self._files: dict[str, Path | zipfile.Path] = {}
        for root in roots:
            if root.is_dir():
                self._files |= {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
            elif zipfile.is_zipfile(root):
                archive = zipfile.ZipFile(root)
                self._files |= {name: zipfile.Path(archive, name) for name in archive.namelist()}
            else:
                raise InputError(f"training data {root} is neither a directory nor a packed file")
        self.image_names = sorted(name for name in self._files if is_image_name(name) and "/depth/" not in name)
        self.label_names = sorted(name for name in self._files if name.startswith("labels/") and name.endswith(".npz"))
        self.get_image = lru_cache(maxsize=_CACHED_IMAGE_COUNT)(self._decode)
        if device.type != "cpu":  # an accelerator would otherwise stall on each image's first decoding
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.get_image, self.image_names[:_CACHED_IMAGE_COUNT]))

    def open(self, name: str) -> io.BytesIO:
        if name not in self._files:
            raise InputError(f"training data {self.root} lacks {name}")
        file = io.BytesIO(self._files[name].read_bytes())
        file.name = name
        return file

    def _decode(self, name: str) -> Tensor:
        """Return a uint8 (3, H, W) tensor on the device."""
        return (
            torch.tensor(np.asarray(self._read_thumbnail(name, LONG_SIDE)), device=self.device)
            .permute(2, 0, 1)
            .contiguous()
        )

    def _read_thumbnail(self, name: str, long_side: int) -> Image.Image:
        image = Image.fromarray(read_image(self.open(name), color=True).pixels)
        image.thumbnail((long_side, long_side), Image.Resampling.LANCZOS, reducing_gap=None)
        return image

    def pack(self, path: Path, long_side: int, quality: int) -> None:
        """Write the dataset as one zip file. Labels are relative to the image size, so resizing preserves them."""
        with write_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name in self.image_names:
                with archive.open(name, "w") as file:
                    self._read_thumbnail(name, long_side).save(file, "WEBP", quality=quality)
            for name in self.label_names:
                with archive.open(name, "w") as file:
                    write_labels(file, _subsample_labels(read_labels(self.open(name))))


def _subsample_labels(labels: SceneLabels) -> SceneLabels:
    """Drop the matches within `_PACKED_SUPPRESSION_RADIUS` of another, which add little supervision."""
    scaled = (table[:, :2] / LABEL_UNITS * LONG_SIDE for table in labels.matches)
    masks = (suppress_by_radius(xy, _PACKED_SUPPRESSION_RADIUS) for xy in scaled)
    return labels._replace(matches=[table[keep] for table, keep in zip(labels.matches, masks, strict=True)])


def select_split(names: list[str], held_out: tuple[str, ...], validation: bool) -> list[str]:
    """Return the names under a held-out directory for validation, and the others for training."""
    return [name for name in names if validation != set(held_out).isdisjoint(PurePosixPath(name).with_suffix("").parts)]


def group_by_directory(names: list[str]) -> list[list[str]]:
    directories = defaultdict(list)
    for name in names:
        directories[PurePosixPath(name).parent].append(name)
    return list(directories.values())
