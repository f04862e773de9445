import itertools
from functools import lru_cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import InputError
from gamma_hloc.pairs import generation
from gamma_hloc.pairs.ordering import order_pairs_in_tiles


def test_sequential_pairs_use_natural_order_and_pair_count_is_limited():
    assert generation.make_sequential_pairs(["f10", "f9", "f11"], 1) == [("f9", "f10"), ("f10", "f11")]
    with pytest.raises(InputError, match="limit"):
        generation.make_exhaustive_pairs(range(10**5))


@given(st.integers(20, 60), st.integers(6, 18))
def test_tiled_order_has_few_cache_misses(count, capacity):
    pairs = generation.make_exhaustive_pairs([str(index) for index in range(count)])
    ordered, load = order_pairs_in_tiles(pairs, capacity), lru_cache(capacity)(str)
    for name in itertools.chain(*ordered):
        load(name)
    assert sorted(ordered) == sorted(pairs)
    assert load.cache_info().misses < 2 * len(pairs) / capacity + 2 * count
