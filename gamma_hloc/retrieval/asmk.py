"""The binarized aggregated selective match kernel (ASMK; Tolias, Avrithis and Jégou, ICCV 2013)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gamma_hloc.kernels.jit import jit_inline, jit_kernel
from gamma_hloc.retrieval.descriptors import normalize_rows

_CODE_BITS = 128
_MAX_WORDS, _MIN_SAMPLES_PER_WORD = 4096, 10
_KMEANS_ITERATIONS = 6
_ASSIGNMENT_CHUNK = 2048
# Images are more often upright than not, and the maximum over rotations also raises the scores of unrelated ones.
_ROTATED_WEIGHT = 0.9


class Signature(NamedTuple):
    """One image: the visual words that it contains, and the signs of its summed residuals in each."""

    words: np.ndarray  # (W,) uint16, ascending
    codes: np.ndarray  # (W, 2) uint64

    @classmethod
    def empty(cls) -> "Signature":
        return cls(np.zeros(0, np.uint16), np.zeros((0, 2), np.uint64))


class Vocabulary(NamedTuple):
    mean: np.ndarray  # (C,)
    whitening: np.ndarray  # (C, D), with D <= 128
    centroids: np.ndarray  # (K, D), of unit length

    @classmethod
    def fit(cls, descriptors: np.ndarray) -> "Vocabulary":
        """Whiten (N, C) `descriptors` by PCA and cluster them by seeded spherical k-means. N must be positive."""
        mean = descriptors.mean(0)
        centered = descriptors - mean
        variances, axes = np.linalg.eigh((centered.T @ centered).astype(float) / len(centered))
        whitening = axes / np.sqrt(variances.clip(0) + 1e-3 * variances.mean() + 1e-12)
        whitening = whitening[:, ::-1][:, :_CODE_BITS].astype(np.float32)
        samples = normalize_rows(centered @ whitening)
        word_count = int(np.clip(len(samples) // _MIN_SAMPLES_PER_WORD, 1, _MAX_WORDS))
        centroids = samples[np.random.default_rng(0).choice(len(samples), word_count, replace=False)]
        for _ in range(_KMEANS_ITERATIONS):
            words, sums = _sum_by_word(samples, centroids)
            centroids[words] = normalize_rows(sums)
        return cls(mean, whitening, centroids)

    def encode(self, descriptors: np.ndarray) -> Signature:
        if not len(descriptors):
            return Signature.empty()
        words, sums = _sum_by_word(normalize_rows((descriptors - self.mean) @ self.whitening), self.centroids)
        centroids = self.centroids[words]
        residuals = sums - centroids * (sums * centroids).sum(1, keepdims=True)
        bits = np.pad(residuals > 0, ((0, 0), (0, _CODE_BITS - residuals.shape[1])))
        return Signature(words.astype(np.uint16), np.packbits(bits, axis=1).view(np.uint64))


def _sum_by_word(descriptors: np.ndarray, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the words that are nearest to any descriptor, and the sum of the descriptors of each."""
    # torch's product respects the thread count of a worker; NumPy's would use every core.
    chunks = torch.from_numpy(descriptors).split(_ASSIGNMENT_CHUNK)
    assignment = np.concatenate([(chunk @ torch.from_numpy(centroids).T).numpy().argmax(1) for chunk in chunks])
    order = np.argsort(assignment, kind="stable")
    words, starts = np.unique(assignment[order], return_index=True)
    return words, np.add.reduceat(descriptors[order], starts)


class InvertedIndex:
    """The signatures of a set of images, by visual word. It is read-only, so threads may share it."""

    def __init__(self, vocabulary: Vocabulary, signatures: Sequence[Signature]) -> None:
        self.vocabulary = vocabulary
        self._word_counts = np.array([len(signature.words) for signature in signatures])
        words = np.concatenate([signature.words for signature in signatures])
        order = np.argsort(words, kind="stable")
        self._offsets = np.searchsorted(words[order], np.arange(len(vocabulary.centroids) + 1))
        self._image_indices = np.repeat(np.arange(len(signatures), dtype=np.int32), self._word_counts)[order]
        self._codes = np.concatenate([signature.codes for signature in signatures])[order]
        cosines = 1 - 2 * np.arange(_CODE_BITS + 1) / vocabulary.whitening.shape[1]
        self._selectivity = cosines.clip(0) ** 2  # by Hamming distance

    def compute_scores(self, rotations: Sequence[Signature]) -> np.ndarray:
        """Return each indexed image's similarity, in [0, 1], to a query's `rotations`, the upright one first."""
        best = np.zeros(len(self._word_counts))
        for index, (words, codes) in enumerate(rotations):
            scores = np.zeros_like(best)
            _accumulate_votes(words, codes, self._offsets, self._image_indices, self._codes, self._selectivity, scores)
            scores /= np.sqrt(np.maximum(len(words) * self._word_counts, 1))
            best = np.maximum(best, scores * (_ROTATED_WEIGHT if index else 1))
        return best


@jit_inline
def _count_bits(x: Any) -> Any:
    """LLVM compiles this idiom to one instruction."""
    x = x - ((x >> np.uint64(1)) & np.uint64(0x5555555555555555))
    x = (x & np.uint64(0x3333333333333333)) + ((x >> np.uint64(2)) & np.uint64(0x3333333333333333))
    x = (x + (x >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (x * np.uint64(0x0101010101010101)) >> np.uint64(56)


@jit_kernel
def _accumulate_votes(
    query_words: np.ndarray,
    query_codes: np.ndarray,
    offsets: np.ndarray,
    image_indices: np.ndarray,
    codes: np.ndarray,
    selectivity: np.ndarray,
    scores: np.ndarray,
) -> None:
    for index, word in enumerate(query_words):
        low, high = query_codes[index, 0], query_codes[index, 1]
        for entry in range(offsets[word], offsets[word + 1]):
            distance = _count_bits(low ^ codes[entry, 0]) + _count_bits(high ^ codes[entry, 1])
            scores[image_indices[entry]] += selectivity[distance]
