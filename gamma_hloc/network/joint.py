"""Joint Mamba and the Gated Deformable Merge, which exchange information between the two images."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.network.config import NetworkConfig
from gamma_hloc.network.layers import gather_tokens, make_conv, to_feature_map, to_tokens, zero_initialize
from gamma_hloc.network.mamba import MambaBlock
from gamma_hloc.network.scanning import DIRECTIONS, compute_scan_indices
from gamma_hloc.utils.types import ScanBackend


class GatedMerge(nn.Module):
    """A gated convolution that propagates the updates of the kept cells to their neighbors."""

    def __init__(self, width: int, hidden_width: int, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.gate, self.value = (make_conv(width, hidden_width, bias=False) for _ in range(2))
        self.out = make_conv(hidden_width, width, bias=False)
        if residual:
            zero_initialize(self.out)

    def forward(self, x: Tensor) -> Tensor:
        merged = self.out(F.gelu(self.gate(x)) * self.value(x))
        return x + merged if self.residual else merged


def attach_offset_gradient(updates_bkc: Tensor, offsets_bn: Tensor, kept_bk: Tensor) -> Tensor:
    """Straight-through estimator: each kept cell's offset receives the channel mean of gradient times update."""
    if not offsets_bn.requires_grad:
        return updates_bkc
    offsets = offsets_bn.gather(1, kept_bk)[..., None]
    return updates_bkc * (1 + (offsets - offsets.detach()) / updates_bkc.shape[-1])


class JointMamba(nn.Module):
    def __init__(self, config: NetworkConfig, scan: ScanBackend) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(MambaBlock(config.coarse_width, scan) for _ in DIRECTIONS)
        self.merge = GatedMerge(config.coarse_width, config.merge_width or config.coarse_width, config.residual_merge)

    def forward(self, map0: Tensor, map1: Tensor, offsets_bn: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse two (B, C, H, W) maps of any sizes. `offsets_bn` covers the cells of both."""
        if self.config.mamba:
            map0, map1 = self._scan_cells(map0, map1, offsets_bn)
        return self.merge(map0), self.merge(map1)

    def _scan_cells(self, map0: Tensor, map1: Tensor, offsets_bn: Tensor) -> tuple[Tensor, Tensor]:
        shapes = (map0.shape[2], map0.shape[3]), (map1.shape[2], map1.shape[3])
        cells = torch.cat([to_tokens(map0), to_tokens(map1)], 1)
        scans = compute_scan_indices(offsets_bn.detach(), shapes, self.config)
        updates = torch.cat(
            [block(gather_tokens(cells, scan)) for block, scan in zip(self.blocks, scans, strict=True)], 1
        )
        kept = torch.cat(scans, 1)
        updates = attach_offset_gradient(updates, offsets_bn, kept)
        rows = kept + torch.arange(len(cells), device=cells.device)[:, None] * cells.shape[1]
        cells = cells.flatten(0, 1).index_add(0, rows.flatten(), updates.flatten(0, 1).to(cells.dtype)).view_as(cells)
        cells0, cells1 = cells.split([rows * columns for rows, columns in shapes], 1)
        return to_feature_map(cells0, map0), to_feature_map(cells1, map1)
