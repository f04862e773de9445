"""Evaluation of matchers on benchmarks."""

import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gamma_hloc.confs import CONFS
from gamma_hloc.evaluation.baselines import BASELINES, create_matcher
from gamma_hloc.evaluation.loaders import Benchmark, find_benchmarks
from gamma_hloc.evaluation.protocols import Prediction, Sample, Scores, summarize_scores
from gamma_hloc.evaluation.resizing import ResizingMatcher
from gamma_hloc.io.files import write_json
from gamma_hloc.utils.settings import make_unknown_name_error, require
from gamma_hloc.utils.workers import map_in_threads
from gamma_hloc.visualization.selection import draw_selection


def run_benchmark(benchmark: Benchmark, matcher: Any, *, keep_config_size: bool = False) -> dict[str, Any]:
    """`seconds` is the wall time of a pair in one worker thread, with each image described once."""
    if benchmark.size_rule:
        matcher = ResizingMatcher(matcher, benchmark.size_rule, keep_config_size)
    describe = lru_cache(maxsize=32)(matcher.describe)

    def evaluate_sample(sample: Sample) -> Scores:
        start_time = time.perf_counter()
        image0, image1 = describe(sample.image0), describe(sample.image1)
        matches = matcher.match(image0, image1)
        statistics: Scores = {"matches": len(matches), "seconds": time.perf_counter() - start_time}
        return sample.evaluate_matches(Prediction(matches, image0.stored_points, image1.stored_points)) | statistics

    pending = map_in_threads(evaluate_sample, benchmark.samples)
    results = list(tqdm(pending, benchmark.name, len(benchmark.samples), unit="pair", leave=False))
    return {
        "summary": summarize_scores([scores for _, scores in results], benchmark.auc_thresholds),
        "pairs": [{"images": [str(sample.image0), str(sample.image1)], **scores} for sample, scores in results],
    }


def evaluate(
    directories: Sequence[Path], confs: Sequence[str], device: str, options: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Results by benchmark and conf. Benchmarks with the same name get the suffixes `-2`, `-3` and so on."""
    for conf in set(confs) - {*CONFS, *BASELINES}:
        raise make_unknown_name_error("conf", conf, (*CONFS, *BASELINES))
    benchmarks: dict[str, Benchmark] = {}
    for directory in directories:
        loaded = list(find_benchmarks(directory))
        require(bool(loaded), f"{directory} holds no benchmark in a known layout; docs/evaluation.md lists them")
        for benchmark in loaded:
            require(bool(benchmark.samples), f"benchmark {benchmark.name} in {directory} has no pairs")
            names = (f"{benchmark.name}-{n}" if n > 1 else benchmark.name for n in range(1, len(benchmarks) + 2))
            benchmarks[next(name for name in names if name not in benchmarks)] = benchmark
    matchers = {conf: create_matcher(conf, device, **options) for conf in confs}
    return {
        name: {conf: run_benchmark(benchmark, matchers[conf], keep_config_size="size" in options) for conf in confs}
        for name, benchmark in benchmarks.items()
    }


def write_results(
    output_directory: Path, results: Mapping[str, Any], confs: Sequence[str], device: str, options: Mapping[str, Any]
) -> None:
    """Write `evaluation.json`, and for each benchmark a figure of the cells that the first GamMa conf selects."""
    write_json(output_directory / "evaluation.json", results)
    for conf in [conf for conf in confs if conf in CONFS][:1]:
        matcher = create_matcher(conf, device, **options)
        for name, by_conf in results.items():
            figure = draw_selection(matcher, by_conf[conf]["pairs"][0]["images"][0])
            figure.save(output_directory / f"kept-cells-{name}.png")
