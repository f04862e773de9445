"""Start-up behavior, in fresh interpreters."""

import os
import sys

import pytest
from support import run_python

COMPILE_KERNEL = """
import numpy as np
from gamma_hloc.kernels.neighbors import find_nearest
points = np.eye(2, dtype=np.float32)
print(find_nearest(points, points[::-1].copy(), 0.5))
"""


@pytest.mark.parametrize(
    ("flags", "imports", "hook"),
    [
        ((), "import pycolmap; from gamma_hloc import Matcher", "0"),
        (("-S",), "import gamma_hloc, pycolmap", "1"),
    ],
    ids=["pycolmap first", "without .pth files"],
)
def test_numba_compiles_after_pycolmap_is_imported(tmp_path, flags, imports, hook):
    """Numba uses zlib only when it compiles, so a warm cache would hide the symbol conflict with pycolmap."""
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "GAMMA_HLOC_HOOK": hook, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = run_python(*flags, "-c", imports + COMPILE_KERNEL, env=os.environ | environment)
    assert result.stdout == "[1 0]\n"
    assert list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize(("value", "is_installed"), [("1", True), ("0", False)])
def test_environment_variable_disables_the_hook(value, is_installed):
    code = "import sys, gamma_hloc.hook as hook; print(hook.Finder in sys.meta_path, 'numpy' in sys.modules)"
    assert run_python("-c", code, env=os.environ | {"GAMMA_HLOC_HOOK": value}).stdout == f"{is_installed} False\n"
