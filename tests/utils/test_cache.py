import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.utils.cache import Cache


@given(st.lists(st.sampled_from("abcdef"), max_size=40), st.integers(0, 6))
def test_misses_are_those_of_an_lru_cache_of_at_least_two_entries(keys, capacity):
    misses, expected_misses = [], []
    cache = Cache(lambda key: misses.append(key) or np.zeros(10, np.uint8), 10 * capacity)
    reference = lru_cache(max(capacity, 2))(expected_misses.append)
    for key in keys:
        cache(key)
        reference(key)
    assert misses == expected_misses


def test_concurrent_requests_share_one_computation_and_its_exception():
    calls, barrier = [], threading.Barrier(4, timeout=60)

    def fail(key):
        calls.append(key)
        raise LookupError(key)

    def request(_):
        barrier.wait()
        with pytest.raises(LookupError, match="key"):
            cache("key")

    cache = Cache(fail, 100)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(request, range(4)))
    assert calls == ["key"]
