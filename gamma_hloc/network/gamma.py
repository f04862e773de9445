"""The GamMa network: per-image feature extraction, then coarse and fine matching of a pair."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gamma_hloc.kernels.int8 import quantize_convolutions
from gamma_hloc.kernels.similarity import find_nearest_indices
from gamma_hloc.network.config import COARSE_STRIDE, NetworkConfig
from gamma_hloc.network.consensus import ConsensusMamba, PutativeMatches
from gamma_hloc.network.decoders import DeepDecoder, LightDecoder
from gamma_hloc.network.fine import FineMatcher, FineMatches
from gamma_hloc.network.joint import GatedMerge, JointMamba
from gamma_hloc.network.layers import (
    gather_tokens,
    make_grid,
    normalize_descriptors,
    to_feature_map,
    to_tokens,
    zero_initialize,
)
from gamma_hloc.network.points import PointHead
from gamma_hloc.network.scanning import GatedIndexNetwork, make_fixed_scores
from gamma_hloc.network.trunks import ConvNeXtTrunk, FeaturePyramid, ResNetTrunk
from gamma_hloc.utils.types import ScanBackend


class FeatureMaps(NamedTuple):
    """The features that depend on one image only."""

    coarse: Tensor  # (B, C, H/8, W/8); in a consensus network, already the normalized descriptors
    scores: Tensor  # (B, N), the logits of the index network; almost zero without one
    fine: Tensor  # (B, C, H/2, W/2), or the trunk's 1/4 map with `decode_per_pair`

    def split_pair(self) -> tuple["FeatureMaps", "FeatureMaps"]:
        """Split a batch into its first half (images 0) and its second half (images 1)."""
        first, second = zip(*(x.chunk(2) for x in self), strict=True)
        return FeatureMaps(*first), FeatureMaps(*second)


class PairFeatures(NamedTuple):
    """The features of one image after the joint stage, conditioned on the other image of the pair."""

    descriptors: Tensor  # (B, N, C); their dot products with the other image's are the coarse matching logits
    coarse: Tensor  # (B, C, H/8, W/8)
    fine: Tensor  # `FeatureMaps.fine`


class CoarseOutput(NamedTuple):
    features0: PairFeatures
    features1: PairFeatures
    putative: PutativeMatches | None  # in a consensus network


class CellCorrespondences(NamedTuple):
    """One candidate match for each of the N coarse cells of image 0."""

    xy0: Tensor  # (B, N, 2), pixels
    xy1: Tensor  # (B, N, 2), pixels
    confidence: Tensor  # (B, N), in [0, 1]
    is_mutual: Tensor  # (B, N), whether the two cells are mutual nearest neighbors


class PositionEncoder(nn.Sequential):
    def __init__(self, width: int) -> None:
        layers: list[nn.Module] = []
        for in_features, out_features in ((2, 32), (32, 64), (64, 128), (128, width)):
            layers += [nn.Linear(in_features, out_features), nn.LayerNorm(out_features), nn.GELU()]
        super().__init__(*layers, nn.Linear(width, width))
        zero_initialize(self[-1])

    def forward(self, coarse: Tensor) -> Tensor:
        height, width = coarse.shape[-2:]
        x, y = make_grid(height, width, coarse.device).unbind(-1)
        # x is centered by the height and y by the width, as JamMa's weights expect.
        xy = torch.stack([2 * x - height, 2 * y - width], -1) / max(height, width)
        with torch.autocast(coarse.device.type, enabled=False):
            encoding = super().forward(xy[None])
        return coarse + to_feature_map(encoding.to(coarse.dtype), coarse)


class GamMa(nn.Module):
    """Images are (B, 1 or 3, H, W) in [0, 1]. H and W are multiples of 8, at least 16, and may differ within a pair.

        matches = network(network.extract_features(image0), network.extract_features(image1))

    `forward` chains `match_coarse` and `match_fine`. The matcher verifies the coarse matches between the two stages,
    and training supplies its own fine inputs. On CUDA, none of these methods synchronizes with the host.
    """

    def __init__(self, config: NetworkConfig, scan: ScanBackend = "auto") -> None:
        super().__init__()
        self.config, self.int8 = config, False
        width = config.coarse_width
        # Weights files store these attribute names, and optimizer states depend on their order.
        self.trunk = ResNetTrunk(width) if config.trunk == "resnet18" else ConvNeXtTrunk(width)
        self.position = PositionEncoder(width) if config.position_encoding else nn.Identity()
        self.index = GatedIndexNetwork(width) if config.selection == "learned" else None
        decoder_class = DeepDecoder if config.decoder == "deep" else LightDecoder
        self.decoder = decoder_class(self.trunk.quarter_width, width, config.fine_width)
        self.points = PointHead(config.fine_width, learned=config.anchored)
        self.joint = (ConsensusMamba if config.consensus_width else JointMamba)(config, scan)
        self.context = GatedMerge(width, config.merge_width or width, residual=True) if config.consensus_width else None
        self.project = nn.Linear(width, width)
        self.fine = FineMatcher(config)

    @property
    def device(self) -> torch.device:
        return self.project.weight.device

    def quantize(self) -> None:
        """Use int8 arithmetic on the CPU. The network can no longer be trained or saved."""
        self.int8 = True
        for module in (self.trunk, self.decoder, self.joint, self.context):
            if module is not None:
                quantize_convolutions(module)
        if isinstance(self.joint, ConsensusMamba):
            self.joint.int8 = True

    def extract_features(self, image: Tensor) -> FeatureMaps:
        pyramid = self.trunk(image)
        fine = pyramid.quarter if self.config.decode_per_pair else self.decoder(pyramid)
        return FeatureMaps(*self.extract_coarse_features(pyramid), fine)

    def extract_coarse_features(self, pyramid: FeaturePyramid) -> tuple[Tensor, Tensor]:
        """Return `FeatureMaps.coarse` and `FeatureMaps.scores`, without running the decoder."""
        coarse = self.position(pyramid.coarse)
        # Detached, so that the index loss cannot degrade the features to make the scores easier to predict.
        scores = self.index(coarse.detach()) if self.index else make_fixed_scores(coarse, self.config)
        if self.context:
            coarse = to_feature_map(self._project_tokens(to_tokens(self.context(coarse))), coarse)
        return coarse, scores

    def compute_descriptors(self, coarse: Tensor, cell_indices: Tensor | None = None) -> Tensor:
        """Return the (B, N, C) descriptors of a coarse map, for all its cells or for the (N,) `cell_indices`."""
        tokens = to_tokens(coarse) if cell_indices is None else to_tokens(coarse).index_select(1, cell_indices)
        if self.context:
            return tokens
        features, prior = tokens.tensor_split([self.config.coarse_width], -1)
        descriptors = self._project_tokens(features)
        return torch.cat([descriptors, prior.to(descriptors.dtype)], -1)

    def forward(self, features0: FeatureMaps, features1: FeatureMaps, xy0: Tensor | None = None) -> CellCorrespondences:
        """Match every coarse cell of image 0. `xy0` is (B, N, 2), one point in each cell; by default its center."""
        fused0, fused1, _ = self.match_coarse(features0, features1)
        nearest1, nearest0 = find_nearest_indices(fused0.descriptors.detach(), fused1.descriptors.detach(), self.int8)
        is_mutual = nearest0.gather(1, nearest1) == torch.arange(nearest1.shape[1], device=nearest1.device)
        centers0, centers1 = (
            COARSE_STRIDE * make_grid(x.shape[2], x.shape[3], x.device).expand(len(x), -1, -1)
            for x in (features0.coarse, features1.coarse)
        )
        xy0 = centers0 if xy0 is None else xy0
        fine = self.match_fine(fused0, fused1, xy0, xy0 + gather_tokens(centers1, nearest1) - centers0)
        return CellCorrespondences(fine.xy0, fine.xy1, fine.confidence, is_mutual)

    def match_coarse(
        self,
        features0: FeatureMaps,
        features1: FeatureMaps,
        *,
        priors: Sequence[Tensor] = (),
        cell_indices: Sequence[Tensor | None] = (None, None),
    ) -> CoarseOutput:
        """Run the joint stage, and return descriptors whose nearest neighbors are the coarse matches.

        `priors` are two (B, N, C) tensors that are appended to the descriptors, which adds their dot products to the
        logits. `cell_indices` restricts the descriptors of each image to a subset of its cells.
        """
        maps: Sequence[Tensor] = features0.coarse, features1.coarse
        offsets = torch.cat([features0.scores, features1.scores], 1).tanh()
        if self.context:
            outputs = self.joint(*_append_channels(maps, priors), offsets)
            maps, putative = outputs[:2], PutativeMatches(*outputs[2:])
        else:
            maps, putative = _append_channels(self.joint(*maps, offsets), priors), None
        fused0, fused1 = (
            PairFeatures(self.compute_descriptors(coarse, indices), coarse, features.fine)
            for coarse, indices, features in zip(maps, cell_indices, (features0, features1), strict=True)
        )
        return CoarseOutput(fused0, fused1, putative)

    def match_fine(
        self, features0: PairFeatures, features1: PairFeatures, xy0: Tensor, xy1: Tensor, chunk_size: int | None = None
    ) -> FineMatches:
        """Refine (B, M, 2) initial matches, `chunk_size` at a time. An anchored network moves `xy1` only."""
        fine0, fine1 = self._decode_fine(features0), self._decode_fine(features1)
        if chunk_size is None:
            return self.fine(fine0, fine1, xy0, xy1)
        chunks = zip(xy0.split(chunk_size, 1), xy1.split(chunk_size, 1), strict=True)
        outputs = [self.fine(fine0, fine1, *chunk) for chunk in chunks]
        return FineMatches(*(torch.cat(parts, 1) for parts in zip(*outputs, strict=True)))

    def _project_tokens(self, tokens: Tensor) -> Tensor:
        return normalize_descriptors(self.project(tokens), self.config.cosine, self.config.coarse_temperature)

    def _decode_fine(self, features: PairFeatures) -> Tensor:
        if not self.config.decode_per_pair:
            return features.fine
        return self.decoder(FeaturePyramid(None, features.fine, features.coarse[:, : self.config.coarse_width]))


def _append_channels(maps: Sequence[Tensor], tokens: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tokens:
        return maps
    return [to_feature_map(torch.cat([to_tokens(x), y.to(x)], -1), x) for x, y in zip(maps, tokens, strict=True)]
