"""Coarse assignment: from the descriptors of two images to pairs of cells."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.kernels.similarity import NearestNeighbors, find_nearest_neighbors
from gamma_hloc.utils.types import CoarseRule

_NearestNeighborSearch = Callable[[Tensor, Tensor], tuple[NearestNeighbors, NearestNeighbors]]
_RECIPROCAL_ITERATIONS = 5


class CellMatches(NamedTuple):
    cells0: Tensor  # (M,)
    cells1: Tensor  # (M,)
    probability: Tensor  # (M,)


def match_cells(
    descriptors0_nc: Tensor,
    descriptors1_nc: Tensor,
    rule: CoarseRule = "mutual",
    threshold: float | None = None,
    int8: bool = False,
    spans_n2: np.ndarray | None = None,
) -> CellMatches:
    """Match cells by `rule`, and keep the matches whose probability is at least `threshold`.

    Without a threshold the softmax is skipped, and every probability is 1. `spans_n2` gives each cell of image 0 a
    range of cells in image 1, outside which the mutual rule need not search.

    mutual      mutual nearest neighbors; the probability is the geometric mean of the row and column softmax
    union       JamMa's rule: the nearest neighbors of both images, with their row or column softmax
    reciprocal  MASt3R's rule: the mutual matches reached from every fourth cell, without the full similarity matrix
    """
    if not (len(descriptors0_nc) and len(descriptors1_nc)):
        empty = descriptors0_nc.new_empty(0, dtype=torch.long)
        return CellMatches(empty, empty, empty.float())
    if rule == "union":
        return _match_union(*find_nearest_neighbors(descriptors0_nc, descriptors1_nc, int8=int8), threshold or 0)
    search = partial(find_nearest_neighbors, softmax=threshold is not None, int8=int8)
    if rule == "mutual":
        matched_cells, probability = _match_mutual(*search(descriptors0_nc, descriptors1_nc, spans_n2=spans_n2))
    else:
        matched_cells, probability = _match_reciprocal(descriptors0_nc, descriptors1_nc, search)
    cells0 = ((matched_cells >= 0) & (probability >= (threshold or 0))).nonzero()[:, 0]
    return CellMatches(cells0, matched_cells[cells0], probability[cells0])


def _match_mutual(rows: NearestNeighbors, columns: NearestNeighbors) -> tuple[Tensor, Tensor]:
    """Return each cell's match or -1, and its probability."""
    is_mutual = columns.indices[rows.indices] == torch.arange(len(rows.indices), device=rows.indices.device)
    return rows.indices.where(is_mutual, -1), (rows.probability * columns.probability[rows.indices]).sqrt()


def _match_reciprocal(
    descriptors0: Tensor, descriptors1: Tensor, search: _NearestNeighborSearch
) -> tuple[Tensor, Tensor]:
    """Iterate nearest-neighbor searches in both directions, and collect the cycles of length two."""
    cells0 = torch.arange(0, len(descriptors0), 4, device=descriptors0.device)
    matched_cells, probability = (
        cells0.new_full((len(descriptors0),), -1),
        torch.zeros(len(descriptors0), device=descriptors0.device),
    )
    for _ in range(_RECIPROCAL_ITERATIONS):
        forward = search(descriptors0[cells0], descriptors1)[0]
        backward = search(descriptors1[forward.indices], descriptors0)[0]
        matched_cells[cells0] = forward.indices.where(backward.indices == cells0, -1)
        probability[cells0] = (forward.probability * backward.probability).sqrt()
        cells0 = backward.indices[matched_cells[backward.indices] < 0].unique()
        if not len(cells0):
            break
    return matched_cells, probability


def _match_union(rows: NearestNeighbors, columns: NearestNeighbors, threshold: float) -> CellMatches:
    cells0, cells1 = (torch.arange(len(nearest.indices), device=nearest.indices.device) for nearest in (rows, columns))
    keep0 = rows.probability >= threshold
    keep1 = (columns.probability >= threshold) & ~(keep0[columns.indices] & (rows.indices[columns.indices] == cells1))
    by_row, by_column = (cells0, rows.indices, rows.probability), (columns.indices, cells1, columns.probability)
    return CellMatches(*(torch.cat([a[keep0], b[keep1]]) for a, b in zip(by_row, by_column, strict=True)))
