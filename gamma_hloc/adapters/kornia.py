"""A module with the interface of `kornia.feature.LoFTR`."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.utils.errors import InputError


class KorniaMatcher(nn.Module):
    """Like LoFTR, it starts on the CPU and moves with `.to`, and keeps image 0's points while refining image 1's.

    Input: `image0` and `image1`, (B, 1 or 3, H, W) in [0, 1]; optionally `mask0` and `mask1`, (B, H, W), 0 on padding.
    Output: `keypoints0` and `keypoints1` (M, 2), `confidence` (M,) and `batch_indexes` (M,).
    """

    def __init__(self, conf: str | MatcherConfig = "gamma", *, own_points: Literal[0, 1] = 0, **options: Any) -> None:
        super().__init__()
        self.matcher, self.own_points = Matcher(conf, device="cpu", **options), own_points
        self.network = self.matcher.network

    def _describe(self, images: Tensor, masks: Tensor | None) -> list[ImageFeatures]:
        if masks is None:
            return [self.matcher.describe(image.permute(1, 2, 0)) for image in images]
        masks = F.interpolate(masks.reshape(len(images), 1, *masks.shape[-2:]).float(), images.shape[-2:])[:, 0] != 0
        return [self.matcher.describe(image.permute(1, 2, 0), mask) for image, mask in zip(images, masks, strict=True)]

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        images0, images1 = data["image0"], data["image1"]
        if images0.ndim != 4 or images1.ndim != 4 or len(images0) != len(images1):
            raise InputError(
                f"expected two (B, C, H, W) batches with equal B, got {tuple(images0.shape)} and {tuple(images1.shape)}"
            )
        pairs = zip(self._describe(images0, data.get("mask0")), self._describe(images1, data.get("mask1")), strict=True)
        pair_matches = [
            self.matcher.match(a, b) if self.own_points else self.matcher.match(b, a).swap_images() for a, b in pairs
        ]
        matches = Matches.concatenate(pair_matches)
        arrays = {
            "keypoints0": matches.xy0,
            "keypoints1": matches.xy1,
            "confidence": matches.confidence,
            "batch_indexes": np.repeat(np.arange(len(pair_matches)), list(map(len, pair_matches))),
        }
        return {name: torch.tensor(array, device=images0.device) for name, array in arrays.items()}
