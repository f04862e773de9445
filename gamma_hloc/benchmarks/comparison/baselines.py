"""The baseline matchers, other than COLMAP's own SIFT, that fill a COLMAP database."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from gamma_hloc.evaluation.baselines import LoftrMatcher, SparseMatcher
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm.baseline import add_matches
from gamma_hloc.tracks.keypoints import IndexMatches
from gamma_hloc.utils.types import Pair

_LOFTR_CELL_SIZE = 4.0  # stored pixels


def run_opencv_orb(database_path: Path, image_directory: Path, pairs: Sequence[Pair]) -> None:
    matcher = SparseMatcher("orb")
    features = {name: matcher.describe(image_directory / name) for name in get_image_names(pairs)}
    matches = ((pair, matcher.match_indices(features[pair[0]], features[pair[1]])[0]) for pair in pairs)
    add_matches(database_path, lambda name: features[name].stored_points, matches)


def run_kornia_loftr(database_path: Path, image_directory: Path, pairs: Sequence[Pair], device: str) -> None:
    matcher = LoftrMatcher(device)
    describe = lru_cache(maxsize=64)(lambda name: matcher.describe(image_directory / name))
    dense_matches = {pair: matcher.match(*map(describe, pair)) for pair in pairs}
    keypoints, matches = quantize_matches({pair: (dense.xy0, dense.xy1) for pair, dense in dense_matches.items()})
    add_matches(database_path, keypoints.__getitem__, matches.items())


def quantize_matches(
    points: Mapping[Pair, tuple[np.ndarray, np.ndarray]],
) -> tuple[dict[str, np.ndarray], dict[Pair, np.ndarray]]:
    """Convert semi-dense matches to keypoints and one-to-one indices: the points in a grid cell become their mean."""
    occurrences = defaultdict(list)
    for pair in points:
        for side, name in enumerate(pair):
            occurrences[name].append((pair, side))
    keypoints, indices = {}, dict[tuple[Pair, int], np.ndarray]()
    for name, keys in occurrences.items():
        parts = [points[pair][side] for pair, side in keys]
        xy = np.concatenate(parts)
        _, cells, counts = np.unique(np.floor(xy / _LOFTR_CELL_SIZE), axis=0, return_inverse=True, return_counts=True)
        keypoints[name] = np.column_stack([np.bincount(cells, axis) for axis in xy.T]) / counts[:, None]
        indices |= dict(zip(keys, np.split(cells, np.cumsum([len(part) for part in parts])[:-1]), strict=True))
    matches = {}
    for pair in points:
        candidates = IndexMatches(indices[pair, 0], indices[pair, 1], np.ones(len(indices[pair, 0])))
        one_to_one = IndexMatches.from_assignment(*candidates.to_assignment(len(keypoints[pair[0]])))
        matches[pair] = np.column_stack([one_to_one.index0, one_to_one.index1])
    return keypoints, matches
