"""Training labels for a scene: the matcher's own matches, kept where the geometry verifies them."""

import filecmp
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import UNIT_SIZE, ImageSize
from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.io.files import write_atomically
from gamma_hloc.io.images import read_image_size
from gamma_hloc.io.labels import SceneLabels, encode_coordinates, write_labels
from gamma_hloc.jobs.job import Job
from gamma_hloc.kernels.neighbors import find_nearest
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.refinement import ALIGNED_CONFIDENCE
from gamma_hloc.matching.verification import estimate_fundamental_matrix
from gamma_hloc.sfm.bearings import compute_posed_errors
from gamma_hloc.utils.cache import Cache
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair
from gamma_hloc.workflows.chaining import chain_pairs
from gamma_hloc.workflows.reconstruct import MappingOptions, reconstruct

logger = logging.getLogger(__name__)
LABELING_MATCHER_OPTIONS = {"keep_rough": 10**6}  # the matches that do not align are the most useful to learn
_MIN_OVERLAP = 110
_MIN_ALIGNED_INLIERS = 80
_MAX_MATCHES = 2500


def _get_pixel_scale(size: ImageSize) -> float:
    return max(size) / 800


def _verify_matches(matches: Matches, pixel_scale: float, posed_images: Sequence[Any] | None) -> Matches:
    """Accept a pair if its aligned matches fit the geometry; unaligned inliers near those are then kept too."""
    is_aligned = matches.confidence > ALIGNED_CONFIDENCE
    if posed_images:
        distances = compute_posed_errors(
            posed_images[0], posed_images[1], coordinates.to_colmap(matches.xy0), coordinates.to_colmap(matches.xy1)
        )
    elif (fundamental := estimate_fundamental_matrix(matches[is_aligned], 0.8 * pixel_scale)) is not None:
        distances = compute_sampson_distances(fundamental, matches.xy0, matches.xy1)
    else:
        return Matches.empty()
    is_inlier = distances < 1.2 * pixel_scale
    if (is_inlier & is_aligned).sum() < max(_MIN_ALIGNED_INLIERS, 0.8 * is_aligned.sum()):
        return Matches.empty()
    return matches[is_inlier & (find_nearest(matches.xy1[is_inlier & is_aligned], matches.xy1, 22 * pixel_scale) >= 0)]


def _match_candidates(
    matcher: Matcher,
    image_directory: Path,
    sizes: Mapping[str, ImageSize],
    candidates: Sequence[Pair],
    posed_images: Mapping[str, Any],
) -> Iterator[tuple[Pair, Matches]]:
    get_features = Cache(lambda name: matcher.describe(image_directory / name), 2**30)
    for pair in candidates:
        features = get_features(pair[0]), get_features(pair[1])
        if posed_images or matcher.estimate_overlap(*features) >= _MIN_OVERLAP:
            pixel_scale = max(_get_pixel_scale(sizes[name]) for name in pair)
            matches = _verify_matches(
                matcher.match(*features), pixel_scale, [posed_images[name] for name in pair] if posed_images else None
            )
            if len(matches):
                yield pair, matches


def label_scene(
    matcher: Matcher,
    image_directory: Path,
    pairs: Sequence[Pair],
    model: Any | None,
    scene: str,
    dataset_directory: Path,
    max_pairs: int,
) -> int:
    """Add up to `max_pairs` random pairs, and as many chained ones, to `dataset_directory`; return their number.

    The poses of a COLMAP `model` verify the matches; without one, each pair's estimated epipolar geometry does.
    """
    posed_images = {image.name: image for image in model.images.values() if image.has_pose} if model is not None else {}
    rng = np.random.default_rng(0)
    candidates = [
        pairs[i] for i in rng.permutation(len(pairs)) if model is None or posed_images.keys() >= set(pairs[i])
    ]
    sizes = {
        name: read_image_size(image_directory / name) for name in sorted({name for pair in candidates for name in pair})
    }
    verified = itertools.islice(_match_candidates(matcher, image_directory, sizes, candidates, posed_images), max_pairs)
    direct = dict(tqdm(verified, f"Labeling {scene}", max_pairs, unit="pair"))
    labeled = direct | chain_pairs(direct, lambda name: _get_pixel_scale(sizes[name]), len(direct))
    tables, indices, name_to_index = [], [], {name: index for index, name in enumerate(sizes)}
    for pair, matches in labeled.items():
        kept = matches[rng.permutation(len(matches))[:_MAX_MATCHES]].transform(
            *(coordinates.make_resize_matrix(sizes[name], UNIT_SIZE) for name in pair)
        )
        tables.append(encode_coordinates(kept.to_table()[:, :4]))
        indices.append([name_to_index[name] for name in pair])
    if not tables:
        logger.warning("No pair of %s could be verified", image_directory)
        return 0
    for name in sizes:
        copy_path = dataset_directory / "multiview" / scene / "images" / name
        if copy_path.exists():
            require(
                filecmp.cmp(copy_path, image_directory / name),
                f"{copy_path} is another image; give this scene another directory name",
            )
        else:
            with write_atomically(copy_path) as temporary:
                shutil.copyfile(image_directory / name, temporary)
    with write_atomically(dataset_directory / "labels" / f"{scene}.npz") as temporary, temporary.open("wb") as file:
        write_labels(file, SceneLabels(np.array(list(sizes)), np.array(indices), tables))
    return len(tables)


def reconstruct_scene(matcher: Matcher, image_directory: Path, pairs: Sequence[Pair]) -> Any:
    """Build a temporary COLMAP model, whose poses verify the labels."""
    with tempfile.TemporaryDirectory() as directory:
        features, matches = Path(directory, "features.h5"), Path(directory, "matches.h5")
        job = Job(images=image_directory, pairs=pairs, features=features, matches=matches)
        return reconstruct(job, matcher, MappingOptions(), Path(directory))
