"""A thread pool that divides torch's threads among tasks, so that their serial steps also run in parallel."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
_MAX_WORKERS = 4  # each holds a network's activations; further cores become torch threads within the tasks
_QUEUED_TASKS_PER_WORKER = 12  # so that one slow task does not leave the other workers idle


def map_in_threads(task: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
    """Yield each item with its result, in order."""
    thread_count = torch.get_num_threads()
    worker_count = max(1, min(thread_count, _MAX_WORKERS, len(items)))
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    pending: deque[tuple[T, Future[R]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(task, item)))
            if len(pending) > _QUEUED_TASKS_PER_WORKER * worker_count:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for item, future in pending:
            yield item, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
