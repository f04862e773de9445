import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.retrieval.asmk import InvertedIndex, Signature, Vocabulary
from gamma_hloc.retrieval.descriptors import normalize_rows


def make_images(seed, width):
    """Return 8 sets of noisy descriptors. Consecutive sets share 60 of their 100."""
    rng = np.random.default_rng(seed)
    scene = rng.normal(size=(380, width))
    views = (scene[start : start + 100] + rng.normal(0, 0.1, (100, width)) for start in range(0, 320, 40))
    return [normalize_rows(view.astype(np.float32)) for view in views]


def compute_reference_score(signature0, signature1, bit_count):
    _, indices0, indices1 = np.intersect1d(signature0.words, signature1.words, return_indices=True)
    distances = np.bitwise_count(signature0.codes[indices0] ^ signature1.codes[indices1]).sum(1).astype(float)
    return ((1 - 2 * distances / bit_count).clip(0) ** 2).sum() / np.sqrt(len(signature0.words) * len(signature1.words))


@given(seed=st.integers(0, 1000), width=st.sampled_from([64, 128, 256]))
def test_scores_equal_the_kernel_and_rank_overlapping_images_first(seed, width):
    images = make_images(seed, width)
    vocabulary = Vocabulary.fit(np.concatenate(images))
    signatures = list(map(vocabulary.encode, images))
    scores = InvertedIndex(vocabulary, signatures).compute_scores([signatures[3]])
    expected = [compute_reference_score(signatures[3], other, min(width, 128)) for other in signatures]
    np.testing.assert_allclose(scores, expected)
    assert scores[3] == pytest.approx(1)
    assert set(np.argsort(-scores)[:3]) == {2, 3, 4}


def test_degenerate_images_score_zero():
    vocabulary = Vocabulary.fit(np.ones((1, 128), np.float32))
    signatures = [vocabulary.encode(np.zeros((0, 128), np.float32)), Signature.empty()]
    assert InvertedIndex(vocabulary, signatures).compute_scores(signatures).tolist() == [0, 0]
