"""The order and termination of the search. Hypotheses and trials are scripted; each is a translation."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import Matches
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.matching.search.controller import SearchController, select_matches
from gamma_hloc.matching.search.options import DEFAULT_SEARCH_OPTIONS
from gamma_hloc.matching.search.proposals import PERSPECTIVE, ROTATED, UPRIGHT, WarpHypothesis
from gamma_hloc.matching.trials import MatchingTrial
from gamma_hloc.matching.views import ViewGeometry

POINTS = np.mgrid[100:300:10, 100:300:10].reshape(2, -1).T.astype(np.float32)
GEOMETRY = ViewGeometry(np.eye(3), ImageSize(400, 400))
CONFIDENT, UNCERTAIN, WRONG = (1.0, 500), (0.7, 20), (0.001, 1)  # a trial's probability and inlier score


def make_matches(translation):
    return Matches.from_points(POINTS, POINTS + translation, np.ones(len(POINTS)))


@dataclass
class Script:
    hypotheses: dict  # (transforms, use_semantic) -> [(translation, probability)]
    results: dict  # translation, or (translation, view width) -> (probability, inlier score)
    proposed: list = field(default_factory=list)
    tried: list = field(default_factory=list)
    widths: list = field(default_factory=list)

    def propose(self, transforms, use_semantic):
        self.proposed.append((transforms, use_semantic))
        entries = self.hypotheses.get((transforms, use_semantic), [])
        return [WarpHypothesis(make_matches(shift), transforms, 500, probability, {}) for shift, probability in entries]

    def evaluate(self, geometries, prior_matches, use_semantic):
        translation = round(np.mean(prior_matches.xy1 - prior_matches.xy0))
        self.tried.append((translation, use_semantic))
        self.widths.append(geometries[0].size.width)
        probability, score = self.results.get((translation, self.widths[-1]), self.results[translation])
        return MatchingTrial(geometries, prior_matches, prior_matches, score, probability, {})

    def run(self, has_semantic=True, max_passes=6):
        geometries = GEOMETRY, GEOMETRY
        SearchController(
            geometries, self.propose, self.evaluate, has_semantic, max_passes, DEFAULT_SEARCH_OPTIONS
        ).run()
        return self


def test_an_easy_pair_takes_one_comparison_and_one_trial_without_semantic_features():
    script = Script({(UPRIGHT, False): [(0, 1.0)]}, {0: CONFIDENT}).run()
    assert (script.proposed, script.tried) == ([(UPRIGHT, False)], [(0, False)])


@given(st.floats(0, 0.01), st.booleans())
def test_improbable_hypotheses_get_no_trial(probability, has_semantic):
    hypotheses = {(UPRIGHT, use_semantic): [(0, probability)] for use_semantic in (False, True)}
    script = Script(hypotheses, {}).run(has_semantic)
    assert not script.tried
    assert any(use_semantic for _, use_semantic in script.proposed) == has_semantic


def test_a_wrong_easy_hypothesis_is_followed_by_semantic_ones():
    script = Script({(UPRIGHT, False): [(0, 1.0)], (UPRIGHT, True): [(60, 0.7)]}, {0: WRONG, 60: CONFIDENT}).run()
    assert script.tried == [(0, False), (0, True), (60, True)]


@pytest.mark.parametrize(("result", "expected"), [(CONFIDENT, False), (UNCERTAIN, True)])
def test_rotated_views_are_compared_only_without_a_confident_trial(result, expected):
    script = Script({(UPRIGHT, True): [(0, 0.8)]}, {0: result}).run()
    assert ((ROTATED[0], False) in script.proposed) == expected


@pytest.mark.parametrize(("result", "widths"), [(WRONG, [176]), (CONFIDENT, [176, 400])])
def test_an_unlikely_hypothesis_is_first_probed_on_a_crop(result, widths):
    assert Script({(UPRIGHT, True): [(0, 0.3)]}, {0: result}).run().widths == pytest.approx(widths, abs=32)


def test_soft_images_are_rewarped_at_the_reduced_scale():
    script = Script({(UPRIGHT, True): [(0, 0.9)]}, {0: WRONG, (0, 192): UNCERTAIN, (0, 208): UNCERTAIN}).run()
    assert script.widths == pytest.approx([400, 200, 200], abs=16)


def test_a_duplicate_hypothesis_is_skipped_for_a_distinct_one():
    script = Script({(UPRIGHT, True): [(0, 0.9), (1, 0.8), (60, 0.7)]}, {0: WRONG, 60: CONFIDENT}).run()
    assert script.tried == [(0, True), (0, True), (60, True)]


def test_rewarping_stops_when_the_inlier_score_does_not_increase():
    assert Script({(UPRIGHT, True): [(0, 0.9)]}, {0: UNCERTAIN}).run().tried == [(0, True)] * 3


@pytest.mark.parametrize(("max_passes", "expected"), [(1, [400]), (2, [400, 200, 400])])
def test_trials_are_limited_by_their_area(max_passes, expected):
    script = Script({(UPRIGHT, True): [(0, 0.9), (60, 0.8)]}, {0: UNCERTAIN, 60: UNCERTAIN})
    assert script.run(max_passes=max_passes).widths == pytest.approx(expected, abs=16)


@pytest.mark.parametrize(("probability", "expected"), [(0.7, [(60, True)]), (0.01, [])])
def test_other_perspectives_are_compared_before_a_trial_if_the_images_seem_related(probability, expected):
    hypotheses = {(UPRIGHT, True): [(0, probability)], (PERSPECTIVE[0], False): [(60, 0.95)]}
    assert Script(hypotheses, {0: UNCERTAIN, 60: CONFIDENT}).run().tried == expected


def make_trial(translation, probability, inlier_score, scale=1):
    geometry, matches = GEOMETRY.resize(GEOMETRY.size.scaled(scale)), make_matches(translation)
    return MatchingTrial((geometry, geometry), matches, matches, inlier_score, probability, {})


def test_a_pair_without_a_probable_trial_has_no_matches():
    assert select_matches([make_trial(0, 0.3, 500)], DEFAULT_SEARCH_OPTIONS) is None


@pytest.mark.parametrize(("reduced_score", "expected"), [(60, 0), (150, 60)])
def test_a_reduced_trial_is_selected_only_if_it_makes_up_for_its_pixel_size(reduced_score, expected):
    trials = [make_trial(0, 0.9, 50), make_trial(60, 0.9, reduced_score, scale=0.5)]
    inliers = select_matches(trials, DEFAULT_SEARCH_OPTIONS).inliers
    assert np.mean(inliers.xy1 - inliers.xy0) == expected
