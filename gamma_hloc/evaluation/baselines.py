"""Baseline matchers with the interface of `Matcher`: `config.size`, `describe` and `match`."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.preprocessing import ImageLike, load_image
from gamma_hloc.utils.errors import InputError

BASELINES = "sift", "orb", "loftr"
_MAX_KEYPOINTS = 8192
_SPARSE_SIZE, _LOFTR_SIZE = 1024, 832
_NORMS_AND_MAX_RATIOS = {"sift": (cv2.NORM_L2, 0.85), "orb": (cv2.NORM_HAMMING, 0.75)}


@dataclass(frozen=True)
class BaselineConfig:
    size: int  # images with a longer side are downscaled to it


def _load_gray(image: ImageLike, max_long_side: int, multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Upright (H, W) uint8 pixels, and the transform from them to stored pixels."""
    loaded = load_image(image)
    size = loaded.size.scaled(min(1, max_long_side / max(loaded.size)), multiple, min_side=multiple)
    to_image = coordinates.make_resize_matrix(size, loaded.size)
    return loaded.warp(to_image, size), loaded.to_stored @ to_image


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    stored_points: np.ndarray
    descriptors: np.ndarray


class SparseMatcher:
    """OpenCV's RootSIFT or ORB: mutual nearest neighbors that pass the ratio test."""

    def __init__(self, name: str, size: int | None = None) -> None:
        self.name, self.config = name, BaselineConfig(size or _SPARSE_SIZE)

    def describe(self, image: ImageLike) -> SparseFeatures:
        pixels, to_stored = _load_gray(image, self.config.size)
        detector = (
            cv2.SIFT.create(_MAX_KEYPOINTS, contrastThreshold=0.02, enable_precise_upscale=True)
            if self.name == "sift"
            else cv2.ORB.create(_MAX_KEYPOINTS)
        )
        keypoints, descriptors = detector.detectAndCompute(pixels, None)
        if not keypoints:
            return SparseFeatures(np.zeros((0, 2), np.float32), np.zeros((0, 1)))
        if self.name == "sift":
            descriptors = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1e-6))
        xy = np.array([keypoint.pt for keypoint in keypoints])
        return SparseFeatures(coordinates.transform_points(to_stored, xy), descriptors)

    def match_indices(self, image0: SparseFeatures, image1: SparseFeatures) -> tuple[np.ndarray, np.ndarray]:
        """(M, 2) keypoint indices, and one minus the distance ratio of each match."""
        if min(len(image0.descriptors), len(image1.descriptors)) < 2:
            return np.zeros((0, 2), int), np.zeros(0)
        norm, max_ratio = _NORMS_AND_MAX_RATIOS[self.name]
        matcher = cv2.BFMatcher(norm)
        candidates = [
            (best.queryIdx, best.trainIdx, best.distance / second.distance)
            for best, second in matcher.knnMatch(image0.descriptors, image1.descriptors, k=2)
            if best.distance < max_ratio * second.distance
        ]
        if not candidates:
            return np.zeros((0, 2), int), np.zeros(0)
        indices0, indices1, ratios = map(np.array, zip(*candidates, strict=True))
        backward = matcher.match(image1.descriptors[indices1], image0.descriptors)
        is_mutual = indices0 == [match.trainIdx for match in backward]
        return np.column_stack([indices0, indices1])[is_mutual], 1 - ratios[is_mutual]

    def match(self, image0: SparseFeatures, image1: SparseFeatures) -> Matches:
        indices, confidence = self.match_indices(image0, image1)
        xy0, xy1 = image0.stored_points[indices[:, 0]], image1.stored_points[indices[:, 1]]
        return Matches.from_points(xy0, xy1, confidence).sort_by_confidence()


@dataclass(frozen=True, eq=False)
class LoftrInput:
    pixels: np.ndarray
    to_stored: np.ndarray
    stored_points: None = None


class LoftrMatcher:
    """kornia's LoFTR, with the outdoor weights that kornia downloads."""

    def __init__(self, device: str = "auto", size: int | None = None) -> None:
        from kornia.feature import LoFTR

        from gamma_hloc.utils.devices import choose_device

        self.device, self.config = choose_device(device), BaselineConfig(size or _LOFTR_SIZE)
        try:
            self.network: Any = LoFTR("outdoor").to(self.device).eval()
        except Exception as error:  # kornia propagates any exception of its downloader
            raise InputError(f"cannot download LoFTR's weights: {str(error).strip().splitlines()[0]}") from error

    def describe(self, image: ImageLike) -> LoftrInput:
        return LoftrInput(*_load_gray(image, self.config.size, multiple=8))

    def match(self, image0: LoftrInput, image1: LoftrInput) -> Matches:
        import torch

        inputs = [torch.tensor(image.pixels, device=self.device)[None, None] / 255 for image in (image0, image1)]
        with torch.inference_mode():
            outputs = self.network({"image0": inputs[0], "image1": inputs[1]})
        xy0, xy1, confidence = (outputs[name].cpu().numpy() for name in ("keypoints0", "keypoints1", "confidence"))
        matches = Matches.from_points(xy0, xy1, confidence)
        return matches.transform(image0.to_stored, image1.to_stored).sort_by_confidence()


def create_matcher(name: str, device: str = "auto", **options: Any) -> Any:
    """A GamMa conf with `options`, or one of `BASELINES`, which use only the option `size`."""
    if name in _NORMS_AND_MAX_RATIOS:
        return SparseMatcher(name, options.get("size"))
    if name == "loftr":
        return LoftrMatcher(device, options.get("size"))
    from gamma_hloc.matching.matcher import Matcher

    return Matcher(name, device=device, **options)
