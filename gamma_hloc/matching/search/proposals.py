"""Warp hypotheses from the coarse matches of low-resolution views.

Each image's descriptors are cached, so comparing two views costs one small matrix product. The views need only be
within about an octave of scale and 25 degrees of rotation: the matches themselves give the overlap and the warp.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.align import compute_affine_scale
from gamma_hloc.matching.acceptance import predict_probability
from gamma_hloc.matching.coarse_views import CoarseView, ViewTransform
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.refinement import REFERENCE_ALIGNMENT_ERROR, align_matches
from gamma_hloc.matching.search.options import SearchOptions
from gamma_hloc.matching.verification import cluster_matches, filter_by_local_affine, is_upright
from gamma_hloc.network.coarse import match_cells
from gamma_hloc.network.config import COARSE_STRIDE

FeaturePair = tuple[ImageFeatures, ImageFeatures]
TransformPair = tuple[ViewTransform, ViewTransform]


def _add_swapped(*pairs: TransformPair) -> list[TransformPair]:
    return [*pairs, *(pair[::-1] for pair in pairs)]


_QUARTER, _HALF, _FULL = ViewTransform(0.27), ViewTransform(0.54), ViewTransform(1)
_ROTATIONS = range(45, 360, 45)
UPRIGHT = _HALF, _HALF
SCALED = _add_swapped((_QUARTER, _HALF), (_QUARTER, _FULL))
DETAILED = [(_FULL, _FULL), *_add_swapped((_HALF, _FULL))]  # for small overlaps
ROTATED = [
    *((_HALF, _HALF._replace(rotation=angle)) for angle in _ROTATIONS),
    *_add_swapped(*((_QUARTER._replace(rotation=angle), _HALF) for angle in _ROTATIONS)),
    *_add_swapped(*((_QUARTER._replace(rotation=angle), _FULL) for angle in (90, 180, 270))),
]
TILTED = _add_swapped(
    *((_HALF, ViewTransform(0.65, tilt=2.4, tilt_direction=angle)) for angle in (0, 90)),
    *((_HALF, ViewTransform(0.8, tilt=5, tilt_direction=angle)) for angle in (0, 90)),
    (_FULL, ViewTransform(0.8, tilt=5)),
)
# A facade from ground level. Between two oblique views, its repeated elements match each other better than themselves.
_FROM_LEFT, _FROM_RIGHT = ViewTransform(0.65, slope=-0.2, yaw=0.35), ViewTransform(0.65, slope=0.2, yaw=-0.35)
PERSPECTIVE = _add_swapped(
    (_FROM_LEFT, _FROM_RIGHT),
    *((_HALF, view) for view in (_FROM_LEFT, _FROM_RIGHT)),
    *((_HALF, ViewTransform(0.6, tilt=2.4, slope=slope)) for slope in (-0.6, 0.6)),
    *((view._replace(scale=0.35), _FULL) for view in (_FROM_LEFT, _FROM_RIGHT)),
    *((ViewTransform(0.35, slope=slope, pitch=0.2), _FULL) for slope in (-0.5, 0, 0.5)),
)


class WarpHypothesis(NamedTuple):
    matches: Matches  # in image pixels
    transforms: TransformPair
    support: float  # about the number of consistent cells
    probability: float  # that the matches are correct
    statistics: Mapping[str, float]  # the classifier's inputs


def _compute_cosines(descriptors0: Tensor, descriptors1: Tensor) -> np.ndarray:
    return F.cosine_similarity(descriptors0.float(), descriptors1.float()).cpu().numpy()


def _compute_aligned_fraction(matches: Matches, features: FeaturePair, pixel_scale1: float, probe_count: int) -> float:
    """Return the fraction of strong keypoints near the matches that align, which is low for false matches."""
    keypoints = features[1].view.points
    probes = matches.swap_images().transfer_points(keypoints[: len(keypoints) // 4], COARSE_STRIDE * pixel_scale1)[1]
    probes = probes[:probe_count]
    for spacing in (1.5 * pixel_scale1, 0.5 * pixel_scale1):
        spacings = np.maximum(max(spacing, 1), 1 / compute_affine_scale(probes.affine))
        alignment = align_matches(probes, features[1].image, features[0].image, spacings)
        probes = alignment.matches
    weights = 1 / (1 + (alignment.error / REFERENCE_ALIGNMENT_ERROR) ** 4)
    return float(weights.sum()) / max(len(probes), probe_count / 2)


def propose_hypotheses(
    features: FeaturePair, options: SearchOptions, transforms: TransformPair, use_semantic: bool = False
) -> list[WarpHypothesis]:
    """Return the largest geometrically consistent clusters of mutual nearest neighbors."""
    views: list[CoarseView] = [
        x.get_semantic_view(transform, options.semantic_weight) if use_semantic else x.get_coarse_view(transform)
        for x, transform in zip(features, transforms, strict=True)
    ]
    (geometry0, descriptors0, centers0), (geometry1, descriptors1, centers1) = views
    cells0, cells1, _ = match_cells(descriptors0, descriptors1, int8=descriptors0.dtype == torch.int8)
    if not len(cells0):
        return []
    xy0, xy1 = centers0[cells0.cpu().numpy()], centers1[cells1.cpu().numpy()]
    descriptors0, descriptors1 = descriptors0.index_select(0, cells0), descriptors1.index_select(0, cells1)
    cosines = _compute_cosines(descriptors0, descriptors1)
    min_cosine = options.proposal.min_semantic_cosine if use_semantic else options.proposal.min_cosine
    mutual = Matches.from_points(xy0, xy1, cosines)[cosines > min_cosine]
    clusters = cluster_matches(*filter_by_local_affine(mutual, options.verification), options.verification)
    hypotheses = []
    for support, cluster in itertools.islice(clusters, options.proposal.max_clusters):
        if support < options.proposal.min_support:
            break
        matches = cluster.transform(geometry0.to_image, geometry1.to_image)
        in_cluster = np.isin(xy0.view(np.complex64), np.ascontiguousarray(cluster.xy0).view(np.complex64))[:, 0]
        aligned_fraction = _compute_aligned_fraction(
            matches, features, geometry1.pixel_scale, options.proposal.probe_count
        )
        statistics = {
            "log_support": np.log(support),
            "log_support_fraction": np.log(support / min(len(centers0), len(centers1))),
            "log_mutual_fraction": np.log(len(cluster) / len(mutual)),
            "cosine": float(cosines[in_cluster].mean()),
            "density": float(cluster.confidence.mean()),
            "root_aligned_fraction": aligned_fraction**0.5,
            "is_upright": float(is_upright(matches)),
        }
        if use_semantic:
            width = features[0].network.config.coarse_width
            semantic_cosines = _compute_cosines(descriptors0[:, width:], descriptors1[:, width:])
            statistics["semantic_cosine"] = float(semantic_cosines[in_cluster].mean())
        probability = predict_probability("semantic_hypothesis" if use_semantic else "hypothesis", statistics)
        hypotheses.append(WarpHypothesis(matches, transforms, support, probability, statistics))
    return hypotheses
