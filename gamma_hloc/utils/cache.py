"""A thread-safe LRU cache with a limit in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar


class HasByteSize(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=HasByteSize)


class Cache(Generic[T]):
    """Evicts the least recently used values. Concurrent requests for a key share one computation, or its exception."""

    def __init__(self, compute: Callable[[str], T], max_bytes: int) -> None:
        self._compute, self._max_bytes = compute, max_bytes
        self._entries: OrderedDict[str, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, key: str) -> T:
        with self._lock:
            is_new = key not in self._entries
            entry = self._entries.setdefault(key, Future())
            self._entries.move_to_end(key)
        if is_new:
            try:
                entry.set_result(self._compute(key))
            except BaseException as error:
                entry.set_exception(error)
        self._evict()  # on every call, since a value may have grown
        return entry.result()

    def _evict(self) -> None:
        with self._lock:
            sizes = {
                key: entry.result().nbytes
                for key, entry in self._entries.items()
                if entry.done() and not entry.exception()
            }
            total = sum(sizes.values())
            for key in list(sizes)[:-2]:  # the two most recent entries, a pair of images, are never evicted
                if total <= self._max_bytes:
                    break
                total -= sizes[key]
                del self._entries[key]
