import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import IMAGE_SIZE, run_cli

from gamma_hloc.benchmarks.timing import jobs
from gamma_hloc.benchmarks.timing.baselines import time_configurations
from gamma_hloc.benchmarks.timing.options import TimingOptions
from gamma_hloc.benchmarks.timing.runner import summarize_ratios
from gamma_hloc.benchmarks.timing.scale import _time_tracks_and_files
from gamma_hloc.benchmarks.timing.workloads import list_workloads, stage_images
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.utils.isolated import Measurement


@pytest.fixture
def options(scene):
    return TimingOptions(
        scenes=[scene.directory],
        image_counts=[2],
        megapixels=[],
        tasks=["match"],
        interfaces=[],
        cold=False,
        pairing=None,
        neighbor_count=20,
        confs=["gamma"],
        baselines=[],
        device="cpu",
        overrides={},
    )


def test_bench_reports_matching_and_reconstruction_beside_the_baselines(scene, tmp_path):
    flags = "--count", 3, "--confs", "gamma_fast", "--peers", "eloftr", "sift", "--set", "size=256", "--device", "cpu"
    flags += "--tasks", "match", "reconstruct", "--interfaces", "python"
    assert run_cli("bench", scene.directory, *flags, "--output", tmp_path / "bench.json") == 0
    tables = json.loads((tmp_path / "bench.json").read_text())
    speed, stages, models = tables["3 pairs"], tables["ms in one pair"]["gamma_fast"], tables["reconstruct"]
    assert list(speed) == ["gamma_fast", "gamma_fast python", "eloftr", "sift"]
    assert speed["gamma_fast"]["pair_x_eloftr"] == speed["eloftr"]["pair_s"] / speed["gamma_fast"]["pair_s"]
    for row in (speed["gamma_fast"], speed["gamma_fast python"]):
        assert row["in_job_x_sift"] == pytest.approx(speed["sift"]["job_s"] / row["job_s"])
    assert all(stages[name] > 0 for name in ("decode", "describe", "joint", "coarse", "fine", "refine", "verify"))
    assert tables["arithmetic"]["gamma_fast"]["gflop"] > 0.5
    assert models["gamma_fast"]["x_sift"] == models["sift"]["seconds"] / models["gamma_fast"]["seconds"]
    for row in models.values():
        assert row["registered"] == 3
        assert row["pose_error_deg"] < 5


def test_workloads_cover_each_scene_count_and_resolution_once(scene, options, tmp_path):
    shutil.copytree(scene.images, tmp_path / "other")
    options = replace(options, scenes=[scene.directory, tmp_path / "other"], image_counts=[2, 9, 120], megapixels=[1])
    workloads = list_workloads(options)
    assert [x.title for x in workloads[4:]] == [f"other, {n} images{size}" for n in (2, 5) for size in ("", " at 1 MP")]
    assert [x.model_path for x in workloads] == [scene.model] * 4 + [None] * 4
    for workload, pixel_count in zip(workloads, (IMAGE_SIZE.width * IMAGE_SIZE.height, 10**6), strict=False):
        with stage_images(workload) as staged:
            assert sorted(path.name for path in staged.image_directory.iterdir()) == scene.names[:2]
            with Image.open(staged.image_directory / scene.names[0]) as image:
                assert image.width * image.height == pytest.approx(pixel_count, rel=0.01)


def test_every_interface_matches_the_commands_pairs_and_every_cold_run_has_an_empty_cache(options, monkeypatch):
    calls = []

    def record_command(command, environment):
        calls.append((command[2], environment.get("NUMBA_CACHE_DIR"), [x for x in command if "pairs.txt" in str(x)]))
        if "--output" in command:
            (output := Path(command[command.index("--output") + 1])).mkdir()
            (output / "matches.pairs.txt").write_text("view0.png view1.png\nview0.png view2.png\n")
        return Measurement(0, 10.0 * len(calls), 1.0)

    monkeypatch.setattr(jobs, "measure_command", record_command)
    options = replace(options, interfaces=["hloc", "python"], cold=True)
    rows, _ = jobs.time_matching("gamma", list_workloads(options)[0], options)
    assert list(rows) == [
        f"gamma{interface}{state}" for interface in ("", " hloc", " python") for state in ("", " cold")
    ]
    assert [row["in_job_s"] for row in rows.values()] == [5, 10, 15, 20, 25, 30]
    modules, cache_directories, pairs_paths = zip(*calls, strict=True)
    assert modules[:4] == ("gamma_hloc", "gamma_hloc", "hloc.match_dense", "hloc.match_dense")
    assert cache_directories[::2] == (None,) * 3
    assert len(set(cache_directories[1::2]) - {None}) == 3
    assert len({path for (path,) in pairs_paths[2:]}) == 1


def test_the_batch_size_search_stops_when_memory_runs_out():
    def run_network(inputs):
        if len(inputs["image0"]) > (4 if torch.is_autocast_enabled("cpu") else 2):
            raise torch.OutOfMemoryError

    dtypes = torch.float32, torch.bfloat16
    seconds = time_configurations(run_network, ImageSize(8, 8), torch.device("cpu"), dtypes, (1, 2, 4, 8), 1)
    assert list(seconds) == [(dtypes[0], 1), (dtypes[0], 2), (dtypes[1], 1), (dtypes[1], 2), (dtypes[1], 4)]


def test_the_summary_names_the_worst_and_the_best_workload():
    ratios = {"room": 5.0, "facade": 9.0, "courtyard": 3.0}
    results = {title: {"pairs": {"gamma": {"in_job_x_eloftr": x}, "eloftr": {}}} for title, x in ratios.items()}
    expected = {"worst": 3.0, "worst_on": "courtyard", "best": 9.0, "best_on": "facade"}
    assert summarize_ratios(results) == {"gamma in_job_x_eloftr": expected}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing"], "missing"),
        (["--count", 1], "at least 2"),
        (["--megapixels", 999], "megapixels"),
        (["--confs", "gama"], "gama"),
        (["--interfaces", "hloc", "--set", "size=128"], "--interfaces hloc"),
    ],
)
def test_invalid_arguments_fail_before_any_measurement(scene, capsys, flags, message):
    assert run_cli("bench", scene.directory, *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_scale_benchmark_builds_tracks():
    assert 100 < _time_tracks_and_files(30)["kb"] < 200
