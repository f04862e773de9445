"""Generating and normalizing lists of image pairs."""

import itertools
import re
from collections.abc import Iterable, Sequence

from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

MAX_PAIRS = 5_000_000


def check_pair_count(count: int) -> None:
    if count > MAX_PAIRS:
        raise InputError(
            f"more than the limit of {MAX_PAIRS:,} pairs; choose pairs by sequence, covisibility or retrieval, "
            "with fewer neighbours"
        )


def deduplicate_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    """Return the pairs sorted, without self pairs, and in one direction each."""
    unique = set(pairs)
    return sorted((name0, name1) for name0, name1 in unique if name0 < name1 or (name1, name0) not in unique)


def get_image_names(pairs: Iterable[Pair]) -> list[str]:
    return sorted({name for pair in pairs for name in pair})


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort numbers by value: frame9 precedes frame10."""

    def make_key(name: str) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    return sorted(names, key=make_key)


def make_exhaustive_pairs(names: Sequence[str]) -> list[Pair]:
    check_pair_count(len(names) * (len(names) - 1) // 2)
    return list(itertools.combinations(names, 2))


def make_sequential_pairs(names: Sequence[str], neighbor_count: int) -> list[Pair]:
    """Pair each image with its `neighbor_count` successors in natural order."""
    check_pair_count(len(names) * min(neighbor_count, len(names)))
    ordered = sort_naturally(names)
    return [(name, other) for index, name in enumerate(ordered, 1) for other in ordered[index : index + neighbor_count]]
