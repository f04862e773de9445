"""Running a function or a program in a separate process, and measuring its time and peak memory."""

import multiprocessing
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import psutil

from gamma_hloc.utils.process import configure_allocator

T = TypeVar("T")
_SAMPLING_SECONDS = 0.1


class Measurement(NamedTuple, Generic[T]):
    result: T
    seconds: float  # wall time, including start-up and imports
    peak_mb: float  # the summed resident memory of the process and its descendants


def _sample_peak_memory(process: psutil.Process, finished: threading.Event) -> float:
    peak_bytes = 0
    while not finished.wait(_SAMPLING_SECONDS):
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, sum(x.memory_info().rss for x in (process, *process.children(recursive=True))))
    return peak_bytes / 2**20


def _measure(pid: int, wait_for_result: Callable[[], T], start_time: float) -> Measurement[T]:
    finished = threading.Event()
    with ThreadPoolExecutor(1) as sampler:
        peak_mb = sampler.submit(_sample_peak_memory, psutil.Process(pid), finished)
        try:
            result, seconds = wait_for_result(), time.perf_counter() - start_time
        finally:
            finished.set()
    return Measurement(result, seconds, peak_mb.result())


def run_isolated(function: Callable[..., T], *arguments: Any) -> Measurement[T]:
    """Call a picklable function in a new interpreter. Its exceptions propagate."""
    start_time = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_allocator) as pool:
        return _measure(pool.submit(os.getpid).result(), pool.submit(function, *arguments).result, start_time)


def measure_command(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Measurement[int]:
    """Run a program with additional environment variables, and discard its stdout. The result is its exit code."""
    start_time, variables = time.perf_counter(), {**os.environ, **(environment or {})}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=variables) as process:
        return _measure(process.pid, process.wait, start_time)
