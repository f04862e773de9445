"""Verification, warping and merging, on synthetic matches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import Matches
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.matching import verification, warping
from gamma_hloc.matching.search.options import VerificationOptions, WarpingOptions
from gamma_hloc.matching.trials import merge_trials, verify_matches
from gamma_hloc.matching.views import ViewGeometry

OPTIONS = VerificationOptions()
GEOMETRIES = (ViewGeometry(np.eye(3), ImageSize(400, 400)),) * 2
CELLS = 8 * np.mgrid[5:45, 5:45].reshape(2, -1).T.astype(np.float32)
seeds = st.integers(0, 10**6)


def make_stereo_matches(rng, xy1, axis=0, confidence=0.38):
    """Return matches with random disparities along `axis`, as between rectified cameras."""
    disparities = rng.uniform(5, 30, (len(xy1), 1)) * np.eye(2)[axis]
    return Matches.from_points(xy1 + disparities, xy1, np.full(len(xy1), confidence))


@given(seeds)
def test_local_affine_filtering_removes_outliers_and_clusters_by_motion(seed):
    rng = np.random.default_rng(seed)
    is_outlier, is_left = rng.random(len(CELLS)) < 0.3, CELLS[:, 0] < 260
    true_xy1 = CELLS + np.where(is_left[:, None], (20, 0), (0, 300))
    xy1 = np.where(is_outlier[:, None], rng.uniform(1e3, 1e4, CELLS.shape), true_xy1)
    matches, components = verification.filter_by_local_affine(Matches.from_points(CELLS, xy1, is_left), OPTIONS)
    assert matches.xy1.max() < 1e3
    assert len(matches) > 0.95 * (~is_outlier).sum()
    (support0, left), (support1, right) = verification.cluster_matches(matches, components, OPTIONS)
    assert support0 > support1
    assert left.xy0[:, 0].max() < 260 < right.xy0[:, 0].min()


def test_an_isolated_confident_match_is_penalized():
    confidence = np.where(CELLS[:, 0] < 200, 0.9, 0.02)
    confidence[isolated := 30 * 40 + 20] = 0.9
    weighted = verification.weight_by_neighbor_confidence(Matches.from_points(CELLS, CELLS, confidence), 1, OPTIONS)
    assert weighted.confidence[isolated] < 0.3
    np.testing.assert_allclose(weighted.confidence[CELLS[:, 0] < 160], 0.9)


@given(seeds)
def test_epipolar_verification_keeps_inliers_and_trusted_outliers(seed):
    rng = np.random.default_rng(seed)
    matches = make_stereo_matches(rng, CELLS[::3])
    matches.xy0[:100, 1] += rng.uniform(10, 50, 100) * rng.choice([-1, 1], 100)
    matches.confidence[:5] = 0.9
    trial = verify_matches(matches, GEOMETRIES, OPTIONS)
    assert (len(trial.inliers), len(trial.matches)) == (len(matches) - 100, len(matches) - 95)
    assert trial.inlier_score == pytest.approx(len(trial.inliers) * (0.38 - OPTIONS.chance_confidence), rel=1e-3)
    assert trial.statistics["weighted_inlier_ratio"] == pytest.approx(0.8, abs=0.02)


@given(seeds)
def test_only_trials_with_the_same_epipolar_geometry_are_merged(seed):
    rng = np.random.default_rng(seed)
    best, consistent, inconsistent = (
        verify_matches(make_stereo_matches(rng, xy1, axis), GEOMETRIES, OPTIONS)
        for xy1, axis in ((CELLS[:800:2], 0), (CELLS[700:1200:2], 0), (CELLS[1200::4], 1))
    )
    merged = merge_trials(best, [best, consistent, inconsistent], OPTIONS)
    assert sorted(merged.xy1.tolist()) == sorted(CELLS[:1200:2].tolist())


@given(st.floats(-3, 3), st.floats(0.4, 2.5))
def test_aligned_views_undo_a_similarity_transform(angle, scale):
    linear = coordinates.make_rotation_matrix(angle) @ coordinates.make_scaling_matrix(scale)
    warp = coordinates.make_translation_matrix(200, 200) @ linear @ coordinates.make_translation_matrix(-200, -200)
    matches = Matches.from_points(CELLS, CELLS, np.ones(len(CELLS))).transform(np.eye(3), warp)
    matches = matches[GEOMETRIES[1].size.contains(matches.xy1)]
    aligned = warping.align_views(matches, GEOMETRIES, WarpingOptions())
    assert warping.compute_distortion(matches, aligned) < 0.01
    view_matches = warping.to_view_pixels(matches, aligned)
    for geometry, xy in zip(aligned, (view_matches.xy0, view_matches.xy1), strict=True):
        assert geometry.size.contains(xy, -8).all()  # view sizes are rounded to multiples of 16


def test_windows_cover_the_matches_at_full_resolution():
    geometry = ViewGeometry(coordinates.make_scaling_matrix(3), ImageSize(400, 400))
    matches = Matches.from_points(3 * CELLS + 20, 3 * CELLS, np.ones(len(CELLS)))
    windows = warping.select_windows(matches, (geometry, geometry), 400, WarpingOptions())
    covered = np.zeros(len(matches), bool)
    for window in windows:
        view_matches = warping.to_view_pixels(matches, window)
        covered |= window[0].size.contains(view_matches.xy0) & window[1].size.contains(view_matches.xy1)
        assert window[1].pixel_scale == pytest.approx(1)
    assert covered.mean() >= 0.89
    assert warping.select_windows(matches, GEOMETRIES, 400, WarpingOptions()) == []
