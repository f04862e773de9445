"""Orders of images and pairs that maximize the hit rate of a small cache."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gamma_hloc.utils.types import Graph, Pair


def build_graph(weights: Mapping[Pair, int]) -> Graph:
    graph: dict[str, dict[str, int]] = defaultdict(dict)
    for (name0, name1), weight in weights.items():
        graph[name0][name1] = graph[name1][name0] = weight
    return dict(graph)


def order_by_connectivity(graph: Graph) -> list[str]:
    """Start at the largest weighted degree, then always visit the image with most edge weight to the visited ones."""
    pending_weights = dict.fromkeys(graph, 0)
    queue = [(0, -sum(graph[name].values()), name) for name in graph]
    heapq.heapify(queue)
    order = []
    while queue:
        name = heapq.heappop(queue)[2]
        if pending_weights.pop(name, None) is None:
            continue
        order.append(name)
        for neighbor in graph[name].keys() & pending_weights.keys():
            pending_weights[neighbor] += graph[name][neighbor]
            heapq.heappush(queue, (-pending_weights[neighbor], 0, neighbor))
    return order


def order_pairs_in_tiles(pairs: Iterable[Pair], capacity: int) -> list[Pair]:
    """Order pairs so that long runs of them use at most `capacity` images."""
    weights = dict.fromkeys(pairs, 1)
    ranks = {name: rank for rank, name in enumerate(order_by_connectivity(build_graph(weights)))}
    tile_size = max(1, capacity * 2 // 3)

    def make_key(pair: Pair) -> tuple[int, int, int]:
        low, high = sorted((ranks[pair[0]], ranks[pair[1]]))
        return low // tile_size, high, low

    return sorted(weights, key=make_key)
