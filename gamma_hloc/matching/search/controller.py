"""The search controller, which decides which hypotheses get a matching trial and when the search stops."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching import warping
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.refinement import ALIGNED_CONFIDENCE
from gamma_hloc.matching.search.options import DEFAULT_SEARCH_OPTIONS, SearchOptions
from gamma_hloc.matching.search.proposals import (
    DETAILED,
    PERSPECTIVE,
    ROTATED,
    SCALED,
    TILTED,
    UPRIGHT,
    TransformPair,
    WarpHypothesis,
    propose_hypotheses,
)
from gamma_hloc.matching.trials import MatchingTrial, merge_matches, merge_trials, run_trial
from gamma_hloc.matching.warping import GeometryPair


@dataclass
class SearchController:
    """Tries the cheap estimates first, and stops at the first confident trial."""

    base_geometries: GeometryPair
    propose: Callable[[TransformPair, bool], list[WarpHypothesis]]  # the flag is `use_semantic`
    evaluate: Callable[[GeometryPair, Matches, bool], MatchingTrial]  # from views, prior matches and `use_semantic`
    has_semantic: bool
    max_passes: int
    options: SearchOptions
    trials: list[MatchingTrial] = field(default_factory=list)
    _pass_count: float = 0
    _tried: list[WarpHypothesis] = field(default_factory=list)

    def run(self) -> list[MatchingTrial]:
        limits = self.options.termination
        hypotheses: list[WarpHypothesis] = []
        for transforms in ([UPRIGHT], SCALED):
            hypotheses = rank_hypotheses(hypotheses + self._propose_all(transforms, use_semantic=False))
            if hypotheses and hypotheses[0].probability >= limits.easy_hypothesis_probability:
                self._try_hypothesis(hypotheses[0], use_semantic=False)
                break
        if self._is_finished():
            return self.trials
        if not self._is_confident():
            upright = [UPRIGHT, *SCALED, *DETAILED] if self.has_semantic else DETAILED
            hypotheses = rank_hypotheses(hypotheses + self._propose_all(upright, self.has_semantic))
            if any(x.probability >= limits.related_hypothesis_probability for x in hypotheses):
                hypotheses = rank_hypotheses(hypotheses + self._propose_all(PERSPECTIVE, use_semantic=False))
            self._try_hypotheses(hypotheses[:1], limits.likely_hypothesis_probability)
        if not (self._is_confident() or self._is_finished()):
            hypotheses = rank_hypotheses(hypotheses + self._propose_all([*ROTATED, *TILTED], use_semantic=False))
        self._try_hypotheses(hypotheses, limits.min_hypothesis_probability)
        return self.trials

    def _propose_all(self, transforms: Iterable[TransformPair], use_semantic: bool) -> list[WarpHypothesis]:
        return [hypothesis for pair in transforms for hypothesis in self.propose(pair, use_semantic)]

    def _is_confident(self, min_score: float = 0) -> bool:
        min_probability = self.options.termination.confident_probability
        return any(x.probability >= min_probability and x.inlier_score >= min_score for x in self.trials)

    def _is_finished(self) -> bool:
        return self._pass_count >= self.max_passes or self._is_confident(self.options.termination.sufficient_score)

    def _is_known(self, matches: Matches) -> bool:
        """Whether an earlier hypothesis has the same warp, or a confident trial has these matches already."""
        base, max_difference = self.base_geometries, self.options.warping.max_affine_difference
        confident = (x for x in self.trials if x.probability >= self.options.termination.confident_probability)
        return any(warping.is_same_cluster(matches, x.matches, base, max_difference) for x in self._tried) or any(
            warping.is_same_cluster(matches, x.matches, base, math.inf) for x in confident
        )

    def _try_hypotheses(self, hypotheses: Iterable[WarpHypothesis], min_probability: float) -> None:
        for hypothesis in hypotheses:
            if self._is_finished() or len(self._tried) >= self.options.termination.max_hypotheses:
                return
            if hypothesis.probability >= min_probability and not self._is_known(hypothesis.matches):
                self._try_hypothesis(hypothesis, self.has_semantic)

    def _try_hypothesis(self, hypothesis: WarpHypothesis, use_semantic: bool) -> None:
        options, limits, base = self.options.warping, self.options.termination, self.base_geometries
        self._tried.append(hypothesis)
        is_easy = hypothesis.transforms == UPRIGHT and hypothesis.support >= options.min_unwarped_support
        max_distortion = options.max_easy_distortion if is_easy else options.max_distortion
        is_aligned = warping.compute_distortion(hypothesis.matches, base) < max_distortion
        geometries = base if is_aligned else warping.align_views(hypothesis.matches, base, options)
        if geometries is None:
            return
        prior_matches = hypothesis.matches
        if hypothesis.probability < limits.likely_hypothesis_probability:
            probe = self.evaluate(warping.crop_views(prior_matches, geometries, options), prior_matches, use_semantic)
            if probe.probability < limits.min_rewarp_probability:
                return
            prior_matches = probe.inliers
            geometries = warping.align_views(prior_matches, base, options) or geometries
        trial, scale = self._run_trial(geometries, prior_matches, use_semantic), 1.0
        if trial.probability < limits.confident_probability and not self._is_finished():
            # Blur and noise dominate the full resolution of some images, and their matches are imprecise there.
            other = self._run_trial(geometries, prior_matches, self.has_semantic, options.reduced_scale)
            if other.probability > trial.probability:
                trial, scale = other, options.reduced_scale
        self._rewarp(trial, scale)

    def _rewarp(self, trial: MatchingTrial, scale: float) -> None:
        """Warp by a trial's own inliers and match again, while that raises the inlier score substantially."""
        limits, min_score = self.options.termination, 0.0
        while not self._is_finished() and trial.probability >= limits.min_rewarp_probability:
            geometries = warping.align_views(trial.inliers, self.base_geometries, self.options.warping)
            if trial.inlier_score < min_score or geometries is None:
                return
            min_score = limits.min_rewarp_gain * trial.inlier_score
            trial = self._run_trial(geometries, trial.inliers, self.has_semantic, scale)

    def _run_trial(
        self, geometries: GeometryPair, prior_matches: Matches, use_semantic: bool, scale: float = 1
    ) -> MatchingTrial:
        self._pass_count += scale**2
        self.trials.append(self.evaluate(warping.scale_views(geometries, scale), prior_matches, use_semantic))
        return self.trials[-1]


def rank_hypotheses(hypotheses: Iterable[WarpHypothesis]) -> list[WarpHypothesis]:
    """Among hypotheses that are all likely, the largest gives the best warp."""
    return sorted(hypotheses, key=lambda x: -(x.probability**2) * x.support)


def run_trials(
    features0: ImageFeatures, features1: ImageFeatures, config: MatcherConfig, options: SearchOptions
) -> list[MatchingTrial]:
    base_geometries = features0.view.geometry, features1.view.geometry
    evaluate = partial(run_trial, features0, features1, config, options)
    if not config.search:
        return [evaluate(base_geometries)]
    has_semantic = features0.semantic_encoder is not None
    propose = partial(propose_hypotheses, (features0, features1), options)
    return SearchController(base_geometries, propose, evaluate, has_semantic, config.max_passes, options).run()


def select_matches(trials: Sequence[MatchingTrial], options: SearchOptions) -> MatchingTrial | None:
    """Return the best accepted trial, with the matches of the others that share its geometry."""
    accepted = [trial for trial in trials if trial.probability >= options.termination.min_probability]
    if not accepted:
        return None
    # Inlier scores and confidences are relative to a view's pixels, so a reduced trial's matches are less precise.
    best = max(accepted, key=lambda trial: trial.probability * trial.inlier_score / trial.pixel_scale)
    max_scale = options.verification.merge_max_scale_ratio * best.pixel_scale
    precise = [trial for trial in trials if trial.pixel_scale < max_scale]
    return best._replace(matches=merge_trials(best, precise, options.verification))


def match_pair(
    features0: ImageFeatures,
    features1: ImageFeatures,
    config: MatcherConfig,
    options: SearchOptions = DEFAULT_SEARCH_OPTIONS,
) -> Matches:
    """Return the matches in image pixels, sorted by confidence."""
    best = select_matches(run_trials(features0, features1, config, options), options)
    if best is None:
        return Matches.empty()
    matches = best.matches
    if config.windows:
        evaluate = partial(run_trial, features0, features1, config, options)
        windows = warping.select_windows(best.inliers, best.geometries, config.size, options.warping)
        matches = merge_matches([matches, *(evaluate(x, best.inliers, is_window=True).matches for x in windows)])
    if not config.refine:
        return matches
    return matches[: max(config.keep_rough, int((matches.confidence > ALIGNED_CONFIDENCE).sum()))]


def estimate_overlap(
    features0: ImageFeatures, features1: ImageFeatures, options: SearchOptions = DEFAULT_SEARCH_OPTIONS
) -> float:
    """Return the support of the largest match cluster between upright views at several scales."""
    clusters = (propose_hypotheses((features0, features1), options, transforms) for transforms in (UPRIGHT, *SCALED))
    return max((hypothesis.support for hypotheses in clusters for hypothesis in hypotheses), default=0.0)
