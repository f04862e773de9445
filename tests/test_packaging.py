import os
import shutil
import zipfile

import pytest
from PIL import Image
from support import ROOT, read_h5_datasets, run_python


def test_the_hook_cannot_break_start_up(tmp_path):
    shutil.copy(ROOT / "gamma_hloc_hook.pth", tmp_path)
    done = run_python(
        "-I", "-S", "-c", f"import site; site.addsitedir({str(tmp_path)!r}); print('alive')"
    )  # the package is absent
    assert (done.stdout, done.stderr) == ("alive\n", "")


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"gamma_hloc_hook.pth", "gamma_hloc/visualization/templates/report.html"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert (
        str(tmp_path)
        in run_python("-c", "import gamma_hloc; print(gamma_hloc.__file__)", cwd=tmp_path, env=environment).stdout
    )
    run_python("-m", "gamma_hloc", "demo", cwd=tmp_path, env=environment)
    assert Image.open(tmp_path / "gamma-demo/matches.png").width > 1000
    assert (read_h5_datasets(tmp_path / "gamma-demo/matches.h5")["view0.png/view2.png/matches0"] >= 0).sum() > 1000
