"""One matching trial: a network pass over two views, followed by refinement and verification.

The coarse stage finds locally smooth matches even between unrelated images. Only true matches are precise enough to
satisfy one epipolar geometry, so trials are compared by their epipolar inliers.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.geometry.coordinates import transform_points
from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.neighbors import suppress_by_radius
from gamma_hloc.matching.acceptance import predict_probability
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.passes import run_coarse_pass, run_fine_pass
from gamma_hloc.matching.refinement import ALIGNED_CONFIDENCE, refine_matches
from gamma_hloc.matching.search.options import SearchOptions, VerificationOptions
from gamma_hloc.matching.verification import (
    count_occupied_bins,
    estimate_fundamental_matrix,
    filter_by_local_affine,
    is_upright,
    subsample_matches,
    weight_by_neighbor_confidence,
)
from gamma_hloc.matching.views import get_cell_centers
from gamma_hloc.matching.warping import GeometryPair, to_view_pixels


class MatchingTrial(NamedTuple):
    geometries: GeometryPair
    matches: Matches  # in image pixels, sorted by confidence
    inliers: Matches  # the most confident epipolar inliers
    inlier_score: float  # the summed confidence, above chance level, of all inliers
    probability: float  # that the matches are correct
    statistics: Mapping[str, float]  # the acceptance classifier's inputs

    @property
    def pixel_scale(self) -> float:
        """The geometric mean of the two views' pixel sides, in image pixels."""
        return (self.geometries[0].pixel_scale * self.geometries[1].pixel_scale) ** 0.5


def run_trial(
    features0: ImageFeatures,
    features1: ImageFeatures,
    config: MatcherConfig,
    options: SearchOptions,
    geometries: GeometryPair,
    prior_matches: Matches | None = None,
    use_semantic: bool = False,
    is_window: bool = False,
) -> MatchingTrial:
    """Match two views, with a bias towards `prior_matches`. A window detects its own, denser keypoints."""
    network, pass_options = features0.network, options.network_pass
    view0, view1 = features0.get_view(geometries[0]), features1.get_view(geometries[1], with_points=is_window)
    semantic = [
        features.sample_semantic(view.geometry, get_cell_centers(view.feature_maps.coarse))
        for features, view in ((features0, view0), (features1, view1))
        if use_semantic
    ]
    gain = (options.semantic_weight / network.config.coarse_temperature) ** 0.5
    prior_matches = to_view_pixels(subsample_matches(prior_matches), geometries) if prior_matches else None
    coarse = run_coarse_pass(
        network, view0, view1, config, pass_options, prior_matches, [gain * x[None] for x in semantic]
    )
    mutual_count = len(coarse.matches)
    if config.verify:
        coarse = coarse._replace(matches=filter_by_local_affine(coarse.matches, options.verification)[0])
    keypoints1 = transform_points(geometries[1].from_image, (view1 if is_window else features1.view).points)
    view_matches = run_fine_pass(network, coarse, keypoints1, pass_options)
    matches = view_matches.transform(geometries[0].to_image, geometries[1].to_image)
    if config.refine:
        matches = refine_matches(matches, features0.image, features1.image, geometries[0].pixel_scale)
    matches = matches[features0.image.is_valid(matches.xy0) & features1.image.is_valid(matches.xy1)]
    if not config.verify:
        return MatchingTrial(geometries, matches.sort_by_confidence(), Matches.empty(), float("inf"), 1, {})
    trial = verify_matches(matches, geometries, options.verification)
    if not len(trial.inliers):
        return trial
    statistics = {
        **trial.statistics,
        "log_cell_count": np.log1p(len(coarse.matches)),
        "smooth_fraction": len(coarse.matches) / mutual_count,
        "network_confidence": float(view_matches.confidence.mean()),
    }
    if semantic:
        ends = zip(semantic, (view0, view1), (coarse.matches.xy0, coarse.matches.xy1), strict=True)
        semantic0, semantic1 = (x[view.find_cell_indices(xy)] for x, view, xy in ends)
        statistics["semantic_cosine"] = float((semantic0 * semantic1).sum(-1).mean())
    probability = predict_probability("semantic_trial" if semantic else "trial", statistics)
    return trial._replace(probability=probability, statistics=statistics)


def verify_matches(matches: Matches, geometries: GeometryPair, options: VerificationOptions) -> MatchingTrial:
    """Estimate the epipolar geometry from the most confident matches, remove its outliers and score its inliers."""
    matches = weight_by_neighbor_confidence(matches, geometries[1].pixel_scale, options).sort_by_confidence()
    view_matches, aligned_count = (
        to_view_pixels(matches, geometries),
        int((matches.confidence > ALIGNED_CONFIDENCE).sum()),
    )
    top = slice(max(options.min_estimation_matches, aligned_count))
    fundamental = estimate_fundamental_matrix(view_matches[top], options.inlier_threshold)
    if fundamental is None:  # identical images or a pure rotation can leave it undefined; then no match is an outlier
        distances = np.zeros_like(matches.confidence)
    else:
        distances = compute_sampson_distances(fundamental, view_matches.xy0, view_matches.xy1)
    is_inlier, weights = distances < options.inlier_threshold, (matches.confidence - options.chance_confidence).clip(0)
    score = float(weights[is_inlier].sum())
    kept = matches[(distances < options.outlier_threshold) | (matches.confidence > options.trusted_confidence)]
    if is_inlier[top].sum() < options.min_inliers:
        return MatchingTrial(geometries, kept, Matches.empty(), score, 0, {})
    bin_count = count_occupied_bins(view_matches[is_inlier], options.bin_size)
    statistics = {
        "log_inlier_score": np.log1p(score),
        "log_inlier_count": np.log1p(is_inlier.sum()),
        "log_aligned_count": np.log1p(aligned_count),
        "log_bin_count": np.log1p(bin_count),
        "inlier_ratio": float(is_inlier.mean()),
        "top_inlier_ratio": float(is_inlier[top].mean()),
        "weighted_inlier_ratio": score / max(float(weights.sum()), 1e-6),
        "log_coverage": np.log(bin_count * options.bin_size**2 / min(np.prod(x.size) for x in geometries)),
        "is_upright": float(is_upright(matches[is_inlier])),
    }
    return MatchingTrial(geometries, kept, matches[top][is_inlier[top]], score, 0, statistics)


def merge_trials(best: MatchingTrial, trials: Sequence[MatchingTrial], options: VerificationOptions) -> Matches:
    """Add the matches of trials that share the best one's epipolar geometry: each warp fits a part of the scene."""
    min_score = options.merge_min_relative_score * best.inlier_score
    others = [trial for trial in trials if trial is not best and trial.inlier_score > min_score]
    if not (others and len(best.inliers)):
        return best.matches
    inliers = to_view_pixels(merge_matches([trial.inliers for trial in (best, *others)]), best.geometries)
    if (fundamental := estimate_fundamental_matrix(inliers, options.inlier_threshold)) is None:
        return best.matches

    def compute_distances(matches: Matches) -> np.ndarray:
        view_matches = to_view_pixels(matches, best.geometries)
        return compute_sampson_distances(fundamental, view_matches.xy0, view_matches.xy1)

    def is_consistent(trial: MatchingTrial) -> bool:
        return (compute_distances(trial.inliers) < options.inlier_threshold).mean() >= options.merge_min_inlier_ratio

    if not is_consistent(best):
        return best.matches
    added = (x.matches[compute_distances(x.matches) < options.merge_threshold] for x in filter(is_consistent, others))
    return merge_matches([best.matches, *added])


def merge_matches(parts: Sequence[Matches]) -> Matches:
    """Concatenate and sort by confidence, keeping the most confident match of each point of image 1."""
    matches = Matches.concatenate(parts).sort_by_confidence()
    return matches[suppress_by_radius(matches.xy1, 1)]
