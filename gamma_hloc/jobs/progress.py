"""A progress bar that reports Numba's compilation and excludes it from the rate."""

import threading
from time import monotonic
from typing import Any

from numba.core import event
from tqdm import tqdm

COMPILING_LABEL = "compiling kernels, first run only"


class _CompileListener(event.Listener):
    """Numba emits these events for real compilations only, not for loads from its cache. They nest."""

    def __init__(self, bar: "ProgressBar") -> None:
        self._bar, self._lock = bar, threading.Lock()
        self._depth, self._start_time, self._total_seconds = 0, 0.0, 0.0

    @property
    def is_compiling(self) -> bool:
        return self._depth > 0

    @property
    def seconds(self) -> float:
        return self._total_seconds + (monotonic() - self._start_time if self.is_compiling else 0)

    def on_start(self, _: event.Event) -> None:
        with self._lock:
            if not self.is_compiling:
                self._start_time = monotonic()
            self._depth += 1
        if self._depth == 1:
            self._bar.show_compilation()

    def on_end(self, _: event.Event) -> None:
        with self._lock:
            if self._depth == 1:
                self._total_seconds = self.seconds
            self._depth = max(0, self._depth - 1)


class ProgressBar(tqdm):
    """Use it as a context manager, which listens to Numba. The arguments are tqdm's."""

    _has_announced = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._listener = _CompileListener(self)
        super().__init__(*args, **kwargs)

    def __enter__(self) -> "ProgressBar":
        event.register("numba:compile", self._listener)
        return self

    def __exit__(self, *exception: Any) -> None:
        event.unregister("numba:compile", self._listener)
        super().__exit__(*exception)

    def show_compilation(self) -> None:
        if self.disable:
            return
        if not ProgressBar._has_announced:
            ProgressBar._has_announced = True
            self.write("Compiling kernels for this processor. Later runs load them from Numba's cache.", file=self.fp)
        self.delay = 0
        self.refresh()

    @property
    def format_dict(self) -> dict[str, Any]:
        values = super().format_dict
        if self._listener.is_compiling:
            values["postfix"] = COMPILING_LABEL
        if self._listener.seconds:
            values["rate"] = (self.n - self.initial) / max(values["elapsed"] - self._listener.seconds, 1e-3)
        return values
