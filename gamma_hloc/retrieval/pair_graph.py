"""A connected graph of O(n) pairs from retrieval scores. Images are indices, in natural name order.

Scores are computed one row at a time, so memory is linear in the number of images too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from tqdm import tqdm

Edge = tuple[int, int]  # the smaller index first
ScoreFunction = Callable[[int], np.ndarray]  # an image's similarity to every image

MIN_VERIFIED_MATCHES = 30
_SEQUENCE_OVERLAP = 2  # successors that each image of a sequence is paired with
_MIN_LOOP_LENGTH = 10
_GPS_CANDIDATE_FACTOR = 5  # of `neighbor_count`: the images that count as nearby
_RANK_FUSION_OFFSET = 10
_IMAGES_PER_BRIDGE = 4


def propose_initial_edges(
    compute_scores: ScoreFunction,
    image_count: int,
    neighbor_count: int,
    *,
    positions: np.ndarray | None = None,
    is_sequence: bool = False,
) -> set[Edge]:
    """Return a maximum spanning tree, and each image with its `neighbor_count` nearest neighbors.

    `positions` (n, 3), NaN where unknown, add pairs of nearby images. A sequence gets consecutive pairs and loop
    closures. Without `is_sequence`, it is recognized by most images having their successor among their neighbors.
    """
    edges, sequence_edges, successor_count = set[Edge](), set[Edge](), 0
    is_pending = np.ones(image_count, bool)
    link_scores, links = np.full(image_count, -np.inf), np.zeros(image_count, int)  # Prim's algorithm
    for _ in _show_progress(image_count):
        index = int(np.flatnonzero(is_pending)[link_scores[is_pending].argmax()])
        is_pending[index] = False
        scores = compute_scores(index)
        neighbors = _rank_others(scores, index)[:neighbor_count].tolist()
        successor_count += index + 1 in neighbors
        nearby = [] if positions is None else _find_nearby(positions, scores, index, neighbor_count)
        edges |= _make_edges(index, [*neighbors, *nearby, int(links[index])])
        successors = range(index + 1, min(index + 1 + _SEQUENCE_OVERLAP, image_count))
        sequence_edges |= _make_edges(index, [*successors, *_find_loop_closure(scores, index, neighbor_count)])
        links[scores > link_scores] = index
        link_scores = np.maximum(link_scores, scores)
    return edges | sequence_edges if is_sequence or 2 * successor_count > image_count else edges


def propose_loop_closures(compute_scores: ScoreFunction, image_count: int, neighbor_count: int) -> set[Edge]:
    """Return each image of a sequence with the best image more than `neighbor_count` frames away."""
    return {
        edge
        for index in _show_progress(image_count)
        for edge in _make_edges(index, _find_loop_closure(compute_scores(index), index, neighbor_count))
    }


def propose_additional_edges(
    compute_scores: ScoreFunction, image_count: int, neighbor_count: int, match_counts: Mapping[Edge, int]
) -> set[Edge]:
    """Return untried pairs that the `match_counts` of a first round suggest.

    Each image gets up to `neighbor_count` of its verified neighbors' neighbors. Each connected component gets the
    most similar pairs that would join it to another.
    """
    graph: list[dict[int, int]] = [{} for _ in range(image_count)]
    tried: list[list[int]] = [[index] for index in range(image_count)]
    for edge, count in match_counts.items():
        for index, other in (edge, edge[::-1]):
            tried[index].append(other)
            if count >= MIN_VERIFIED_MATCHES:
                graph[index][other] = count
    labels = _label_components(graph)
    edges, bridges = set[Edge](), dict[int, list[tuple[float, int, int]]]()
    for index in _show_progress(image_count):
        scores = compute_scores(index)
        edges |= _make_edges(index, _rank_second_neighbors(graph, scores, index, tried[index])[:neighbor_count])
        is_candidate = labels != labels[index]
        is_candidate[tried[index]] = False
        candidates = np.flatnonzero(is_candidate)
        best = candidates[np.argsort(-scores[candidates], kind="stable")[:neighbor_count]]
        bridges.setdefault(labels[index], []).extend((-scores[other], index, other) for other in best.tolist())
    for label, size in Counter(labels).items():
        for _, index, other in sorted(bridges[label])[: max(neighbor_count, size // _IMAGES_PER_BRIDGE)]:
            edges |= _make_edges(index, [other])
    return edges


def _show_progress(image_count: int) -> Iterator[int]:
    yield from tqdm(range(image_count), desc="Selecting pairs", unit="image", delay=2)


def _make_edges(index: int, others: list[int]) -> set[Edge]:
    return {(min(index, other), max(index, other)) for other in others if other != index}


def _rank_others(scores: np.ndarray, index: int) -> np.ndarray:
    order = np.argsort(-scores, kind="stable")
    return order[order != index]


def _find_nearby(positions: np.ndarray, scores: np.ndarray, index: int, neighbor_count: int) -> list[int]:
    """Return the nearest images, for uniform terrain, and the most similar nearby ones, for repeated structure."""
    distances = np.linalg.norm(positions - positions[index], axis=1)
    distances[index] = np.nan
    nearby = np.lexsort((-scores, distances))[
        : min(np.isfinite(distances).sum(), _GPS_CANDIDATE_FACTOR * neighbor_count)
    ]
    count = -(-neighbor_count // 2)
    return [*nearby[:count].tolist(), *nearby[np.argsort(-scores[nearby], kind="stable")[:count]].tolist()]


def _find_loop_closure(scores: np.ndarray, index: int, neighbor_count: int) -> list[int]:
    """Return the best local maximum along the sequence, if any. The frames that lead up to `index` are never one."""
    radius = max(neighbor_count, _MIN_LOOP_LENGTH)
    scores = np.where(np.arange(len(scores)) == index, np.inf, scores)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(scores, radius), 2 * radius + 1)
    peaks = np.flatnonzero((scores >= windows.max(1)) & np.isfinite(scores))
    return [int(peaks[scores[peaks].argmax()])] if len(peaks) else []


def _rank_second_neighbors(graph: list[dict[int, int]], scores: np.ndarray, index: int, tried: list[int]) -> list[int]:
    """Order them by the reciprocal rank fusion of retrieval score and the strength of the paths that lead to them."""
    strengths = Counter[int]()
    for neighbor, count in graph[index].items():
        strengths.update({other: min(count, other_count) for other, other_count in graph[neighbor].items()})
    candidates = np.array(sorted(strengths.keys() - set(tried)), int)
    fused = np.zeros(len(candidates))
    for values in (scores[candidates], np.array([strengths[other] for other in candidates.tolist()])):
        fused[np.argsort(-values, kind="stable")] += 1 / (_RANK_FUSION_OFFSET + np.arange(len(candidates)))
    return candidates[np.argsort(-fused, kind="stable")].tolist()


def _label_components(graph: list[dict[int, int]]) -> np.ndarray:
    labels = np.full(len(graph), -1)
    for root in range(len(graph)):
        pending = [root]
        while pending:
            if labels[index := pending.pop()] < 0:
                labels[index] = root
                pending += graph[index]
    return labels
