"""Whole jobs as users run them, from the start of Python to the last output file, and COLMAP's equivalents."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pycolmap

from gamma_hloc.benchmarks.colmap_sift import run_colmap_sift
from gamma_hloc.benchmarks.timing.options import Table, TimingOptions
from gamma_hloc.benchmarks.timing.workloads import Workload
from gamma_hloc.io.models import get_poses, read_model
from gamma_hloc.pairs.files import read_pairs
from gamma_hloc.pairs.generation import make_exhaustive_pairs, make_sequential_pairs
from gamma_hloc.sfm.baseline import build_model
from gamma_hloc.sfm.statistics import compute_model_statistics, compute_pose_statistics
from gamma_hloc.utils.isolated import measure_command, run_isolated
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair


def _make_arguments(task: str, conf: str, workload: Workload, output: Path, options: TimingOptions) -> list[object]:
    return [
        *("gamma_hloc", task, workload.image_directory, "--output", output, "--conf", conf),
        *("--device", options.device, "--neighbours", options.neighbor_count),
        *(("--pairing", options.pairing) if options.pairing else ()),
        *(f"--set={name}={json.dumps(value, ensure_ascii=False)}" for name, value in options.overrides.items()),
    ]


def _make_client_arguments(
    interface: str, conf: str, workload: Workload, pairs_path: Path, output: Path, options: TimingOptions
) -> list[object]:
    if interface == "hloc":
        paths = "--pairs", pairs_path, "--image_dir", workload.image_directory, "--export_dir", output
        return ["hloc.match_dense", "--conf", conf, *paths]
    arguments = workload.image_directory, pairs_path, conf, options.device, json.dumps(dict(options.overrides))
    return ["gamma_hloc.benchmarks.timing.python_client", *arguments]


def time_matching(conf: str, workload: Workload, options: TimingOptions) -> tuple[Table, list[Pair]]:
    """Return a row for each interface and cache state, and the pairs. All interfaces match the command's pairs."""
    rows = Table()
    with tempfile.TemporaryDirectory() as directory:
        pairs_path = Path(directory, conf, "matches.pairs.txt")
        for interface in dict.fromkeys(["", *options.interfaces]):
            for cache_state in ("", "cold") if options.cold else ("",):
                name = " ".join(filter(None, (conf, interface, cache_state)))
                output = Path(directory, name)
                if interface:
                    arguments = _make_client_arguments(interface, conf, workload, pairs_path, output, options)
                else:
                    arguments = _make_arguments("match", conf, workload, output, options)
                environment = {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}  # hloc has no --device
                if cache_state:
                    environment |= dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), f"{output} cache")
                exit_code, seconds, peak_mb = measure_command([sys.executable, "-m", *arguments], environment)
                require(exit_code == 0, f"the job {name!r} on {workload.title} exited with code {exit_code}")
                pairs = read_pairs(pairs_path, workload.image_directory)
                rows[name] = {"in_job_s": seconds / len(pairs), "job_s": seconds, "peak_mb": peak_mb}
    return rows, pairs


def _summarize_model(model: pycolmap.Reconstruction, workload: Workload) -> dict[str, float]:
    poses = get_poses(read_model(workload.model_path)) if workload.model_path else {}
    true_poses = {name: poses[name] for name in workload.names if name in poses}
    accuracy = compute_pose_statistics(model, true_poses) if len(true_poses) > 1 else {}
    return compute_model_statistics(model, len(workload.names)) | accuracy


def time_reconstruction(conf: str, workload: Workload, options: TimingOptions) -> dict[str, Any]:
    """A run that builds no model is a result too, with no registered images."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory)
        arguments = _make_arguments("reconstruct", conf, workload, output, options)
        exit_code, seconds, peak_mb = measure_command([sys.executable, "-m", *arguments])
        require(
            (output / "metrics.json").exists(),
            f"gamma-hloc reconstruct with {conf!r} on {workload.title} exited with code {exit_code}",
        )
        model = read_model(output / "sparse") if exit_code == 0 else pycolmap.Reconstruction()
        return {"seconds": seconds, "peak_mb": peak_mb, **_summarize_model(model, workload)}


def _run_sift(workload: Workload, pairs: Sequence[Pair], with_mapping: bool) -> tuple[float, dict[str, float]]:
    """The time excludes this package's imports, which COLMAP's own executable does not need."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        run_colmap_sift(database_path := Path(directory, "database.db"), workload.image_directory, pairs)
        model = build_model(database_path, workload.image_directory, "incremental") if with_mapping else None
        return time.perf_counter() - start_time, {} if model is None else _summarize_model(model, workload)


def time_sift_matching(workload: Workload, pairs: Sequence[Pair]) -> dict[str, Any]:
    (seconds, _), _, peak_mb = run_isolated(_run_sift, workload, pairs, False)
    return {"in_job_s": seconds / len(pairs), "job_s": seconds, "peak_mb": peak_mb}


def time_sift_reconstruction(workload: Workload, options: TimingOptions) -> dict[str, Any]:
    """COLMAP's default is exhaustive matching; with sequential pairing it gets the same pairs as `reconstruct`."""
    if options.pairing == "sequential":
        pairs = make_sequential_pairs(workload.names, options.neighbor_count)
    else:
        pairs = make_exhaustive_pairs(workload.names)
    (seconds, statistics), _, peak_mb = run_isolated(_run_sift, workload, pairs, True)
    return {"seconds": seconds, "peak_mb": peak_mb, **statistics}
