"""Pairs from MegaDepth in LoFTR's layout: `index/scene_info_0.1_0.7/*.npz`, and images and depths under `train/`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.datasets.sources.base import (
    PairMetadata,
    Rng,
    TrainingPairs,
    choose_random,
    make_pixel_grid,
    render_views,
    warp_grid,
)
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.projective import PinholeCamera, sample_image, transfer_by_depth
from gamma_hloc.io.images import read_image
from gamma_hloc.io.megadepth import read_scene_info
from gamma_hloc.network.config import FINE_STRIDE
from gamma_hloc.utils.errors import InputError

TEST_SCENES = ("0015", "0022")  # MegaDepth-1500's


class MegaDepthSource:
    def __init__(self, root: Path, size: int, device: torch.device) -> None:
        self.root, self.size, self.device = root / "train", size, device
        scenes = sorted((root / "index/scene_info_0.1_0.7").glob("*.npz"))
        list_path = root / "index/trainvaltest_list/train_list.txt"
        listed_scenes = set(list_path.read_text().split()) if list_path.exists() else {path.stem for path in scenes}
        self.scenes = [path for path in scenes if path.stem in listed_scenes and not path.name.startswith(TEST_SCENES)]
        if not self.scenes:
            raise InputError(f"data.megadepth: {root} has no training scene in index/scene_info_0.1_0.7")

    def _load_view(self, scene: dict[str, Any], index: int) -> tuple[Tensor, Tensor, PinholeCamera]:
        """Return the image, resized to the training size and padded to a square, with its depth and camera."""
        import h5py

        decoded = read_image(self.root / scene["image_paths"][index], color=True)
        pixels, size = decoded.pixels, decoded.size
        with h5py.File(self.root / scene["depth_paths"][index]) as file:
            depth = torch.tensor(file["depth"][()], dtype=torch.float32, device=self.device)
        resize_matrix = coordinates.make_resize_matrix(size, size.scaled(self.size / max(size)))
        view, xy = np.linalg.inv(resize_matrix)[None], make_pixel_grid(self.size, self.device)
        image = render_views([torch.tensor(pixels, device=self.device).permute(2, 0, 1)], view, xy, "zeros")[0]
        intrinsics = coordinates.intrinsics_from_colmap(scene["intrinsics"][index].reshape(3, 3))
        pose = torch.tensor(scene["poses"][index], dtype=torch.float64)
        return (
            image,
            sample_image(depth[None], warp_grid(view, xy)[0], "nearest", "zeros")[0],
            PinholeCamera(torch.tensor(resize_matrix @ intrinsics), pose[:3, :3], pose[:3, 3]),
        )

    def __call__(self, rng: Rng, count: int) -> TrainingPairs:
        return TrainingPairs.concatenate([self._sample_pair(rng) for _ in range(count)])

    def _sample_pair(self, rng: Rng) -> TrainingPairs:
        scene = read_scene_info(choose_random(rng, self.scenes))
        indices = rng.permutation(choose_random(rng, scene["pair_infos"])[0])
        (image0, depth0, camera0), (image1, depth1, camera1) = (self._load_view(scene, index) for index in indices)
        xy0 = make_pixel_grid(self.size, self.device, FINE_STRIDE)
        flow = transfer_by_depth(xy0, depth0[::FINE_STRIDE, ::FINE_STRIDE], camera0, camera1, depth1)
        return TrainingPairs(
            image0, image1, flow[None], [PairMetadata(has_real_lighting=True, cameras=(camera0, camera1))]
        )
