"""The time of tracks and files in large jobs, on synthetic matches of a camera that translates along a plane."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.io import h5
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.matching.refinement import AlignedMatches
from gamma_hloc.pairs.generation import make_sequential_pairs
from gamma_hloc.pairs.ordering import build_graph
from gamma_hloc.tracks.builder import TrackBuilder
from gamma_hloc.utils.isolated import run_isolated

_IMAGE_SIZE = np.array([1600, 1067], np.float32)
_TRANSLATION = np.array([40, 0], np.float32)  # pixels from one image to the next
_MATCH_COUNT, _POINT_COUNT, _NEIGHBOR_COUNT = 4000, 7000, 20


class SyntheticMatchProvider:
    """Its alignment is exact and costs nothing, so that only the track bookkeeping is timed."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.read_seconds = journal, 0.0

    def get_matches(self, name0: str, name1: str) -> Matches:
        start = time.process_time()
        dense = h5.deserialize_matches(self.journal.get(str(sorted((name0, name1)))) or [])
        self.read_seconds += time.process_time() - start
        return h5.orient_matches((name0, name1), dense)

    def get_points(self, name: str) -> np.ndarray:
        return np.random.default_rng(int(name)).random((_POINT_COUNT, 2), np.float32) * _IMAGE_SIZE

    def get_pixel_scale(self, name: str) -> float:
        return 1600 / 832

    def align(self, name0: str, name1: str, initial: Matches, spacing: np.ndarray) -> AlignedMatches:
        inside = (initial.xy1[:, 0] >= 0) & (initial.xy1[:, 0] < _IMAGE_SIZE[0])
        return AlignedMatches(initial, np.ones(len(initial)), np.full(len(initial), 0.05), inside)


def _time_tracks_and_files(pair_count: int) -> dict[str, Any]:
    names = [f"{index:07d}" for index in range(pair_count // _NEIGHBOR_COUNT + _NEIGHBOR_COUNT)]
    pairs = make_sequential_pairs(names, _NEIGHBOR_COUNT)[:pair_count]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory, Journal(Path(directory)) as journal:
        for pair in pairs:
            translation = _TRANSLATION * (int(pair[1]) - int(pair[0]))
            xy1 = rng.random((_MATCH_COUNT, 2), np.float32) * (_IMAGE_SIZE - translation)
            journal.put(
                str(list(pair)),
                h5.serialize_matches(Matches.from_points(xy1 + translation, xy1, np.ones(_MATCH_COUNT))),
            )
        provider = SyntheticMatchProvider(journal)
        list(TrackBuilder(provider, build_graph({pairs[0]: 1}), {}, 8192).run())  # loads the kernels
        builder, provider.read_seconds = (
            TrackBuilder(provider, build_graph(dict.fromkeys(pairs, _MATCH_COUNT)), {}, 8192),
            0,
        )
        start = time.process_time()
        list(builder.run())
        track_seconds, write_seconds = time.process_time() - start - provider.read_seconds, 0.0
        with h5.open_for_writing(path := Path(directory, "matches.h5"), {}) as file:
            for pair in pairs:
                dense = provider.get_matches(*pair)
                start = time.process_time()
                assignment = builder.assign_matches(*pair, dense, 1)
                write_start = time.process_time()
                h5.write_pair(file, h5.Record(*pair, "", "", None), dense, *assignment)
                track_seconds, write_seconds = (
                    track_seconds + write_start - start,
                    write_seconds + time.process_time() - write_start,
                )
        milliseconds = {
            "aggregate_ms": 1000 * track_seconds / pair_count,
            "files_ms": 1000 * (write_seconds + provider.read_seconds) / pair_count,
        }
        return {"images": len(builder.order), **milliseconds, "kb": path.stat().st_size / pair_count / 1000}


def time_scale(pair_counts: Sequence[int]) -> dict[str, dict[str, Any]]:
    """Return the CPU time and the file size per pair, and the peak memory."""
    measurements = {str(pair_count): run_isolated(_time_tracks_and_files, pair_count) for pair_count in pair_counts}
    return {name: run.result | {"peak_mb": run.peak_mb} for name, run in measurements.items()}
