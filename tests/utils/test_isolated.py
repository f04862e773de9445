import sys

import pytest

from gamma_hloc.utils.isolated import measure_command, run_isolated


def test_a_command_reports_its_exit_code_and_the_memory_of_its_descendants():
    allocate = "import time; data = b'x' * 200 * 2**20; time.sleep(2)"
    script = f"import os, subprocess, sys; subprocess.run([sys.executable, '-c', {allocate!r}])\n"
    script += "sys.exit(int(os.environ['CODE']))"
    exit_code, _, peak_mb = measure_command([sys.executable, "-c", script], {"CODE": "3"})
    assert exit_code == 3
    assert 200 < peak_mb < 300


def test_an_isolated_function_returns_its_result_or_raises_its_exception():
    assert run_isolated(int, "12").result == 12
    with pytest.raises(ValueError, match="twelve"):
        run_isolated(int, "twelve")
