"""The matcher: describe each image once, then match any two descriptions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gamma_hloc.confs import MatcherConfig, get_conf
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.int8 import is_int8_supported
from gamma_hloc.matching.batching import DynamicBatcher
from gamma_hloc.matching.digest import compute_settings_digest
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.preprocessing import MIN_SIDE, ImageLike, PreprocessedImage, load_image
from gamma_hloc.matching.search.controller import estimate_overlap, match_pair
from gamma_hloc.matching.static_content import remove_static_matches
from gamma_hloc.network.semantic import SemanticEncoder, resolve_semantic_model
from gamma_hloc.network.weights import load_network, resolve_weights_path
from gamma_hloc.utils import settings
from gamma_hloc.utils.devices import choose_device, choose_dtype, make_autocast
from gamma_hloc.utils.digests import compute_file_digest

_ABLATIONS: dict[str, dict[str, Any]] = {"nothing": {}, "mamba": {"mamba": False}, "selection": {"selection": "random"}}


class Matcher:
    """Matches two images, given as paths, arrays or tensors. It may be called from several threads.

        matches = Matcher("gamma")("a.jpg", "b.jpg")

    `options` change fields of the conf's `MatcherConfig`.
    """

    def __init__(
        self, conf: str | MatcherConfig = "gamma", *, device: str | torch.device = "auto", **options: Any
    ) -> None:
        self.config = settings.update_config(get_conf(conf) if isinstance(conf, str) else conf, options)
        path = resolve_weights_path(self.config.weights)
        network = load_network(path, self.config.scan, _ABLATIONS[self.config.ablate]).requires_grad_(False)
        if self.config.int8 and self.config.precision == "auto" and is_int8_supported():
            network.quantize()
        self.semantic_encoder = None
        if self.config.semantic and self.config.search:
            self.semantic_encoder = SemanticEncoder(resolve_semantic_model(self.config.semantic_model), network.int8)
        self.network = network.to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.add_module("joint", DynamicBatcher(network.joint, self.config.batch))
        self.weights_digest = compute_file_digest(path)
        self.digest = compute_settings_digest(self.config, self.weights_digest)

    @property
    def device(self) -> torch.device:
        return self.network.project.weight.device

    @property
    def needs_color(self) -> bool:
        return self.network.trunk.color

    @property
    def ignores_static_content(self) -> bool:
        return self.config.verify and self.config.ignore_static_content

    def __call__(self, image0: ImageLike, image1: ImageLike) -> Matches:
        return self.match(self.describe(image0), self.describe(image1))

    def describe(self, image: ImageLike, mask: ImageLike | None = None) -> ImageFeatures:
        """Extract the features of one image. No match may lie where it is transparent, or where `mask` is black."""
        return self.extract_features(load_image(image, mask, color=self.needs_color))

    def extract_features(self, image: PreprocessedImage) -> ImageFeatures:
        with self.inference_context():
            return ImageFeatures.extract(self.network, image, self.config.size, self.semantic_encoder)

    def match(self, image0: ImageFeatures, image1: ImageFeatures) -> Matches:
        """Best first, in each image's stored pixels. `xy1` are among image 1's own points, and `xy0` are refined."""
        if min(*image0.image.size, *image1.image.size) < MIN_SIDE:
            return Matches.empty()
        matches = self._match_features(image0, image1)
        if self.ignores_static_content:
            matches = remove_static_matches(
                matches,
                (image0.image, image1.image),
                lambda *masked: self._match_features(*map(self.extract_features, masked)),
            )
        return matches.transform(image0.image.to_stored, image1.image.to_stored)

    def _match_features(self, image0: ImageFeatures, image1: ImageFeatures) -> Matches:
        """Return the matches in the preprocessed images' pixels."""
        with self.inference_context():
            return match_pair(image0, image1, self.config)

    def estimate_overlap(self, image0: ImageFeatures, image1: ImageFeatures) -> float:
        """Return the support, about the number of coarse cells, of the largest match cluster between upright views."""
        with self.inference_context():
            return estimate_overlap(image0, image1)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        with torch.inference_mode(), make_autocast(choose_dtype(self.config.precision, self.device), self.device):
            yield
