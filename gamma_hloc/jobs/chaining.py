"""Matching pairs of a sequence without the network.

In name order, the matches of (a, b) and (b, c) predict those of (a, c), and patch alignment between a and c verifies
and refines them. A pair with too few aligned matches goes to the network, so an unordered collection loses nothing.

Only pairs of near neighbors and chained pairs serve as links. Neither depends on what the network has matched
meanwhile, so a resumed or sharded job gives the same results.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.geometry.matches import Matches, matmul_2x2
from gamma_hloc.io import h5
from gamma_hloc.jobs.match_provider import JobMatchProvider
from gamma_hloc.kernels.align import compute_affine_scale
from gamma_hloc.matching.refinement import REFERENCE_ALIGNMENT_ERROR
from gamma_hloc.pairs.generation import get_image_names, sort_naturally
from gamma_hloc.tracks.keypoints import TRANSFER_RADIUS
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.types import Pair

_MIN_IMAGES = 8  # a smaller job gains little
_MAX_NEIGHBOR_GAP = 2  # in name order; these pairs always go to the network
_MIN_MATCHES = 500  # that align precisely
_MIN_CORRELATION, _MAX_ERROR = 0.7, 0.4  # of a precise alignment
_PATCH_SPACING = 0.55  # in network pixels


def allows_chaining(config: MatcherConfig) -> bool:
    return config.chain_pairs and config.verify and config.refine and not config.windows


class ChainGraph:
    """The pairs of a job that other pairs of it could predict. Internally, a pair is two increasing image indices."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._names = sort_naturally(get_image_names(pairs))
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._pairs = {self._get_edge(pair): pair for pair in pairs if len(self._names) >= _MIN_IMAGES}
        self._intermediates: dict[tuple[int, int], list[int]] = {}  # in an order in which links precede their pairs
        for first, last in sorted(self._pairs, key=lambda edge: (edge[1], -edge[0])):
            if last - first > _MAX_NEIGHBOR_GAP:
                candidates = range(first + 1, first + 1 + _MAX_NEIGHBOR_GAP)
                if middles := [
                    index for index in candidates if self._is_link(first, index) and self._is_link(index, last)
                ]:
                    self._intermediates[first, last] = middles

    def _get_edge(self, pair: Pair) -> tuple[int, int]:
        index0, index1 = self._indices[pair[0]], self._indices[pair[1]]
        return min(index0, index1), max(index0, index1)

    def _is_link(self, first: int, last: int) -> bool:
        return (first, last) in (self._pairs if last - first <= _MAX_NEIGHBOR_GAP else self._intermediates)

    def find_dependencies(self, pairs: Iterable[Pair]) -> tuple[list[Pair], list[Pair]]:
        """Return the neighbor pairs to match and then the pairs to chain, in order, for a result on all of `pairs`."""
        required = {edge for edge in map(self._get_edge, pairs) if edge in self._intermediates}
        for (first, last), middles in reversed(self._intermediates.items()):
            if (first, last) in required:
                required.update(link for middle in middles for link in ((first, middle), (middle, last)))
        neighbors = [self._pairs[edge] for edge in sorted(required - self._intermediates.keys())]
        return neighbors, [self._pairs[edge] for edge in self._intermediates if edge in required]

    def chain_pairs(self, pairs: Sequence[Pair], provider: JobMatchProvider) -> Iterator[Pair]:
        """Try to chain the ordered `pairs` into the journal, and yield those that succeed."""
        counts: dict[tuple[int, int], int] = {}  # of the chained pairs; 0 for a failure

        def count_matches(first: int, last: int) -> int:
            is_neighbor = last - first <= _MAX_NEIGHBOR_GAP
            return (provider.count_matches(self._pairs[first, last]) or 0) if is_neighbor else counts[first, last]

        def chain_pair(first: int, last: int) -> list[np.ndarray]:
            support, middle = max(
                (min(count_matches(first, middle), count_matches(middle, last)), middle)
                for middle in self._intermediates[first, last]
            )
            if support < _MIN_MATCHES:
                return [np.array([0])]
            name0, name1 = self._names[first], self._names[last]
            provider.images.prefetch([name0, *self._names[last : last + 3]])
            if not len(matches := chain_matches(provider, name0, self._names[middle], name1)):
                return [np.array([0])]
            provider.save_matches(
                self._pairs[first, last], h5.serialize_matches(h5.orient_matches((name0, name1), matches))
            )
            return [np.array([len(matches)])]

        for pair in pairs:
            edge, key = self._get_edge(pair), compute_digest("chained", provider.make_pair_key(pair))
            counts[edge] = provider.journal.get_or_compute(key, partial(chain_pair, *edge))[0].item()
            if counts[edge]:
                yield pair


def chain_matches(provider: JobMatchProvider, name0: str, intermediate: str, name1: str) -> Matches:
    """Return the matches of `name0` and `name1` that follow from those with `intermediate`, or none if few align."""
    first, radius = provider.get_matches(name0, intermediate), TRANSFER_RADIUS * provider.get_pixel_scale(intermediate)
    index, second = provider.get_matches(intermediate, name1).transfer_points(first.xy1, radius)
    first = first[index]
    initial = Matches(first.xy0, second.xy1, first.confidence, matmul_2x2(second.affine, first.affine))
    spacing = np.maximum(
        max(1, _PATCH_SPACING * provider.get_pixel_scale(name0)), 1 / compute_affine_scale(initial.affine)
    )
    aligned = provider.align(name0, name1, initial, spacing)
    confidence = first.confidence / (1 + (aligned.error / (2 * REFERENCE_ALIGNMENT_ERROR)) ** 2)
    matches = replace(aligned.matches, confidence=confidence.astype(np.float32))
    is_precise = aligned.valid & (aligned.error < _MAX_ERROR) & (aligned.correlation > _MIN_CORRELATION)
    if np.count_nonzero(is_precise) < _MIN_MATCHES:
        return Matches.empty()
    return matches[aligned.valid & np.isfinite(aligned.error)].sort_by_confidence()
