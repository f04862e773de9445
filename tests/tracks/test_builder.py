"""The track builder on exact matches: images of a plane, translated along x."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import Matches
from gamma_hloc.matching.refinement import AlignedMatches
from gamma_hloc.pairs.ordering import build_graph
from gamma_hloc.tracks.builder import ExistingTracks, TrackBuilder
from gamma_hloc.tracks.keypoints import IndexMatches

WIDTH, STEP = 200, 30
NAMES = "01234"
PAIRS = list(itertools.combinations(NAMES, 2))


class TranslatingProvider:
    def get_matches(self, name0, name1):
        xy0 = np.mgrid[0:WIDTH:8, 0:100:8].reshape(2, -1).T
        matches = Matches.from_points(xy0, xy0 + np.array([STEP * (int(name0) - int(name1)), 0]), np.ones(len(xy0)))
        return matches[is_inside(matches.xy1)]

    def get_points(self, name):
        return np.random.default_rng(int(name)).random((300, 2), np.float32) * np.float32([WIDTH, 100])

    def get_pixel_scale(self, name):
        return 1.0

    def align(self, name0, name1, initial, spacing):
        return AlignedMatches(initial, np.ones(len(initial)), np.full(len(initial), 0.05), is_inside(initial.xy1))


def is_inside(xy):
    return (xy[:, 0] >= 0) & (xy[:, 0] < WIDTH)


def build_tracks(pairs, max_kps=8192, frozen=None, existing=None, **options):
    provider = TranslatingProvider()
    graph = build_graph({pair: len(provider.get_matches(*pair)) for pair in pairs})
    builder = TrackBuilder(provider, graph, frozen or {}, max_kps, existing)
    list(builder.run(**options))
    return builder


def count_exact_matches(builder, pair):
    matches0, _ = builder.assign_matches(*pair, TranslatingProvider().get_matches(*pair), 1.0)
    xy0, xy1 = builder.keypoints[pair[0]].xy[matches0 >= 0], builder.keypoints[pair[1]].xy[matches0[matches0 >= 0]]
    return np.count_nonzero(np.abs(xy0 - xy1 - (STEP * (int(pair[1]) - int(pair[0])), 0)).max(1) < 0.51)


def test_tracks_connect_images_that_are_not_paired():
    builder = build_tracks(itertools.pairwise(NAMES))
    assert count_exact_matches(builder, ("0", "4")) > 100


def test_max_kps_keeps_the_longest_tracks():
    builder = build_tracks(PAIRS, max_kps=50)
    assert {len(keypoints) for keypoints in builder.keypoints.values()} == {50}
    assert all(count_exact_matches(builder, pair) == 50 for pair in PAIRS)


def test_frozen_keypoints_do_not_change():
    xy = TranslatingProvider().get_points("9")
    builder = build_tracks(PAIRS, frozen={"2": xy})
    np.testing.assert_array_equal(builder.keypoints["2"].xy, xy)
    assert count_exact_matches(builder, ("1", "2")) > 200


def test_stored_visits_reproduce_the_result():
    visits = {}
    expected = build_tracks(PAIRS, get_or_compute=lambda key, compute: visits.setdefault(key, compute()))
    actual = build_tracks(PAIRS, get_or_compute=lambda key, _: visits[key])
    for name in NAMES:
        np.testing.assert_equal(actual.keypoints[name].to_arrays(), expected.keypoints[name].to_arrays())


@given(st.permutations(PAIRS), st.integers(1, len(PAIRS) - 1))
def test_extension_keeps_indices_and_matches(pairs, split):
    first, single_run = build_tracks(pairs[:split]), build_tracks(PAIRS)
    existing = ExistingTracks(first.keypoints, first.track_count, first.keypoints.keys())
    extended = build_tracks(pairs[split:], existing=existing)
    for name, keypoints in first.keypoints.items():
        np.testing.assert_array_equal(extended.keypoints[name].xy[: len(keypoints)], keypoints.xy)
    for pair in pairs[split:]:
        assert count_exact_matches(extended, pair) >= 0.9 * count_exact_matches(single_run, pair)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_assignment_is_one_to_one_and_keeps_the_first_match(links):
    matches0, scores0 = IndexMatches(*np.transpose(links), np.ones(len(links))).to_assignment(10)
    index0 = np.flatnonzero(matches0 >= 0)
    assert matches0[links[0][0]] == links[0][1]
    assert len(set(matches0[index0])) == len(index0) == scores0.sum()
    assert set(zip(index0, matches0[index0], strict=True)) <= set(links)
