"""Training pairs with a baseline too wide to match directly: the matches of A and B, composed with those of B and C."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.geometry.matches import Matches, matmul_2x2
from gamma_hloc.matching.verification import estimate_fundamental_matrix
from gamma_hloc.pairs.ordering import build_graph
from gamma_hloc.utils.types import Pair

_TRANSFER_RADIUS, _INLIER_THRESHOLD = 7.0, 1.5  # pixels of an image with a long side of 800
_MIN_MATCHES, _MIN_INLIER_RATIO = 120, 0.8
_ROUNDS = 2  # each can double the length of a chain
_CANDIDATES_PER_PAIR = 3  # per round and requested pair


def compute_obliqueness(matches: Matches) -> float:
    """Return the median deviation of the local affine maps from the pair's mean scale and rotation."""
    a, b, c, d = matches.affine.reshape(-1, 4).T
    conformal, anticonformal = a + d + 1j * (c - b), a - d + 1j * (c + b)
    mean_conformal = conformal.mean()
    return float(
        np.median(np.hypot(abs(conformal - mean_conformal), abs(anticonformal))) / max(abs(mean_conformal), 1e-6)
    )


def _compose_matches(first: Matches, second: Matches, middle_pixel_scale: float, pixel_scale: float) -> Matches:
    """Return the epipolar inliers of the composed matches, or no matches if the inlier ratio is low."""
    index, transferred = second.transfer_points(first.xy1, _TRANSFER_RADIUS * middle_pixel_scale)
    first = first[index]
    chain = Matches(
        first.xy0,
        transferred.xy1,
        first.confidence * transferred.confidence,
        matmul_2x2(transferred.affine, first.affine),
    )
    if len(chain) < _MIN_MATCHES or (fundamental := estimate_fundamental_matrix(chain, pixel_scale)) is None:
        return Matches.empty()
    is_inlier = compute_sampson_distances(fundamental, chain.xy0, chain.xy1) < _INLIER_THRESHOLD * pixel_scale
    return chain[is_inlier] if is_inlier.mean() >= _MIN_INLIER_RATIO else Matches.empty()


def chain_pairs(
    direct: Mapping[Pair, Matches], pixel_scale: Callable[[str], float], max_pairs: int
) -> dict[Pair, Matches]:
    """Return up to `max_pairs` new pairs, most oblique first. `pixel_scale` gives 1/800 of an image's long side."""
    known, rng = dict(direct), np.random.default_rng(0)

    def get_matches(name0: str, name1: str) -> Matches:
        return known[name0, name1] if (name0, name1) in known else known[name1, name0].swap_images()

    for _ in range(_ROUNDS):
        graph = build_graph(dict.fromkeys(known, 1))
        paths = [(a, b, c) for b in graph for a, c in itertools.combinations(sorted(graph[b]), 2) if c not in graph[a]]
        for a, b, c in (paths[i] for i in rng.permutation(len(paths))[: _CANDIDATES_PER_PAIR * max_pairs]):
            matches = _compose_matches(
                get_matches(a, b), get_matches(b, c), pixel_scale(b), max(pixel_scale(a), pixel_scale(c))
            )
            if len(matches) > len(known.get((a, c), ())):
                known[a, c] = matches
    by_obliqueness = sorted(known.keys() - direct.keys(), key=lambda pair: (-compute_obliqueness(known[pair]), pair))
    return {pair: known[pair] for pair in by_obliqueness[:max_pairs]}
