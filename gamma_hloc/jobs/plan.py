"""Comparing a job with what its output files already hold."""

import enum
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import h5py
import numpy as np

from gamma_hloc.io import h5
from gamma_hloc.jobs.job import ImageFile, Job, inspect_images
from gamma_hloc.pairs.generation import deduplicate_pairs, get_image_names
from gamma_hloc.tracks.builder import ExistingTracks
from gamma_hloc.tracks.keypoints import Keypoints
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair

_REMEDY = "choose another output, delete the old files, or overwrite"


class PairStatus(enum.Enum):
    NEW = enum.auto()  # to be matched
    CURRENT = enum.auto()
    REASSIGN = enum.auto()  # its dense matches are current, but the keypoints that `matches0` indexes are gone
    CONFLICT = enum.auto()  # stored from other inputs, or by another program


@dataclass(frozen=True)
class ExistingOutputs:
    records: Mapping[frozenset[str], h5.Record]  # without those of deleted images
    foreign_pairs: Collection[Pair]  # the job's pairs that another program wrote
    has_foreign_matches: bool
    is_exclusive: bool  # gamma-hloc wrote the whole features file, and only for this match file
    track_count: int
    deleted_images: Sequence[str]  # with `overwrite` only
    deleted_pairs: Sequence[Pair]

    def get_record(self, pair: Pair) -> h5.Record | None:
        return self.records.get(frozenset(pair))


@dataclass(frozen=True)
class Plan:
    files: Mapping[str, ImageFile]
    input_digests: Mapping[Pair, str]  # the pairs to write, each with the digest of all that its matches depend on
    stored: Mapping[Pair, Pair]  # the pairs whose dense matches are current in the file, with their direction there
    frozen: Mapping[str, np.ndarray]  # existing keypoints without tracks
    tracks: ExistingTracks
    deleted_images: Sequence[str]
    deleted_pairs: Sequence[Pair]
    rebuild: bool  # nothing in the old files is kept
    propagated: Sequence[Pair] = ()  # the stored pairs along which an extension also transfers tracks
    reindexed: Sequence[h5.Record] = ()  # the stored pairs of the extendable images, whose `matches0` grows

    @property
    def unmatched_pairs(self) -> list[Pair]:
        return [pair for pair in self.input_digests if pair not in self.stored]


def compute_keypoints_digest(xy: np.ndarray) -> str:
    return hashlib.sha256(xy.astype(np.float32).tobytes()).hexdigest()[:16]


def compute_input_digest(settings_digest: str, files: Mapping[str, ImageFile], pair: Pair) -> str:
    return compute_digest(settings_digest, *(files[name].input_digest for name in sorted(pair)))


def read_existing_outputs(job: Job, features: h5py.File, matches: h5py.File) -> ExistingOutputs:
    records, has_foreign_matches = h5.read_records(matches)
    header = h5.read_header(features)
    deleted: set[str] = set()
    if job.overwrite:
        names = {*h5.list_own_images(features), *get_image_names(record.pair for record in records.values())}
        deleted = {name for name in names if not (job.images / name).exists()}
    foreign_pairs = {
        pair
        for pair in (job.pairs if has_foreign_matches else ())
        for group in map(h5.get_group_name, (pair, pair[::-1]))
        if group in matches and group not in records
    }
    is_exclusive = header.get("match_files") == [job.matches.name] and not header.get("shared")
    return ExistingOutputs(
        records={frozenset(record.pair): record for record in records.values() if deleted.isdisjoint(record.pair)},
        foreign_pairs=foreign_pairs,
        has_foreign_matches=has_foreign_matches,
        is_exclusive=is_exclusive,
        track_count=header.get("track_count", 0),
        deleted_images=sorted(deleted) if is_exclusive and not has_foreign_matches else [],
        deleted_pairs=[record.pair for record in records.values() if not deleted.isdisjoint(record.pair)],
    )


def classify_pair(record: h5.Record | None, input_digest: str, keypoint_digests: Mapping[str, str]) -> PairStatus:
    """`input_digest` denotes the pair's present inputs, and `keypoint_digests` the keypoints that remain."""
    if record is None:
        return PairStatus.NEW
    if record.source != input_digest:
        return PairStatus.CONFLICT
    return PairStatus.CURRENT if _has_keypoints(record, keypoint_digests) else PairStatus.REASSIGN


def _has_keypoints(record: h5.Record, keypoint_digests: Mapping[str, str]) -> bool:
    return record.keypoints == keypoint_digests[record.name0] + keypoint_digests[record.name1]


def find_stale_pairs(
    records: Iterable[h5.Record], keypoint_digests: Mapping[str, str], rebuilt_images: set[str]
) -> list[h5.Record]:
    """Return the `records` whose keypoints are gone, or are about to be replaced."""
    return sorted(
        record
        for record in records
        if not (_has_keypoints(record, keypoint_digests) and rebuilt_images.isdisjoint(record.pair))
    )


def make_plan(job: Job, settings_digest: str) -> Plan:
    """`settings_digest` is the matcher's `digest`."""
    pairs = deduplicate_pairs(job.pairs)
    with h5.open_for_reading(job.matches) as matches, h5.open_for_reading(job.features) as features:
        existing = read_existing_outputs(job, features, matches)
        other_records = [existing.records[key] for key in existing.records.keys() - set(map(frozenset, pairs))]
        # Keypoints are rebuilt only if no pair outside this job, in any match file, can refer to them.
        rebuild = job.overwrite and existing.is_exclusive and not (other_records or existing.has_foreign_matches)
        files = inspect_images(job, get_image_names(pairs))
        keypoints = _read_kept_keypoints(job, None if rebuild else features, files)
        other_names = {name for record in other_records for name in record.pair} - files.keys()
        keypoint_digests = {name: compute_keypoints_digest(keypoints.get(name, np.zeros(0))) for name in files}
        keypoint_digests |= {name: compute_keypoints_digest(h5.read_keypoints(features, name)) for name in other_names}

        def classify(pair: Pair) -> PairStatus:
            if pair in existing.foreign_pairs:
                return PairStatus.CONFLICT
            input_digest = compute_input_digest(settings_digest, files, pair)
            return classify_pair(existing.get_record(pair), input_digest, keypoint_digests)

        statuses = {pair: PairStatus.NEW if job.overwrite else classify(pair) for pair in pairs}
        _check_conflicts(job, existing, statuses)
        pending = [pair for pair in pairs if statuses[pair] is not PairStatus.CURRENT]

        stale = find_stale_pairs(other_records, keypoint_digests, set(get_image_names(pending)) - keypoints.keys())
        stale_files = inspect_images(job, sorted(other_names.intersection(get_image_names(r.pair for r in stale))))
        files |= stale_files
        keypoints |= _read_kept_keypoints(job, features, stale_files)
        for record in stale:
            statuses[record.pair] = (
                PairStatus.NEW if classify(record.pair) is PairStatus.CONFLICT else PairStatus.REASSIGN
            )
            pending.append(record.pair)

        plan = Plan(
            files=files,
            input_digests={pair: compute_input_digest(settings_digest, files, pair) for pair in pending},
            stored={
                pair: existing.records[frozenset(pair)].pair
                for pair, status in statuses.items()
                if status is not PairStatus.NEW
            },
            frozen={name: keypoints[name] for name in get_image_names(pending) if name in keypoints},
            tracks=ExistingTracks(track_count=0 if rebuild else existing.track_count),
            deleted_images=existing.deleted_images,
            deleted_pairs=existing.deleted_pairs,
            rebuild=rebuild,
        )
        return plan if job.max_kps is None or job.references else _add_existing_tracks(job, plan, existing, features)


def _check_conflicts(job: Job, existing: ExistingOutputs, statuses: Mapping[Pair, PairStatus]) -> None:
    for pair, status in statuses.items():
        require(
            status is not PairStatus.CONFLICT,
            f"{job.matches} holds the pair {' '.join(pair)} from other weights, settings or images, or from another "
            f"version of the matcher; {_REMEDY}",
        )
        if status is not PairStatus.NEW:
            max_kps = existing.records[frozenset(pair)].max_kps
            require(
                len({max_kps, job.max_kps} - {None}) <= 1,
                f"{job.matches} was made with max_kps {max_kps}, not {job.max_kps}; {_REMEDY}",
            )


def _read_kept_keypoints(job: Job, features: h5py.File | None, files: Mapping[str, ImageFile]) -> dict[str, np.ndarray]:
    """Return the keypoints that a 3-D model may refer to: those in the reference files, and those in `features`."""
    keypoints: dict[str, np.ndarray] = {}
    with ExitStack() as stack:
        sources = [(path, stack.enter_context(h5.open_for_reading(path))) for path in job.references]
        for path, source in sources + ([] if features is None else [(job.features, features)]):
            for name, file in files.items():
                if not len(xy := h5.read_keypoints(source, name)):
                    continue
                if h5.read_image_digest(source, name) not in (None, file.input_digest):
                    require(
                        job.overwrite and source is features,
                        f"image {name} or its mask has changed since {path} was made; {_REMEDY}",
                    )
                    continue
                require(
                    np.array_equal(keypoints.setdefault(name, xy), xy),
                    f"{path} and the reference features disagree on {name}; choose another output",
                )
    return keypoints


def _read_tracked_keypoints(features: h5py.File, names: Iterable[str]) -> dict[str, Keypoints]:
    tracks = {name: h5.read_tracks(features, name) for name in sorted(names)}
    return {name: Keypoints(h5.read_keypoints(features, name), *arrays) for name, arrays in tracks.items() if arrays}


def _add_existing_tracks(job: Job, plan: Plan, existing: ExistingOutputs, features: h5py.File) -> Plan:
    """Continue the tracks that `features` holds, and extend them if the job adds pairs to the map.

    A job whose new pairs each join one new image to one known image may be localizing queries. hloc then looks the
    known images' keypoints up in a 3-D model, and would fail on an index that the model does not have.
    """
    tracked = _read_tracked_keypoints(features, plan.frozen)
    new_pairs = [pair for pair in plan.input_digests if existing.get_record(pair) is None]
    extends_map = any((name0 in plan.frozen) == (name1 in plan.frozen) for name0, name1 in new_pairs)
    plan = replace(
        plan,
        frozen={name: xy for name, xy in plan.frozen.items() if name not in tracked},
        tracks=replace(plan.tracks, keypoints=tracked),
    )
    if not (extends_map and existing.is_exclusive) or existing.has_foreign_matches:
        return plan
    return _add_extension(job, plan, existing, features, tracked.keys() & get_image_names(new_pairs))


def _add_extension(job: Job, plan: Plan, existing: ExistingOutputs, features: h5py.File, names: set[str]) -> Plan:
    """Make the images `names` and their neighbors extendable. Weak pairs share tracks through such neighbors."""
    pending = set(map(frozenset, plan.input_digests))
    records = sorted(record for key, record in existing.records.items() if key not in pending)
    adjacent = [record.pair for record in records if not names.isdisjoint(record.pair)]
    files = dict(plan.files)
    for name in sorted(set(get_image_names(adjacent)) - files.keys()):
        with suppress(InputError):  # an image that is gone or has changed stays frozen
            if (file := inspect_images(job, [name])[name]).input_digest == h5.read_image_digest(features, name):
                files[name] = file
    tracked = dict(plan.tracks.keypoints)
    tracked |= _read_tracked_keypoints(features, set(get_image_names(adjacent)) - tracked.keys())
    propagated = [pair for pair in adjacent if all(name in files and name in tracked for name in pair)]
    extendable = names.union(*propagated)
    reindexed = [record for record in records if not extendable.isdisjoint(record.pair)]
    tracked |= _read_tracked_keypoints(features, set(get_image_names(each.pair for each in reindexed)) - tracked.keys())
    return replace(
        plan,
        files=files,
        stored={**plan.stored, **{pair: pair for pair in propagated}},
        tracks=replace(plan.tracks, keypoints=tracked, extendable=extendable),
        propagated=propagated,
        reindexed=reindexed,
    )
