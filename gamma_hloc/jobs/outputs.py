"""Writing a job's features and matches files, in one transaction."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
from tqdm import tqdm

from gamma_hloc.io import h5
from gamma_hloc.io.files import write_transaction
from gamma_hloc.io.images import list_images
from gamma_hloc.jobs.job import Job, summarize_errors
from gamma_hloc.jobs.match_provider import JobMatchProvider
from gamma_hloc.jobs.plan import Plan, compute_keypoints_digest
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.tracks.builder import TrackBuilder
from gamma_hloc.tracks.keypoints import IndexMatches, match_by_tracks
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)


def write_outputs(
    job: Job, matcher: Matcher, plan: Plan, provider: JobMatchProvider, builder: TrackBuilder, pairs: Sequence[Pair]
) -> None:
    """Write `pairs` and their keypoints. This closes the old match file: Windows cannot replace an open one."""
    with h5.open_for_reading(job.features) as old_features:
        header = h5.read_header(old_features)
        is_shared = header.get("shared", False) if header else len(old_features) > 0
        # hloc's reconstruction reads the keypoints of every image in the directory.
        absent = [
            name
            for name in list_images(job.images)
            if name.isprintable() and (plan.rebuild or name not in old_features)
        ]
    if not (pairs or absent or plan.deleted_images or plan.deleted_pairs):
        return
    if plan.deleted_images:
        logger.warning("Removing the results of images that no longer exist: %s", summarize_errors(plan.deleted_images))
    metadata = {
        "conf": dataclasses.asdict(matcher.config) | {"weights": Path(matcher.config.weights).name},
        "weights": matcher.weights_digest,
    }
    features_metadata = metadata | {
        "match_files": sorted({*header.get("match_files", []), job.matches.name}),
        "shared": is_shared,
        "track_count": builder.track_count,
    }
    paths = [job.features, job.matches] if pairs or plan.deleted_pairs or plan.rebuild else [job.features]
    with write_transaction(*paths) as (features_path, *matches_paths):
        with h5.open_for_writing(
            features_path, features_metadata, copy_of=None if plan.rebuild else job.features
        ) as file:
            _write_features(file, job, plan, builder, absent)
        for matches_path in matches_paths:
            with h5.open_for_writing(matches_path, metadata, copy_of=None if plan.rebuild else job.matches) as file:
                _write_matches(file, job, plan, provider, builder, pairs, matcher.config.max_error)
        provider.close_old_matches()


def _write_features(file: h5py.File, job: Job, plan: Plan, builder: TrackBuilder, absent: Sequence[str]) -> None:
    for name in plan.deleted_images:
        h5.delete_group(file, name)
    for name in sorted({*absent} - builder.keypoints.keys()):
        h5.write_keypoints(file, name, np.zeros((0, 2)), np.zeros(0))
    references = [name for name in plan.frozen if not len(h5.read_keypoints(file, name))]
    for name in sorted([*builder.order, *references]):
        keypoints = builder.keypoints[name]
        tracks = keypoints.to_arrays()[1:] if job.max_kps and name not in plan.frozen else ()
        h5.write_keypoints(file, name, keypoints.xy, keypoints.compute_scores(), plan.files[name].input_digest, tracks)


def _write_matches(
    file: h5py.File,
    job: Job,
    plan: Plan,
    provider: JobMatchProvider,
    builder: TrackBuilder,
    pairs: Sequence[Pair],
    max_error: float,
) -> None:
    digests = {name: compute_keypoints_digest(keypoints.xy) for name, keypoints in builder.keypoints.items()}
    for pair in plan.deleted_pairs:
        h5.delete_group(file, h5.get_group_name(pair))
    for record in plan.reindexed:
        _reindex_pair(file, record, builder, digests)
    for name0, name1 in tqdm(sorted(pairs), desc="Writing", unit="pair", delay=2):
        dense = provider.get_dense_matches(pair := (name0, name1))
        assignment = builder.assign_matches(name0, name1, h5.orient_matches(pair, dense), max_error)
        record = h5.Record(name0, name1, plan.input_digests[pair], digests[name0] + digests[name1], job.max_kps)
        h5.write_pair(file, record, dense, *assignment)


def _reindex_pair(file: h5py.File, record: h5.Record, builder: TrackBuilder, digests: Mapping[str, str]) -> None:
    """Keep a stored pair's matches, and add those of the keypoints that were appended to its images."""
    matches0, scores0 = h5.read_assignment(file, record.pair)
    parts = [IndexMatches.from_assignment(matches0, scores0)]
    keypoints0, keypoints1 = map(builder.keypoints.get, record.pair)
    if keypoints0 and keypoints1 and h5.count_dense_matches(file, record.pair):
        parts.append(match_by_tracks(keypoints0, keypoints1))
    middle = len(record.keypoints) // 2
    digest = digests.get(record.name0, record.keypoints[:middle]) + digests.get(record.name1, record.keypoints[middle:])
    assignment = IndexMatches.concatenate(*parts).to_assignment(len(keypoints0 or matches0))
    h5.replace_assignment(file, record._replace(keypoints=digest), *assignment)
