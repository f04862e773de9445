import multiprocessing
import sys
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from gamma_hloc.kernels import neighbors
from gamma_hloc.kernels.align import ImagePyramid, align_patches
from gamma_hloc.kernels.int8 import Int8Conv, is_int8_supported
from gamma_hloc.kernels.jit import run_in_parallel
from gamma_hloc.kernels.neighbors import find_nearest, fit_local_affine, suppress_by_radius
from gamma_hloc.kernels.similarity import find_nearest_neighbors, find_nearest_neighbors_reference
from gamma_hloc.network.coarse import match_cells
from gamma_hloc.network.layers import max_pool

seeds = st.integers(0, 10**6)


@given(seeds, st.integers(1, 700), st.sampled_from([1, 37, 5000]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_tiled_similarity_agrees_with_the_dense_matrix(seed, rows, columns, dtype):
    generator = torch.Generator().manual_seed(seed)  # small integers: exact in both precisions, with many ties
    descriptors0, descriptors1 = (
        torch.randint(-4, 5, (count, 8), generator=generator).to(dtype) for count in (rows, columns)
    )
    for result, expected in zip(
        find_nearest_neighbors(descriptors0, descriptors1),
        find_nearest_neighbors_reference(descriptors0, descriptors1),
        strict=True,
    ):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-5)


@given(seeds, st.integers(1, 900), st.integers(0, 80))
def test_similarity_finds_at_least_the_best_within_each_span(seed, rows, radius):
    generator = torch.Generator().manual_seed(seed)
    descriptors0, descriptors1 = (
        torch.randint(-4, 5, (count, 8), generator=generator).float() for count in (rows, 500)
    )
    spans = (np.arange(rows)[:, None] + (-radius, radius)).clip(0, 500)
    logits = descriptors0 @ descriptors1.T
    within = logits.where(torch.from_numpy((spans[:, :1] <= np.arange(500)) & (np.arange(500) < spans[:, 1:])), -np.inf)
    result = find_nearest_neighbors(descriptors0, descriptors1, softmax=False, spans_n2=spans)
    for nearest, dense, lower_bound in zip(result, (logits, logits.T), (within.amax(1), within.amax(0)), strict=True):
        assert (nearest.logit >= lower_bound).all()
        assert (dense.gather(1, nearest.indices[:, None])[:, 0] == nearest.logit)[nearest.logit.isfinite()].all()
    assert result[0].logit[match_cells(descriptors0, descriptors1, spans_n2=spans).cells0].isfinite().all()


@given(seeds, st.integers(1, 9), st.integers(1, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_pooling_agrees_with_torch(seed, rows, columns, dtype):
    x = torch.randn(2, 3, 2 * rows, 2 * columns, generator=torch.Generator().manual_seed(seed)).relu().to(dtype)
    assert torch.equal(max_pool(x.contiguous(memory_format=torch.channels_last)), F.max_pool2d(x, 3, 2, 1))


needs_int8 = pytest.mark.skipif(not is_int8_supported(), reason="8-bit kernels need an x86 processor")


@needs_int8
@given(seeds, st.integers(1, 700), st.sampled_from([1, 37, 5000]), st.booleans())
def test_int8_similarity_is_close(seed, rows, columns, vnni):
    generator = torch.Generator().manual_seed(seed)
    descriptors0, descriptors1 = (torch.randn(count, 64, generator=generator) / 4 for count in (rows, columns))
    with mock.patch("torch.cpu._is_vnni_supported", return_value=vnni):
        result = find_nearest_neighbors(descriptors0, descriptors1, int8=True)
    for side, expected, logits in zip(
        result,
        find_nearest_neighbors_reference(descriptors0, descriptors1),
        (descriptors0 @ descriptors1.T, descriptors1 @ descriptors0.T),
        strict=True,
    ):
        torch.testing.assert_close(logits.gather(1, side.indices[:, None])[:, 0], expected.logit, atol=0.06, rtol=0)
        torch.testing.assert_close(side.log_sum_exp, expected.log_sum_exp, atol=0.06, rtol=0)


@needs_int8
@given(
    seeds,
    st.sampled_from([(1, 1), (3, 1), (3, 2)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([(0, 0), (1e-3, 0), (1, -3), (1, 3), (500, 0)]),
)
def test_int8_convolution_is_close_at_any_range(seed, shape, dtype, spread_and_mean):
    generator, (side, stride), (spread, mean) = torch.Generator().manual_seed(seed), shape, spread_and_mean
    weight, bias = torch.randn(48, 32, side, side, generator=generator), torch.randn(48, generator=generator) / 1e3
    x = (torch.randn(2, 32, 9, 14, generator=generator) * spread + mean).to(dtype)
    layer, expected = Int8Conv(weight, bias, stride, side // 2), F.conv2d(x.float(), weight, bias, stride, side // 2)
    assert layer(x).dtype == dtype
    assert (layer(x) - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(layer(x)[1:], layer(x[1:]))


def test_reciprocal_matches_are_mutual_ones():
    generator = torch.Generator().manual_seed(0)
    descriptors0 = torch.randn(400, 16, generator=generator)
    descriptors1 = (descriptors0 + 0.7 * torch.randn(400, 16, generator=generator))[
        torch.randperm(400, generator=generator)
    ]
    mutual, reciprocal, union = (
        set(zip(*(x.tolist() for x in match_cells(descriptors0, descriptors1, rule)[:2]), strict=True))
        for rule in ("mutual", "reciprocal", "union")
    )
    assert reciprocal < mutual < union
    assert len(reciprocal) > len(mutual) / 4


@given(seeds, st.integers(0, 80), st.floats(0.01, 60))
def test_nearest_agrees_with_brute_force(seed, count, radius):
    rng = np.random.default_rng(seed)
    points, queries = rng.uniform(-50, 50, (count, 2)), rng.uniform(-120, 120, (60, 2))
    distances = np.c_[np.linalg.norm(queries[:, None] - points, axis=2), np.full(60, radius)]
    np.testing.assert_array_equal(find_nearest(points, queries, radius) % (count + 1), distances.argmin(1))


@given(seeds, st.floats(0.5, 30))
def test_suppression_keeps_a_maximal_set_of_distant_points(seed, radius):
    points = np.random.default_rng(seed).uniform(0, 100, (150, 2))
    keep = suppress_by_radius(points, radius)
    close = np.tril(np.linalg.norm(points[:, None] - points, axis=2) <= radius, -1)
    np.testing.assert_array_equal(keep, ~close[:, keep].any(1))


@given(seeds)
def test_local_fits_find_the_affine_map_among_outliers(seed):
    rng = np.random.default_rng(seed)
    affine = np.eye(2) + rng.uniform(-0.15, 0.15, (2, 2))
    xy0 = np.mgrid[:20, :20].reshape(2, -1).T * 8.0
    is_outlier = rng.random(400) < 0.4
    xy1 = np.where(is_outlier[:, None], rng.uniform(500, 2000, (400, 2)), xy0 @ affine.T + rng.uniform(-3, 3, (400, 2)))
    fits = fit_local_affine(xy0, xy1, 33, 7, 5)
    assert (fits.support[is_outlier] < 5).all()
    assert np.bincount(fits.component[~is_outlier]).max() > 0.95 * (~is_outlier).sum()
    assert np.median(abs(fits.affine[~is_outlier] - affine)) < 0.04
    assert np.median(abs(fits.xy1 - xy0 @ affine.T)[~is_outlier]) < 0.6


@pytest.mark.parametrize("scale", [1.0, 2.3])
def test_alignment_is_accurate_under_a_change_of_brightness(scale):
    rng = np.random.default_rng(0)
    source = cv2.normalize(cv2.GaussianBlur(rng.random((200, 200)), (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX)
    warp = scale * np.array([[1.05, 0.15, 3.3], [-0.1, 0.95, 12.7]])
    target = 0.5 * cv2.warpAffine(source, warp, (560, 560), flags=cv2.INTER_LANCZOS4) + 40
    xy0 = rng.uniform(30, 170, (200, 2))
    expected_xy = xy0 @ warp[:, :2].T + warp[:, 2]
    pyramids = (ImagePyramid.from_image(image.round().clip(0, 255).astype(np.uint8)) for image in (source, target))
    initial_affine = np.tile(warp[:, :2] + 0.05, (200, 1, 1))
    result = align_patches(
        *pyramids, xy0, expected_xy + scale * rng.uniform(-1, 1, (200, 2)), initial_affine, np.ones(200), 16
    )
    assert np.median(np.linalg.norm(result.xy - expected_xy, axis=1)) < 0.05 * scale
    assert np.median(result.correlation) > 0.98


def test_alignment_fails_safely_on_blank_images_and_non_finite_inputs():
    blank = ImagePyramid.from_image(np.zeros((20, 20), np.uint8))
    xy = np.array([[5, 5], [1e9, -1e9], [np.nan, np.inf]])
    affine = np.array([np.zeros((2, 2)), 1e9 * np.eye(2), np.full((2, 2), np.nan)])
    assert not (align_patches(blank, blank, xy, xy, affine, np.ones(3), 16).correlation > 0.5).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_points_have_no_neighbors(value):
    points = np.array([[value, 0], [5, 5], [0, value], [6, 5]])
    assert find_nearest(points, points, 3).tolist() == [-1, 1, -1, 3]
    assert suppress_by_radius(points, 3).tolist() == [True, True, True, False]
    assert find_nearest(points[:1], points, 3).tolist() == [-1] * 4


def test_dtypes_and_layouts_of_points_share_one_compiled_signature():
    points = np.arange(12.0).reshape(6, 2)
    for xy in (points, points.astype(int), np.asfortranarray(points, np.float32), points[::2]):
        assert find_nearest(xy, xy, 1).tolist() == list(range(len(xy)))
    read_only = np.frombuffer(points.astype(np.float32).tobytes(), np.float32).reshape(6, 2)
    assert find_nearest(read_only, read_only, 0.5).tolist() == list(range(6))
    assert len(neighbors._find_nearest.signatures) == len(neighbors._fill_index.signatures) == 1


def collect_chunks():
    chunks = []
    with mock.patch("torch.get_num_threads", return_value=4):
        run_in_parallel(lambda *chunk: chunks.append(chunk), 10, min_chunk_size=3)
    assert sorted(chunks) == [(0, 3), (3, 6), (6, 10)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_parallel_chunks_cover_the_range_also_after_a_fork():
    collect_chunks()
    process = multiprocessing.get_context("fork").Process(target=collect_chunks, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
