import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the xdist workers already occupy all cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ.setdefault("GLOG_minloglevel", "2")

import zipfile

from support import ROOT, SMALL_FLAGS, SMALL_OPTIONS, Aachen, Scene, make_job, run_cli, write_megadepth

from gamma_hloc import Matcher
from gamma_hloc.jobs.driver import run_job

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    return Scene.render(tmp_path_factory.mktemp("scene"))


@pytest.fixture
def images(scene, tmp_path):
    """A copy of the scene's images that a test may modify."""
    return Path(shutil.copytree(scene.images, tmp_path / "images"))


@pytest.fixture(scope="session")
def matcher():
    return Matcher(**SMALL_OPTIONS)


@pytest.fixture(scope="session")
def completed_job(scene, matcher, tmp_path_factory):
    """An uninterrupted job on all pairs of the scene. Tests must not modify it."""
    job = make_job(scene.images, scene.pairs, tmp_path_factory.mktemp("completed"))
    run_job(job, matcher)
    return job


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("GAMMA_HLOC_DATA"):
        pytest.skip("GAMMA_HLOC_DATA does not name a directory of real images")
    return Path(os.environ["GAMMA_HLOC_DATA"])


@pytest.fixture(scope="session")
def aachen(scene, tmp_path_factory):
    return Aachen(scene, tmp_path_factory.mktemp("aachen"))


@pytest.fixture(scope="session")
def training_data(scene, tmp_path_factory):
    root = tmp_path_factory.mktemp("train")
    for directory in ("photos/some", "photos/held"):
        shutil.copytree(scene.images, root / directory)
    (root / "aligned/camera").mkdir(parents=True)
    for name in ("day.png", "night.png"):
        shutil.copy(scene.images / "view0.png", root / "aligned/camera" / name)
    write_megadepth(scene, root / "mega/index/scene_info_0.1_0.7/0001_0.1_0.3.npz", root / "mega/train")
    assert run_cli("label", scene.directory, "--output", root, "--pairs-an-image", 1, *SMALL_FLAGS) == 0
    return root


@pytest.fixture(params=["6dfa983", "a62e36b"])
def stored_outputs(request, tmp_path):
    """A directory of the files that an earlier commit wrote; see data/write_stored_outputs.py."""
    with zipfile.ZipFile(ROOT / f"tests/data/stored_{request.param}.zip") as archive:
        archive.extractall(tmp_path / "stored")
    return tmp_path / "stored"
