"""GamMa's confs beside the baselines, on every workload. Each measurement runs in a separate process."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gamma_hloc.benchmarks.timing import jobs
from gamma_hloc.benchmarks.timing.baselines import check_baselines, time_baseline
from gamma_hloc.benchmarks.timing.options import Table, TimingOptions
from gamma_hloc.benchmarks.timing.stages import check_cuda, time_conf
from gamma_hloc.benchmarks.timing.workloads import Workload, list_workloads, stage_images
from gamma_hloc.confs import get_conf
from gamma_hloc.datasets.synthetic.demo import render_demo_views, save_views
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import read_image_size
from gamma_hloc.matching.views import compute_input_size
from gamma_hloc.utils.devices import choose_device
from gamma_hloc.utils.isolated import run_isolated
from gamma_hloc.utils.settings import require, update_config

logger = logging.getLogger(__name__)
_SUMMARIZED_RATIOS = "in_job_x_eloftr", "in_job_x_sift", "x_sift"


def _check_options(options: TimingOptions) -> None:
    for conf in options.confs:
        update_config(get_conf(conf), options.overrides)
    choose_device(options.device)
    if "match" in options.tasks:
        check_baselines(options.baselines)
    if "hloc" in options.interfaces:
        require(find_spec("hloc") is not None, "--interfaces hloc needs hloc; install the extra [hloc]")
        require(not options.overrides, "--interfaces hloc times hloc's command line, which has no --set or --weights")


@cache
def _time_network_baseline(name: str, size: ImageSize, device: str) -> dict[str, Any]:
    """The time of a LoFTR depends on the input size only, so workloads share the measurement."""
    row, _, peak_mb = run_isolated(time_baseline, name, size, device)
    return row | {"peak_mb": peak_mb}


def _time_matching(workload: Workload, options: TimingOptions) -> dict[str, Table]:
    pair = workload.image_directory / workload.names[0], workload.image_directory / workload.names[1]
    speed, stages, arithmetic, pair_lists = Table(), Table(), Table(), []
    for conf in options.confs:
        profile = run_isolated(time_conf, conf, pair, options.device, options.overrides).result  # warms the caches
        rows, pairs = jobs.time_matching(conf, workload, options)
        speed |= rows | {conf: rows[conf] | profile["speed"]}
        stages[conf], arithmetic[conf] = profile["stages"], profile["rate"]
        pair_lists.append(pairs)
    gamma_rows = list(speed.values())
    long_side = update_config(get_conf(options.confs[0]), options.overrides).size
    for name in options.baselines:
        if name == "sift":
            speed[name] = jobs.time_sift_matching(workload, pair_lists[0])
        else:
            size = compute_input_size(read_image_size(pair[0]), long_side)
            speed[name] = _time_network_baseline(name, size, options.device)
    for name in sorted({"eloftr", "sift"} & speed.keys()):
        for row in gamma_rows:
            kinds = [kind for kind in ("in_job", "pair", "network") if f"{kind}_s" in row.keys() & speed[name].keys()]
            row |= {f"{kind}_x_{name}": speed[name][f"{kind}_s"] / row[f"{kind}_s"] for kind in kinds}
    return {f"{len(pair_lists[0])} pairs": speed, "ms in one pair": stages, "arithmetic": arithmetic}


def _time_reconstruction(workload: Workload, options: TimingOptions) -> dict[str, Table]:
    rows = {conf: jobs.time_reconstruction(conf, workload, options) for conf in options.confs}
    if "sift" in options.baselines:
        sift = jobs.time_sift_reconstruction(workload, options)
        rows = {conf: row | {"x_sift": sift["seconds"] / row["seconds"]} for conf, row in rows.items()} | {"sift": sift}
    return {"reconstruct": rows}


def summarize_ratios(tables_by_workload: dict[str, dict[str, Table]]) -> Table:
    """Return the worst and the best workload for each speed ratio of each row."""
    ratios = defaultdict(list)
    for title, tables in tables_by_workload.items():
        for name, row in (item for table in tables.values() for item in table.items()):
            for column in filter(row.__contains__, _SUMMARIZED_RATIOS):
                ratios[f"{name} {column}"].append((row[column], title))
    return {
        name: dict(zip(("worst", "worst_on", "best", "best_on"), (*min(values), *max(values)), strict=True))
        for name, values in ratios.items()
    }


def time_matchers(options: TimingOptions) -> Iterator[tuple[str, Table]]:
    """Yield each titled table once it is measured. With several workloads, a title starts with its workload's."""
    _check_options(options)
    with tempfile.TemporaryDirectory() as directory:
        if not options.scenes:
            save_views(render_demo_views(max(options.image_counts)), Path(directory, "demo"))
            options = replace(options, scenes=[Path(directory, "demo")])
        workloads, results = list_workloads(options), dict[str, dict[str, Table]]()
        pair = (
            workloads[0].image_directory / workloads[0].names[0],
            workloads[0].image_directory / workloads[0].names[1],
        )
        if "match" not in options.tasks:  # which would have warmed the kernel caches
            run_isolated(time_conf, options.confs[0], pair, options.device, options.overrides)
        for workload in workloads:
            with stage_images(workload) as staged:
                for task in dict.fromkeys(options.tasks):
                    logger.info("Timing %s on %s", task, workload.title)
                    tables = (_time_matching if task == "match" else _time_reconstruction)(staged, options)
                    results.setdefault(workload.title, {}).update(tables)
                    prefix = f"{workload.title}: " if len(workloads) > 1 else ""
                    yield from ((prefix + title, table) for title, table in tables.items())
        if choose_device(options.device).type == "cuda":
            yield "CUDA against plain", run_isolated(check_cuda, pair, options.device, options.overrides).result
        if len(workloads) > 1 and (summary := summarize_ratios(results)):
            yield "speed-up over all workloads", summary
