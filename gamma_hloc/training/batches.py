"""Batches that mix the pair sources. A batch depends on its seed only, so a resumed run sees the same data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.datasets.image_dataset import ImageDataset, group_by_directory, select_split
from gamma_hloc.datasets.photometric import augment_photometric
from gamma_hloc.datasets.sources.base import PairMetadata, PairSource, Rng, TrainingPairs
from gamma_hloc.datasets.sources.megadepth import MegaDepthSource
from gamma_hloc.datasets.sources.multiview import MultiviewSource
from gamma_hloc.datasets.sources.rooms import RoomSource
from gamma_hloc.datasets.sources.warps import FixedCameraSource, WarpSource
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.projective import compute_essential_matrix, is_inside_image
from gamma_hloc.training.config import DataConfig
from gamma_hloc.utils.devices import upload_tensor
from gamma_hloc.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Batch:
    images: Tensor  # (2B, C, S, S): all images 0, then all images 1
    flow: Tensor  # (B, S/2, S/2, 2)
    exact: Tensor  # (B,)
    inverse_intrinsics: Tensor  # (B, 2, 3, 3), from pixels to normalized camera coordinates
    essential: Tensor  # (B, 3, 3), zero for a pair without cameras


def create_sources(dataset: ImageDataset, config: DataConfig, validation: bool) -> dict[str, PairSource]:
    """Create the sources that have a weight in the mix. Validation omits those without held-out data."""
    names = select_split(dataset.image_names, config.held_out, validation)
    scenes = [scene for scene in group_by_directory(names) if scene[0].startswith("aligned/") and len(scene) > 1]
    labels = select_split(dataset.label_names, config.held_out, validation)
    warps = WarpSource(dataset, group_by_directory(names), config.size)
    sources: dict[str, PairSource] = {}
    for name in (name for name, weight in vars(config.mix).items() if weight):
        if name in ("warps", "rooms") and names:
            sources[name] = warps if name == "warps" else RoomSource(warps)
        elif name == "aligned" and scenes:
            sources[name] = FixedCameraSource(dataset, scenes, config.size)
        elif name == "multiview" and labels:
            sources[name] = MultiviewSource(dataset, labels, config.size)
        elif name == "megadepth" and not validation:
            sources[name] = MegaDepthSource(Path(config.megadepth), config.size, dataset.device)
        elif not validation:
            raise InputError(f"training data {dataset.root} contains no data for the source {name!r}")
    if not (sources or validation):
        raise InputError("data.mix gives no source a positive weight")
    return sources


def sample_batch(rng: Rng, sources: dict[str, PairSource], config: DataConfig, batch_size: int, color: bool) -> Batch:
    weights = np.array([getattr(config.mix, name) for name in sources])
    counts = rng.multinomial(batch_size, weights / weights.sum()).tolist()
    pairs = TrainingPairs.concatenate(
        [
            source(rng, source_count)
            for source, source_count in zip(sources.values(), counts, strict=True)
            if source_count
        ]
    )
    strengths = rng.uniform(0.5, 1, batch_size) * [
        0.7 if metadata.has_real_lighting else 1 for metadata in pairs.metadata
    ]
    images = augment_photometric(rng, torch.cat([pairs.images0, pairs.images1]), np.tile(strengths, 2), color)
    flow = pairs.flow.where(is_inside_image(pairs.flow, width=config.size, height=config.size)[..., None], torch.nan)
    exact = upload_tensor([metadata.exact for metadata in pairs.metadata], flow.device).bool()
    matrices = upload_tensor(
        np.array([_get_camera_matrices(metadata, config.size) for metadata in pairs.metadata]), flow.device
    )
    return Batch(images, flow, exact, matrices[:, :2], matrices[:, 2])


def _get_camera_matrices(metadata: PairMetadata, size: int) -> list[np.ndarray]:
    """Return the two inverse intrinsic matrices and the essential matrix."""
    if metadata.cameras is None:  # a typical focal length gives the errors their usual scale
        return [coordinates.make_scaling_matrix(1 / (1.5 * size))] * 2 + [np.zeros((3, 3))]
    return [
        *(camera.intrinsics.inverse().numpy() for camera in metadata.cameras),
        compute_essential_matrix(*metadata.cameras).numpy(),
    ]
