"""One pass of the network over two views: the coarse stage, local verification and the fine stage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.geometry.coordinates import transform_points
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.search.options import PassOptions
from gamma_hloc.matching.views import ViewFeatures, get_cell_centers
from gamma_hloc.matching.warping import fit_warp
from gamma_hloc.network.coarse import match_cells
from gamma_hloc.network.config import COARSE_STRIDE
from gamma_hloc.network.gamma import GamMa, PairFeatures
from gamma_hloc.network.layers import FREQUENCY_COUNT, make_frequencies

_PRIOR_FREQUENCIES = make_frequencies(1500, 120).numpy()
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1024, 16384  # matches per fine call; on a CPU, their windows fit in the cache


class CoarsePass(NamedTuple):
    features0: PairFeatures
    features1: PairFeatures
    matches: Matches  # between cell centers, in view pixels


def _is_inside_border(xy: np.ndarray, view: ViewFeatures) -> np.ndarray:
    """JamMa discards matches within two cells of the border."""
    return np.minimum(xy, np.subtract(view.geometry.size, 1) - xy).min(1) >= 2 * COARSE_STRIDE


def _encode_positions(xy: np.ndarray, max_logit: float) -> Tensor:
    """Return Fourier features whose dot product peaks at `max_logit` for equal positions."""
    phases = torch.from_numpy(np.nan_to_num(xy) @ _PRIOR_FREQUENCIES)[None]
    return torch.cat([phases.cos(), phases.sin()], -1) * (max_logit / FREQUENCY_COUNT) ** 0.5


def run_coarse_pass(
    network: GamMa,
    view0: ViewFeatures,
    view1: ViewFeatures,
    config: MatcherConfig,
    options: PassOptions,
    prior_matches: Matches | None = None,
    extra_channels: Sequence[Tensor] = (),
) -> CoarsePass:
    """Match cells. The warp that fits `prior_matches` biases the logits, which disambiguates repeated structure.

    `extra_channels` are two (1, N, C) tensors that are appended to the descriptors.
    """
    cells0, cells1 = (x.cells.select_top(x.feature_maps.scores[0], config.coarse_share) for x in (view0, view1))
    priors, spans = list(extra_channels), None
    if prior_matches and (warp := fit_warp(prior_matches.xy0, prior_matches.xy1, view0.geometry.size)) is not None:
        centers0, centers1 = (get_cell_centers(view.feature_maps.coarse) for view in (view0, view1))
        positions = [_encode_positions(xy, options.prior_logit) for xy in (transform_points(warp, centers0), centers1)]
        priors = [torch.cat([x, y.to(x)], -1) for x, y in zip(priors, positions, strict=False)] or positions
        if len(prior_matches) >= options.min_band_matches:
            # Cells are in row-major order, so a band of rows around each expected position is one index range.
            residuals = transform_points(warp, prior_matches.xy0) - prior_matches.xy1
            margin = options.band_fraction * max(view1.geometry.size) + 2 * np.percentile(abs(residuals[:, 1]), 98)
            expected_y = transform_points(warp, cells0.centers)[:, 1:]
            spans = np.searchsorted(cells1.centers[:, 1], expected_y + (-margin, margin))  # noqa: RUF005
    features0, features1, _ = network.match_coarse(
        view0.feature_maps, view1.feature_maps, priors=priors, cell_indices=(cells0.indices, cells1.indices)
    )
    # Verification scores matches by their neighbors, and needs no probabilities.
    threshold = None if config.verify and not config.coarse_threshold else config.coarse_threshold
    descriptors = features0.descriptors[0], features1.descriptors[0]
    assignment = match_cells(*descriptors, config.coarse_rule, threshold, network.int8, spans)
    indices0, indices1, probability = (x.cpu().numpy() for x in assignment)
    matches = Matches.from_points(cells0.centers[indices0], cells1.centers[indices1], probability)
    if not network.config.anchored:
        matches = matches[_is_inside_border(matches.xy0, view0) & _is_inside_border(matches.xy1, view1)]
    return CoarsePass(features0, features1, matches)


def run_fine_pass(network: GamMa, coarse: CoarsePass, keypoints1: np.ndarray, options: PassOptions) -> Matches:
    """Return sub-pixel matches. An anchored network locates `keypoints1` in image 0. All points are in view pixels."""
    features0, features1, initial = coarse
    if network.config.anchored:
        features0, features1 = features1, features0
        _, transferred = initial.swap_images().transfer_points(keypoints1, options.keypoint_radius)
        initial = transferred[: int(options.keypoint_fraction * len(keypoints1))]
    if not len(initial):
        return initial
    xy = torch.from_numpy(initial.to_table()[None, :, :4]).to(network.device)
    chunk_size = _CPU_CHUNK_SIZE if xy.is_cpu else _GPU_CHUNK_SIZE
    fine = network.match_fine(features0, features1, xy[..., :2], xy[..., 2:], chunk_size)
    xy0, xy1, confidence = (x[0].cpu().numpy() for x in (fine.xy0, fine.xy1, fine.confidence))
    matches = Matches(xy0, xy1, confidence * initial.confidence, initial.affine)
    return matches.swap_images() if network.config.anchored else matches[confidence > options.min_unanchored_confidence]
