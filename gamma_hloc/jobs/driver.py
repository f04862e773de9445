"""The driver behind `gamma-hloc match` and `hloc.match_dense`: match pairs, build tracks, write the h5 files."""

import logging
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import filelock

from gamma_hloc.io import h5
from gamma_hloc.io.files import recover_transaction
from gamma_hloc.jobs.images import create_image_loader
from gamma_hloc.jobs.job import Job, summarize_errors
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.jobs.match_provider import ImagePrefetcher, JobMatchProvider
from gamma_hloc.jobs.outputs import write_outputs
from gamma_hloc.jobs.pair_matching import choose_worker_count, match_pairs
from gamma_hloc.jobs.plan import Plan, compute_keypoints_digest, make_plan
from gamma_hloc.jobs.progress import ProgressBar
from gamma_hloc.jobs.workers import THREADS_PER_PROCESS
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.pairs.ordering import build_graph
from gamma_hloc.tracks.builder import TrackBuilder
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)


def run_job(job: Job, matcher: Matcher) -> bool:
    """Bring the job's two files up to date. Return False only to a shard that leaves the merge to a slower one.

    An image that turns out to be damaged is reported after all the other pairs are written.
    """
    with ExitStack() as locks:
        locks.enter_context(lock_outputs(job))
        plan = make_plan(job, matcher.digest)
        if job.shard_count > 1:
            locks.close()
        errors: dict[str, str] = {}
        try:
            with _open_provider(job, matcher, plan) as provider:
                errors = match_pairs(job, matcher, provider, plan.unmatched_pairs)
        except OSError:
            # Shards that needed this one's pairs as links may have completed the job and deleted the journal.
            if job.shard_count == 1 or job.journal_directory.exists() or not job.matches.exists():
                raise
        if job.shard_count > 1:
            locks.enter_context(lock_outputs(job))
            plan = make_plan(job, matcher.digest)
        with _open_provider(job, matcher, plan) as provider:
            is_complete = _finish_job(job, matcher, plan, provider, errors.keys())
        if is_complete:
            shutil.rmtree(job.journal_directory)
    if errors:
        raise InputError(f"{summarize_errors(list(errors.values()))}. The work on all other pairs is saved")
    return is_complete


def count_matches(job: Job, matcher: Matcher) -> dict[Pair, int]:
    """Match the job's pairs into its journal only, and return the number of dense matches of each.

    A later `run_job` with further pairs of the same images reuses this work, and builds tracks on all of them.
    Pairs of a damaged image count 0, as do those of other shards.
    """
    with lock_outputs(job):
        plan = make_plan(job, matcher.digest)
        with _open_provider(job, matcher, plan) as provider:
            match_pairs(job, matcher, provider, plan.unmatched_pairs)
            counts = {frozenset(pair): provider.count_matches(pair) for pair in {*plan.stored, *plan.input_digests}}
    return {pair: counts.get(frozenset(pair)) or 0 for pair in job.pairs}


@contextmanager
def lock_outputs(job: Job) -> Iterator[None]:
    """Wait for other jobs on the same files, and clean up after one that was killed while it wrote them."""
    with ExitStack() as stack:
        for path in sorted((job.features.resolve(), job.matches.resolve())):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                logger.info("Waiting for another job that writes %s", path)
                stack.enter_context(lock)
        recover_transaction(job.features, job.matches)
        yield


@contextmanager
def _open_provider(job: Job, matcher: Matcher, plan: Plan) -> Iterator[JobMatchProvider]:
    try:
        with (
            Journal(job.journal_directory, job.shard_index) as journal,
            h5.open_for_reading(job.matches) as old_matches,
        ):
            loader = create_image_loader(plan.files, get_image_names(plan.input_digests), matcher, journal)
            journal.commit()
            worker_count = choose_worker_count(job, matcher)
            # The track stage takes over the caches of the worker processes, which have exited by then.
            cache_bytes = job.cache_bytes * max(1, worker_count // THREADS_PER_PROCESS)
            with ImagePrefetcher(loader, cache_bytes, worker_count) as images:
                yield JobMatchProvider(matcher, plan, loader, journal, old_matches, images)
    except sqlite3.Error as error:
        raise OSError(f"cannot save work in {job.journal_directory}: {error}") from error


def _finish_job(
    job: Job, matcher: Matcher, plan: Plan, provider: JobMatchProvider, damaged_images: Collection[str]
) -> bool:
    """Build the tracks and write the files, unless pairs of other shards are missing."""
    pairs = [pair for pair in plan.input_digests if not any(name in damaged_images for name in pair)]
    counts = {pair: count for pair in pairs if (count := provider.count_matches(pair)) is not None}
    if len(counts) < len(pairs):
        return False
    counts |= {pair: provider.count_matches(pair) or 0 for pair in plan.propagated}
    builder = TrackBuilder(provider, build_graph(counts), plan.frozen, job.max_kps, plan.tracks)
    digest = compute_digest(
        sorted((pair, provider.make_pair_key(pair)) for pair in pairs),
        job.max_kps,
        sorted((name, compute_keypoints_digest(keypoints.xy)) for name, keypoints in builder.keypoints.items()),
        *([plan.tracks.track_count, builder.order] if plan.tracks.track_count else []),
    )
    with ProgressBar(desc="Building tracks", unit="visit", total=2 * len(builder.order), delay=0.5) as bar:
        visits = builder.run(
            lambda visit, compute: provider.journal.get_or_compute(compute_digest(digest, visit), compute),
            provider.images.prefetch,
        )
        for _ in visits:
            bar.update()
    provider.journal.commit()
    try:
        write_outputs(job, matcher, plan, provider, builder, pairs)
    except OSError as error:
        raise OSError(f"cannot write {job.features} and {job.matches}: {error.strerror or error}") from error
    return True
