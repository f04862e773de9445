import io

import numba
import pytest
import tqdm.std

from gamma_hloc.jobs import progress


def test_compilation_is_shown_and_excluded_from_the_eta(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    output = io.StringIO()
    with progress.ProgressBar(total=11, file=output, delay=0.5) as bar:
        with numba.core.event.trigger_event("numba:compile"), numba.core.event.trigger_event("numba:compile"):
            assert progress.COMPILING_LABEL in output.getvalue()
            clock[0] += 60
        clock[0] += 2
        bar.update()
        assert bar.format_dict["rate"] == pytest.approx(0.5)
        assert "[01:02<00:20" in str(bar)
        assert progress.COMPILING_LABEL not in str(bar)


def test_only_a_real_compilation_is_reported():
    function = numba.njit(lambda x: x + 1)
    outputs = io.StringIO(), io.StringIO()
    for output in outputs:
        with progress.ProgressBar(total=1, file=output):
            function(1)
    assert [progress.COMPILING_LABEL in output.getvalue() for output in outputs] == [True, False]
