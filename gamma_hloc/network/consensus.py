"""Joint Mamba on putative matches, which predicts where each cell's match lies in the other image.

A scan's state is too small to look up a descriptor in the other image, but it can detect that consecutive cells have
consistent displacements. Each kept cell is therefore paired with its nearest neighbor in the other image, and the scan
classifies these putative matches.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.kernels.similarity import find_nearest_indices
from gamma_hloc.network.config import COARSE_STRIDE, NetworkConfig
from gamma_hloc.network.expectation import encode_expected_positions
from gamma_hloc.network.joint import GatedMerge, attach_offset_gradient
from gamma_hloc.network.layers import gather_tokens, make_grid, to_feature_map, to_tokens, upsample
from gamma_hloc.network.mamba import MambaBlock
from gamma_hloc.network.scanning import DIRECTIONS, compute_scan_indices, count_kept_cells
from gamma_hloc.utils.types import ScanBackend

_LAGS = 1, 2, 3  # a cell's displacement is compared with those of the cells this many steps earlier in its scan
_MATCH_FEATURE_COUNT = 4 + 2 * len(_LAGS)


class PutativeMatches(NamedTuple):
    """Cell indices refer to the concatenation of the cells of image 0 and image 1."""

    cells: Tensor  # (B, K), the kept cells in scan order
    matched_cells: Tensor  # (B, K), their nearest neighbors in the other image
    displacement: Tensor  # (B, K, 2), pixels from a cell to its nearest neighbor
    logit: Tensor  # (B, K), of the match being correct


class ConsensusMamba(nn.Module):
    def __init__(self, config: NetworkConfig, scan: ScanBackend) -> None:
        super().__init__()
        self.config, self.int8, width = config, False, config.consensus_width
        self.embed = nn.Sequential(nn.Linear(_MATCH_FEATURE_COUNT, width), nn.GELU(), nn.Linear(width, width))
        self.scans = nn.ModuleList(MambaBlock(width, scan) for _ in DIRECTIONS)
        self.spread = GatedMerge(width, width, residual=True)
        self.judge = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, map0: Tensor, map1: Tensor, offsets_bn: Tensor) -> tuple[Tensor, ...]:
        """Append an encoding of the expected match positions to two (B, C, H, W) descriptor maps.

        Returns both maps, then the fields of `PutativeMatches`; `DynamicBatcher` needs a flat tuple. Gradients reach
        this module's parameters through the putative logits only.
        """
        putative = self.match_putative(map0, map1, offsets_bn)
        with torch.no_grad():
            values = torch.cat([putative.displacement, putative.logit.sigmoid()[..., None]], -1)
            fields = _scatter_to_maps(values, putative.cells, map0, map1)
            encodings = [encode_expected_positions(field[:, :2], field[:, 2:]) for field in fields]
        maps = (torch.cat([x, encoding.to(x.dtype)], 1) for x, encoding in zip((map0, map1), encodings, strict=True))
        return *maps, *putative

    def match_putative(self, map0: Tensor, map1: Tensor, offsets_bn: Tensor) -> PutativeMatches:
        shapes = (map0.shape[2], map0.shape[3]), (map1.shape[2], map1.shape[3])
        scans = compute_scan_indices(offsets_bn.detach(), shapes, self.config)
        cells = torch.cat(scans, 1)
        is_in_image1 = cells >= shapes[0][0] * shapes[0][1]
        descriptors = gather_tokens(torch.cat([to_tokens(map0), to_tokens(map1)], 1).detach(), cells)
        nearest = self._find_nearest(descriptors, is_in_image1, count_kept_cells(shapes[0], self.config))
        xy = COARSE_STRIDE * torch.cat([make_grid(*shape, cells.device) for shape in shapes])[cells]
        displacement = gather_tokens(xy, nearest) - xy
        offsets = offsets_bn.detach().gather(1, cells)
        tokens = self.embed(self._compute_match_features(descriptors, nearest, xy, displacement, offsets))
        if self.config.mamba:
            sequences = tokens.split([scan.shape[1] for scan in scans], 1)
            tokens = tokens + torch.cat([block(x) for block, x in zip(self.scans, sequences, strict=True)], 1)
        tokens = attach_offset_gradient(tokens, offsets_bn, cells)
        # Each 2 x 2 block has one cell of each scan, so the scans are merged at half resolution.
        merged = [
            to_tokens(upsample(self.spread(F.avg_pool2d(x, 2, ceil_mode=True)), x))
            for x in _scatter_to_maps(tokens, cells, map0, map1)
        ]
        logit = self.judge(torch.cat([tokens, gather_tokens(torch.cat(merged, 1), cells)], -1))[..., 0].float()
        return PutativeMatches(cells, cells.gather(1, nearest), displacement, logit)

    def _find_nearest(self, descriptors_bkc: Tensor, is_in_image1: Tensor, count0: int) -> Tensor:
        """Return, for each kept cell, the index in K of the most similar kept cell of the other image."""
        order = is_in_image1.int().argsort(stable=True)
        indices0, indices1 = order.tensor_split([count0], 1)
        descriptors0, descriptors1 = (gather_tokens(descriptors_bkc, x) for x in (indices0, indices1))
        nearest1, nearest0 = find_nearest_indices(descriptors0, descriptors1, self.int8)
        return order.scatter(1, order, torch.cat([indices1.gather(1, nearest1), indices0.gather(1, nearest0)], 1))

    def _compute_match_features(
        self, descriptors: Tensor, nearest: Tensor, xy: Tensor, displacement: Tensor, offsets: Tensor
    ) -> Tensor:
        """Return (B, K, F) features of about unit magnitude, which are invariant to translation and image size."""

        def compute_log_norm(pixels: Tensor) -> Tensor:
            return torch.hypot(*pixels.unbind(-1)).clamp(4, 256).log() - 3.5

        appearance = descriptors[..., : self.config.coarse_width]  # without the priors
        cosine = (appearance * gather_tokens(appearance, nearest)).sum(-1).float() * self.config.coarse_temperature
        cycle_error = compute_log_norm(displacement + gather_tokens(displacement, nearest))
        differences = [compute_log_norm(x - x.roll(lag, 1)) for lag in _LAGS for x in (xy, displacement)]
        return torch.stack([6 * (cosine - 0.6), cycle_error, offsets, offsets.gather(1, nearest), *differences], -1)


def _scatter_to_maps(values_bkc: Tensor, cells_bk: Tensor, *maps: Tensor) -> list[Tensor]:
    """Scatter the values of the kept cells into zero-filled maps with the spatial sizes of `maps`."""
    sizes = [x.shape[2] * x.shape[3] for x in maps]
    tokens = values_bkc.new_zeros(len(cells_bk), sum(sizes), values_bkc.shape[-1])
    tokens[torch.arange(len(cells_bk), device=cells_bk.device)[:, None], cells_bk] = values_bkc
    return [to_feature_map(x.contiguous(), like) for x, like in zip(tokens.split(sizes, 1), maps, strict=True)]
