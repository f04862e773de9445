"""The Gated Index Network and Gated Deformable Scanning, which select and order the cells that Mamba processes."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gamma_hloc.network.config import NetworkConfig
from gamma_hloc.network.layers import make_conv

Shape = tuple[int, int]  # rows and columns of a coarse map


class Direction(NamedTuple):
    """A scan direction, and the phase of the 2 x 2 cell blocks that it visits."""

    row: int
    column: int
    vertical: bool
    backward: bool


DIRECTIONS = (
    Direction(0, 0, vertical=False, backward=False),
    Direction(1, 1, vertical=True, backward=False),
    Direction(0, 1, vertical=False, backward=True),
    Direction(1, 0, vertical=True, backward=True),
)


class GatedIndexNetwork(nn.Module):
    """Predicts a score for each cell. The cell's scan offset is the tanh of its score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = width // 4
        self.value, self.gate = (
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width), make_conv(width, hidden_width, 1))
            for _ in range(2)
        )
        self.norm = nn.GroupNorm(4, hidden_width)
        self.rate = make_conv(hidden_width, 1, 1)

    def forward(self, coarse_bchw: Tensor) -> Tensor:
        gated = self.value(coarse_bchw) * F.gelu(self.norm(self.gate(coarse_bchw).float()))
        return self.rate(gated).float().flatten(1)


def make_fixed_scores(coarse_bchw: Tensor, config: NetworkConfig) -> Tensor:
    """Replace the index network: zeros, or a fixed random ranking with scores too small to reorder a scan."""
    cells = torch.arange(coarse_bchw.shape[2] * coarse_bchw.shape[3], device=coarse_bchw.device)
    hashed = (cells * cells % 65_521 * 40_503 + cells * 30_011) % 65_537
    return (hashed * (1e-8 if config.selection == "random" else 0.0)).expand(len(coarse_bchw), -1)


def _get_scan_lines(shape: Shape, direction: Direction, device: torch.device) -> Tensor:
    cells = torch.arange(shape[0] * shape[1], device=device).view(shape)[direction.row :: 2, direction.column :: 2]
    return cells.T if direction.vertical else cells


@lru_cache(maxsize=256)
def _make_scan_order(shapes: tuple[Shape, Shape], direction: Direction, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the cells that a scan visits, those of image 0 first, and the position of each in the scan.

    The lines of the two images are interleaved by relative position, so images of any sizes alternate evenly.
    """
    with torch.inference_mode(False):  # training shares the cached tensors
        lines0, lines1 = (_get_scan_lines(shape, direction, device) for shape in shapes)
        line_positions = [
            (torch.arange(len(lines), device=device) / len(lines)).repeat_interleave(lines.shape[1])
            for lines in (lines0, lines1)
        ]
        positions = torch.cat(line_positions).argsort(stable=True).argsort()
        cells = torch.cat([lines0.flatten(), lines1.flatten() + shapes[0][0] * shapes[0][1]])
        return cells, -positions if direction.backward else positions


def _count_phase_cells(shape: Shape, direction: Direction) -> int:
    return len(range(direction.row, shape[0], 2)) * len(range(direction.column, shape[1], 2))


def _count_kept(cell_count: int, config: NetworkConfig) -> int:
    return max(1, round(cell_count * config.keep_fraction))


def count_kept_cells(shape: Shape, config: NetworkConfig) -> int:
    """Return the number of cells of one image that the four scans visit."""
    return sum(_count_kept(_count_phase_cells(shape, direction), config) for direction in DIRECTIONS)


def _select_cells(offsets_bn: Tensor, config: NetworkConfig) -> Tensor:
    batch_size, cell_count = offsets_bn.shape
    count = _count_kept(cell_count, config)
    if config.selection == "even":
        return (torch.arange(count, device=offsets_bn.device) * cell_count // count).expand(batch_size, -1)
    return offsets_bn.topk(count, sorted=False).indices


def compute_scan_indices(offsets_bn: Tensor, shapes: tuple[Shape, Shape], config: NetworkConfig) -> list[Tensor]:
    """Return, for each direction, the (B, K) kept cells in scan order, as indices into the cells of both images.

    In each phase, each image keeps the cells with the highest offsets, which are sorted by position plus offset.
    """
    scans = []
    for direction in DIRECTIONS:
        cells, positions = _make_scan_order(shapes, direction, offsets_bn.device)
        offsets = offsets_bn[:, cells]
        count0 = _count_phase_cells(shapes[0], direction)
        kept = torch.cat(
            [_select_cells(offsets[:, :count0], config), count0 + _select_cells(offsets[:, count0:], config)], 1
        )
        sort_keys = positions[kept] + config.scan_reach * offsets.gather(1, kept)
        scans.append(cells[kept.gather(1, sort_keys.argsort(stable=True))])
    return scans
