"""Selecting the image pairs to match."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from gamma_hloc.io.images import list_images
from gamma_hloc.jobs.driver import count_matches
from gamma_hloc.jobs.job import Job, inspect_images
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.files import read_pairs
from gamma_hloc.pairs.generation import (
    check_pair_count,
    deduplicate_pairs,
    make_exhaustive_pairs,
    make_sequential_pairs,
    sort_naturally,
)
from gamma_hloc.retrieval import pair_graph
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair
from gamma_hloc.workflows.indexing import CACHE_DIRECTORY_NAME, ImageIndex, index_images

if TYPE_CHECKING:
    import pycolmap

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PairSelectionOptions:
    pairs_path: Path | None = None
    pairing: Literal["exhaustive", "sequential", "covisibility", "retrieval"] | None = None
    neighbor_count: int = 20
    covisible_in: Path | None = None  # a COLMAP model
    is_sequence: bool = False  # the names are known to be in temporal order, as a video's frames are
    second_round: bool = True  # match half of the retrieved pairs first, and choose the rest by their results
    max_exhaustive_images: int = 30  # retrieval would select most pairs of so few images anyway

    def __post_init__(self) -> None:
        require(self.neighbor_count > 0, f"neighbor_count must be positive, got {self.neighbor_count}")


def list_job_images(job: Job, min_count: int = 2) -> list[str]:
    """List `job.images`, except mask and output directories inside it."""
    root = job.images.resolve()
    excluded = [path.resolve() for path in (job.masks, job.matches.parent) if path and root in path.resolve().parents]
    names = [name for name in list_images(job.images) if not any(map((root / name).is_relative_to, excluded))]
    require(len(names) >= min_count, f"{job.images} contains {len(names)} images, and at least {min_count} are needed")
    return names


def select_pairs(
    job: Job, matcher: Matcher, options: PairSelectionOptions, model: "pycolmap.Reconstruction | None" = None
) -> list[Pair]:
    """Return the pairs for `job`, whose own `pairs` are ignored.

    A `model` restricts the pairs to its posed images, and makes covisibility the default for many images. Retrieval
    matches its first round into the job's journal, where `run_job` finds it.
    """
    if options.pairs_path:
        return read_pairs(options.pairs_path, job.images)
    names, pairing = list_job_images(job), options.pairing
    if options.covisible_in or model is not None:
        from gamma_hloc.io.models import get_poses, read_model  # matching a small set needs no pycolmap

        model = read_model(options.covisible_in) if options.covisible_in else model
        names = sorted(get_poses(model))
        is_large = len(names) > 2 * options.neighbor_count
        pairing = pairing or ("covisibility" if options.covisible_in or is_large else "exhaustive")
    is_small = len(names) <= options.max_exhaustive_images
    match pairing or ("exhaustive" if is_small else "retrieval"):
        case "exhaustive":
            return make_exhaustive_pairs(names)
        case "covisibility":
            from gamma_hloc.pairs.covisibility import make_covisible_pairs

            require(model is not None, "pairing by covisibility needs a model: give --covisible-in MODEL")
            return make_covisible_pairs(model, options.neighbor_count)
        case "sequential":
            pairs = make_sequential_pairs(names, options.neighbor_count)
            return pairs if is_small else pairs + _retrieve_loop_closures(job, matcher, sort_naturally(names), options)
        case _:
            return _retrieve_pairs(job, matcher, sort_naturally(names), options)


def _index_job_images(job: Job, matcher: Matcher, names: Sequence[str]) -> ImageIndex:
    inspect_images(job, names)
    cache_directory = job.matches.with_name(CACHE_DIRECTORY_NAME)
    return index_images(job.images, names, matcher, cache_directory, mask_directory=job.masks)


def _retrieve_loop_closures(job: Job, matcher: Matcher, names: list[str], options: PairSelectionOptions) -> list[Pair]:
    compute_scores = _index_job_images(job, matcher, names).compute_scores
    edges = pair_graph.propose_loop_closures(compute_scores, len(names), options.neighbor_count)
    return [(names[index0], names[index1]) for index0, index1 in sorted(edges)]


def _retrieve_pairs(job: Job, matcher: Matcher, names: list[str], options: PairSelectionOptions) -> list[Pair]:
    def get_pair(edge: pair_graph.Edge) -> Pair:
        return min(names[index] for index in edge), max(names[index] for index in edge)

    check_pair_count(len(names) * min(options.neighbor_count, len(names)))
    compute_scores = _index_job_images(job, matcher, names).compute_scores
    # Shards do not wait for one another, so none of them would know all results of a first round.
    has_second_round = options.second_round and job.shard_count == 1 and options.neighbor_count > 1
    second_count = options.neighbor_count // 2 if has_second_round else 0
    edges = pair_graph.propose_initial_edges(
        compute_scores,
        len(names),
        options.neighbor_count - second_count,
        positions=_read_positions(job.images, names),
        is_sequence=options.is_sequence,
    )
    logger.info("Retrieved %d pairs of %d images", len(edges), len(names))
    if has_second_round:
        counts = count_matches(replace(job, pairs=sorted(map(get_pair, edges))), matcher)
        match_counts = {edge: counts[get_pair(edge)] for edge in sorted(edges)}
        edges |= pair_graph.propose_additional_edges(compute_scores, len(names), second_count, match_counts)
        logger.info("The verified pairs suggest %d more", len(edges) - len(match_counts))
    return deduplicate_pairs(map(get_pair, edges))


def _read_positions(image_directory: Path, names: Sequence[str]) -> np.ndarray | None:
    """Return (n, 3) ECEF coordinates of the GPS tags, NaN for an image without one. Altitude is too noisy to use."""
    import pycolmap

    from gamma_hloc.sfm.exif import read_image_metadata

    geodetic = np.full((len(names), 3), np.nan)
    for index, name in enumerate(names):
        with suppress(InputError):  # matching reports a damaged image
            if gps := read_image_metadata(image_directory / name).gps:
                geodetic[index] = gps[0], gps[1], 0
    return None if np.isnan(geodetic).all() else pycolmap.GPSTransform().ellipsoid_to_ecef(geodetic)
