import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.retrieval.pair_graph import propose_additional_edges, propose_initial_edges, propose_loop_closures


def is_connected(edges, count):
    laplacian = np.zeros((count, count))
    for index0, index1 in edges:
        laplacian[index0, index1] = laplacian[index1, index0] = -1
    return np.linalg.matrix_rank(laplacian - np.diag(laplacian.sum(1))) == count - 1


def make_loop_scores(count):
    """Return the scores of a sequence whose last 5 frames weakly resemble its first 5."""
    scores = 1 / (1 + abs(np.subtract.outer(np.arange(count), np.arange(count))))
    for index in range(5):
        scores[index, count - 5 + index] = scores[count - 5 + index, index] = 0.1
    return scores


@given(st.integers(2, 60), st.integers(1, 6), st.integers(0, 100), st.booleans())
def test_graph_is_connected_and_linear_in_size(count, neighbor_count, seed, is_tied):
    rng = np.random.default_rng(seed)
    scenes = rng.integers(0, 5, count)
    scores = np.equal.outer(scenes, scenes) * (1.0 if is_tied else rng.random((count, count)))
    edges = propose_initial_edges(scores.__getitem__, count, neighbor_count)
    assert is_connected(edges, count)
    assert all(index0 < index1 for index0, index1 in edges)
    assert len(edges) <= (neighbor_count + 4) * count
    match_counts = {edge: 100 * int(scenes[edge[0]] == scenes[edge[1]]) for edge in edges}
    additional = propose_additional_edges(scores.__getitem__, count, neighbor_count, match_counts)
    assert additional.isdisjoint(edges)
    assert len(additional) <= 2 * neighbor_count * count


def test_sequence_is_recognized_and_its_loop_closed():
    scores = make_loop_scores(80)
    closures = {(index, 75 + index) for index in range(5)}
    assert closures <= propose_initial_edges(scores.__getitem__, 80, 4)
    assert propose_loop_closures(scores.__getitem__, 80, 4) == closures
    order = np.random.default_rng(0).permutation(80)
    shuffled = scores[np.ix_(order, order)].__getitem__
    successors = {(index, index + 1) for index in range(79)}
    assert len(successors & propose_initial_edges(shuffled, 80, 4)) < 15
    assert successors <= propose_initial_edges(shuffled, 80, 4, is_sequence=True)


def test_gps_pairs_adjacent_images_whose_scores_are_noise():
    rng = np.random.default_rng(0)
    order, positions = rng.permutation(100), np.full((110, 3), np.nan)  # the last 10 have no tag
    positions[order] = np.arange(100)[:, None] * (10.0, 0, 0)
    edges = propose_initial_edges(rng.random((110, 110)).__getitem__, 110, 4, positions=positions)
    assert {tuple(sorted(pair)) for pair in itertools.pairwise(order)} <= edges
    assert is_connected(edges, 110)


def test_second_round_follows_verified_pairs_and_joins_components():
    scores = np.full((7, 7), 0.1)
    scores[2, 4] = scores[4, 2] = scores[6, 5] = scores[5, 6] = 0.2
    match_counts = {(0, 1): 500, (1, 2): 400, (3, 4): 300, (4, 5): 300, (2, 3): 0, (0, 6): 5}
    assert propose_additional_edges(scores.__getitem__, 7, 1, match_counts) == {(0, 2), (3, 5), (2, 4), (5, 6)}
