"""The matching stage of a job: from pairs of image names to entries of the journal."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.io import h5
from gamma_hloc.jobs.chaining import ChainGraph, allows_chaining
from gamma_hloc.jobs.images import ImageLoader
from gamma_hloc.jobs.job import Job
from gamma_hloc.jobs.match_provider import JobMatchProvider
from gamma_hloc.jobs.progress import ProgressBar
from gamma_hloc.jobs.workers import THREADS_PER_PROCESS, map_in_workers
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.ordering import order_pairs_in_tiles
from gamma_hloc.utils.cache import Cache
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

_FEATURE_BYTES_PER_PIXEL = 24  # typical, of the square of `MatcherConfig.size`
_ACTIVATION_BYTES_PER_PIXEL = 400  # of one worker, likewise
_PROCESS_BYTES = 1200 * 2**20  # Python, the libraries, the network and the semantic model
_GPU_BYTES_PER_PROCESS = 4 * 2**30


class PairResult(NamedTuple):
    pair: Pair
    matches: list[np.ndarray] | None  # serialized; None if an image is damaged
    points: dict[str, np.ndarray]  # of the images that were loaded for this pair
    errors: dict[str, str]  # of the damaged images


class PairMatcher:
    """Matches pairs of image names, with a cache of features. A pickled copy loads its own network."""

    def __init__(self, matcher: Matcher, loader: ImageLoader, cache_bytes: int) -> None:
        self._matcher, self._loader, self._cache_bytes = matcher, loader, cache_bytes
        self._get_features = Cache(self._extract_features, cache_bytes)
        self._unreported_points: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_pair_matcher, (self._matcher.config, self._matcher.device, self._loader, self._cache_bytes)

    def __call__(self, pair: Pair) -> PairResult:
        features, errors = [], {}
        for name in sorted(pair):
            try:
                features.append(self._get_features(name))
            except InputError as error:
                errors[name] = str(error)
        points = {name: xy for name in pair if (xy := self._unreported_points.pop(name, None)) is not None}
        matches = None if errors else h5.serialize_matches(self._matcher.match(*features))
        return PairResult(pair, matches, points, errors)

    def _extract_features(self, name: str) -> ImageFeatures:
        features = self._matcher.extract_features(self._loader.load(name, color=self._matcher.needs_color))
        self._unreported_points[name] = features.stored_points
        return features


def _load_pair_matcher(
    config: MatcherConfig, device: torch.device, loader: ImageLoader, cache_bytes: int
) -> PairMatcher:
    return PairMatcher(Matcher(config, device=device), loader, cache_bytes)


def choose_worker_count(job: Job, matcher: Matcher) -> int:
    """Return `job.workers`, or by default one worker a core, as far as the available memory allows."""
    if job.workers:
        return job.workers
    activation_bytes = THREADS_PER_PROCESS * _ACTIVATION_BYTES_PER_PIXEL * matcher.config.size**2
    process_count = psutil.virtual_memory().available // (_PROCESS_BYTES + job.cache_bytes + activation_bytes)
    if matcher.device.type == "cuda":
        process_count = min(process_count, torch.cuda.mem_get_info(matcher.device)[0] // _GPU_BYTES_PER_PROCESS)
    return min(torch.get_num_threads(), THREADS_PER_PROCESS * max(1, process_count))


def match_pairs(job: Job, matcher: Matcher, provider: JobMatchProvider, pairs: Sequence[Pair]) -> dict[str, str]:
    """Match this shard's part of `pairs` into the journal. Return the error of each image that could not be decoded."""
    cache_capacity = job.cache_bytes // (_FEATURE_BYTES_PER_PIXEL * matcher.config.size**2)
    ordered = order_pairs_in_tiles(pairs, cache_capacity)
    start, stop = (len(ordered) * index // job.shard_count for index in (job.shard_index, job.shard_index + 1))
    own_pairs, graph = ordered[start:stop], ChainGraph(pairs)
    neighbor_pairs, chained_pairs = graph.find_dependencies(own_pairs if allows_chaining(matcher.config) else ())
    missing = {pair for pair in (*own_pairs, *neighbor_pairs) if provider.count_matches(pair) is None}
    task = PairMatcher(matcher, provider.loader, job.cache_bytes)
    errors: dict[str, str] = {}

    def mark_completed(pair: Pair) -> None:
        bar.update(pair in missing)
        missing.discard(pair)

    def match_with_network(candidates: Sequence[Pair]) -> None:
        items = [pair for pair in candidates if pair in missing]
        with closing(map_in_workers(task, items, choose_worker_count(job, matcher))) as results:
            for result in results:
                errors.update(result.errors)
                for name, points in result.points.items():
                    provider.save_points(name, points)
                if result.matches is not None:
                    provider.save_matches(result.pair, result.matches)
                mark_completed(result.pair)

    total = len({*own_pairs, *neighbor_pairs})
    with ProgressBar(desc="Matching", unit="pair", total=total, initial=total - len(missing), delay=0.5) as bar:
        match_with_network(neighbor_pairs)
        for pair in graph.chain_pairs(chained_pairs, provider):
            mark_completed(pair)
        match_with_network(own_pairs)
    return dict(sorted(errors.items()))
