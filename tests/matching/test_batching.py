import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gamma_hloc.matching.batching import DynamicBatcher


class RecordingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch_sizes = []

    def forward(self, x, y):
        self.batch_sizes.append(len(x))
        if x.min() < 0:
            raise ValueError("negative")
        return x + y, x * y


class BarrierLock:
    """A lock that no thread acquires before all of them have queued their requests."""

    def __init__(self, thread_count):
        self.barrier, self.lock = threading.Barrier(thread_count, timeout=60), threading.Lock()

    def __enter__(self):
        self.barrier.wait()
        self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


def call_concurrently(inputs, batch_size):
    batcher = DynamicBatcher(RecordingModule(), batch_size)
    batcher._lock = BarrierLock(len(inputs))
    with ThreadPoolExecutor(len(inputs)) as pool:
        futures = [pool.submit(batcher, x, 2 * x) for x in inputs]
    return batcher.module.batch_sizes, futures


def test_calls_with_equal_shapes_share_padded_batches():
    inputs = [torch.full((1, 2 + index % 2), float(index)) for index in range(9)]
    batch_sizes, futures = call_concurrently(inputs, 3)
    for x, future in zip(inputs, futures, strict=True):
        torch.testing.assert_close(future.result(), (3 * x, 2 * x * x))
    assert batch_sizes == [3] * 4  # five calls with one shape and four with the other


def test_an_exception_reaches_every_caller_in_the_batch():
    batch_sizes, futures = call_concurrently([-torch.ones(1, 2)] * 4, 4)
    assert batch_sizes == [4]
    for future in futures:
        with pytest.raises(ValueError, match="negative"):
            future.result()
