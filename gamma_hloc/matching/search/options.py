"""The thresholds of the search over views, as one frozen tree.

An inlier score is the summed confidence, above chance level, of a trial's epipolar inliers. Distances are in view
pixels, where a coarse cell is 8 wide. Nothing here enters a job's digest: a changed default needs a new algorithm
version.
"""

from dataclasses import dataclass

from gamma_hloc.network.config import COARSE_STRIDE


@dataclass(frozen=True, kw_only=True)
class ProposalOptions:
    """Warp hypotheses from low-resolution views. A hypothesis's support is about its number of consistent cells."""

    min_cosine: float = 0.55  # between the descriptors of a match
    min_semantic_cosine: float = 0.45  # the same for descriptors with semantic channels
    min_support: float = 10
    max_clusters: int = 2  # per pair of views; repeated structure gives several
    probe_count: int = 64  # keypoints that are aligned to score a hypothesis


@dataclass(frozen=True, kw_only=True)
class PassOptions:
    """One pass of the network."""

    prior_logit: float = 3.0  # the bonus of a match that agrees with the prior matches' warp
    band_fraction: float = 0.06  # of the view's long side: the vertical search range beyond the prior's residuals
    min_band_matches: int = 150  # fewer prior matches do not cover the scene's depth range
    keypoint_radius: float = 1.3 * COARSE_STRIDE  # between a keypoint and the coarse match that initializes it
    keypoint_fraction: float = 0.3  # of an image's keypoints, at most, are refined
    min_unanchored_confidence: float = 0.1  # JamMa's fine threshold


@dataclass(frozen=True, kw_only=True)
class VerificationOptions:
    """Local affine and epipolar verification."""

    affine_radius: float = 33.0
    affine_tolerance: float = 7.0  # rounding to cells causes up to 4 on each axis
    min_support: int = 5
    saturation_support: int = 20  # more neighbors add no confidence
    cluster_tolerance: float = 0.2  # relative to the distance between two components
    neighborhood_size: float = 36
    saturation_confidence: float = 0.35  # a neighborhood with this mean confidence causes no penalty
    bin_size: float = 24
    inlier_threshold: float = 1.0
    outlier_threshold: float = 3.0
    chance_confidence: float = 0.06  # the confidence that false matches reach
    # Such a match is kept even as an epipolar outlier, which lens distortion or a dominant plane can make it.
    trusted_confidence: float = 0.4
    min_estimation_matches: int = 200
    min_inliers: int = 15
    merge_min_relative_score: float = 0.02  # of the best trial's inlier score
    merge_max_scale_ratio: float = 1.4  # of a trial's pixel side to the best trial's
    merge_min_inlier_ratio: float = 0.6  # of a trial's inliers, under the common epipolar geometry
    merge_threshold: float = 2.0  # for a match of another trial


@dataclass(frozen=True, kw_only=True)
class WarpingOptions:
    """The choice of views for a hypothesis."""

    max_distortion: float = 0.3  # the deviation from a translation up to which a pair is not warped
    max_easy_distortion: float = 0.5  # the same for a hypothesis with `min_unwarped_support`
    min_unwarped_support: float = 300
    max_upscaling: float = 1.6  # of image pixels
    max_affine_difference: float = 0.35  # between two hypotheses that count as duplicates
    reduced_scale: float = 0.5  # of the views of a second trial, after one that is not confident
    crop_margin: float = 40
    crop_area_fraction: float = 0.2
    window_coverage: float = 0.9  # the fraction of the matches that the windows cover
    max_windows: int = 16


@dataclass(frozen=True, kw_only=True)
class TerminationOptions:
    """When the search stops, and when it rejects a pair. Probabilities are those of the acceptance classifier."""

    min_hypothesis_probability: float = 0.15  # for a probe, which is a trial on a small crop around the hypothesis
    related_hypothesis_probability: float = 0.3  # from which views in other perspectives are compared
    likely_hypothesis_probability: float = 0.6  # for a trial without a probe
    easy_hypothesis_probability: float = 0.9  # for a trial without semantic features
    max_hypotheses: int = 4  # that get a probe or a trial
    min_rewarp_probability: float = 0.15  # of a probe or a trial, for a trial in the views that its inliers give
    min_rewarp_gain: float = 1.25  # in inlier score, for another rewarp
    min_probability: float = 0.45  # of the best trial; below this, the pair has no matches
    confident_probability: float = 0.85  # from which no rotated or tilted views are compared
    sufficient_score: float = 150  # the inlier score of a confident trial that ends the search


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    semantic_weight: float = 1.0  # of the semantic cosine in a logit, relative to that of the network's descriptors
    proposal: ProposalOptions = ProposalOptions()
    network_pass: PassOptions = PassOptions()
    verification: VerificationOptions = VerificationOptions()
    warping: WarpingOptions = WarpingOptions()
    termination: TerminationOptions = TerminationOptions()


DEFAULT_SEARCH_OPTIONS = SearchOptions()
