"""Running a job's pairs on all cores: one worker thread a core, in groups of four a process.

Threads share a cache of image features, but they also share the GIL, which limits them to about four. Further workers
run in child processes of this module. Unlike `multiprocessing`, these neither fork nor import the caller's script.
"""

import logging
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import IO, Any, Generic, TypeVar

import torch

from gamma_hloc.utils.process import configure_allocator, configure_garbage_collector, limit_kernel_cache

logger = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
THREADS_PER_PROCESS = 4
MIN_REMAINING_SECONDS = 10.0  # of work that repays the start of child processes
_TIMED_RESULT_COUNT = 8


class WorkQueue(Generic[T]):
    """Work stealing: each process takes a contiguous run of the items, which keeps its cache effective."""

    def __init__(self, items: Sequence[T]) -> None:
        self._runs = {0: deque(items)}
        self._lock = threading.Lock()

    def take(self, process_index: int) -> T | None:
        """Return the process's next item. A process without items takes over the second half of the longest run."""
        with self._lock:
            run = self._runs.setdefault(process_index, deque())
            if not run:
                longest = max(self._runs.values(), key=len)
                run.extendleft([longest.pop() for _ in range(math.ceil(len(longest) / 2))])
            return run.popleft() if run else None

    def clear(self) -> None:
        with self._lock:
            self._runs.clear()


def _send(stream: IO[bytes], value: object) -> None:
    stream.write(pickle.dumps(value))
    stream.flush()


class _WorkerPool(Generic[T, R]):
    def __init__(self, task: Callable[[T], R], items: Sequence[T], worker_count: int) -> None:
        self._task, self._work = task, WorkQueue(items)
        self._worker_count, self._core_count = worker_count, torch.get_num_threads()
        self._results: queue.SimpleQueue[R | BaseException] = queue.SimpleQueue()
        self._is_closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._executor = ThreadPoolExecutor(2 * worker_count)
        thread_count = min(worker_count, THREADS_PER_PROCESS)
        self._torch_thread_count = max(1, self._core_count // thread_count)
        for _ in range(thread_count):
            self._submit(self._run_thread)

    def get_result(self) -> R:
        if isinstance(result := self._results.get(), BaseException):
            raise result
        return result

    def start_processes(self) -> None:
        self._torch_thread_count = max(1, self._core_count // self._worker_count)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        for index, first in enumerate(range(THREADS_PER_PROCESS, self._worker_count, THREADS_PER_PROCESS), 1):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the parent alone
            )
            self._processes.append(process)
            self._submit(self._feed_process, process, index, min(THREADS_PER_PROCESS, self._worker_count - first))

    def close(self) -> None:
        self._is_closed = True
        self._work.clear()
        for process in self._processes:
            process.kill()
        self._executor.shutdown()
        for process in self._processes:
            with suppress(BrokenPipeError), process:  # closes the pipes and waits
                pass
        torch.set_num_threads(self._core_count)

    def _submit(self, function: Callable[..., None], *arguments: Any) -> None:
        def run_and_report() -> None:
            try:
                function(*arguments)
            except BaseException as error:
                self._results.put(error)

        self._executor.submit(run_and_report)

    def _run_item(self, item: T) -> None:
        if torch.get_num_threads() != self._torch_thread_count:
            torch.set_num_threads(self._torch_thread_count)
        self._results.put(self._task(item))

    def _run_thread(self) -> None:
        while (item := self._work.take(0)) is not None:
            self._run_item(item)

    def _feed_process(self, process: Any, process_index: int, thread_count: int) -> None:
        pending: list[T] = []
        try:
            _send(process.stdin, (self._task, thread_count, self._torch_thread_count))
            pickle.load(process.stdout)  # the process is ready
            while True:
                while len(pending) <= thread_count and (item := self._work.take(process_index)) is not None:
                    pending.append(item)
                    _send(process.stdin, item)
                if not pending:
                    return
                item, result = pickle.load(process.stdout)
                pending.remove(item)
                self._results.put(result)
        except (EOFError, OSError, pickle.UnpicklingError):
            if not self._is_closed:
                process.kill()
                logger.warning("A worker process exited with status %s; the others take its work", process.wait())
        for item in pending:
            if not self._is_closed:
                self._run_item(item)


def map_in_workers(task: Callable[[T], R], items: Sequence[T], worker_count: int) -> Generator[R, None, None]:
    """Yield `task(item)` for all `items`, in the order of completion. `task` must be thread-safe and picklable.

    Child processes start once the measured rate shows enough remaining work. By then Numba's cache is filled, too.
    """
    if not items:
        return
    with ExitStack() as stack:
        pool = _WorkerPool(task, items, min(worker_count, len(items)))
        stack.callback(pool.close)
        completion_times: deque[float] = deque(maxlen=_TIMED_RESULT_COUNT + 1)
        needs_processes = worker_count > THREADS_PER_PROCESS
        for remaining_count in reversed(range(len(items))):
            yield pool.get_result()
            completion_times.append(time.monotonic())
            if needs_processes and len(completion_times) > _TIMED_RESULT_COUNT:
                seconds_per_item = (completion_times[-1] - completion_times[0]) / _TIMED_RESULT_COUNT
                if remaining_count * seconds_per_item >= MIN_REMAINING_SECONDS:
                    needs_processes = False
                    pool.start_processes()


def _serve_parent() -> None:
    """Run the items that arrive on stdin until it closes, which it also does when the parent is killed."""
    requests, responses = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    configure_allocator()
    limit_kernel_cache()
    configure_garbage_collector()
    lock = threading.Lock()

    def run_item(item: object) -> None:
        try:
            result = task(item)
            with lock:
                _send(responses, (item, result))
        except BrokenPipeError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        task, thread_count, torch_thread_count = pickle.load(requests)
        executor = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(torch_thread_count,))
        _send(responses, None)
        while True:
            executor.submit(run_item, pickle.load(requests))
    os._exit(0)


if __name__ == "__main__":
    _serve_parent()
