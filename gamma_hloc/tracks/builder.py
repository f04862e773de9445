"""Growing tracks from image to image.

Images are visited in order of connectivity. Each takes over the tracks of the neighbors visited before it: the pair's
dense matches predict a track's position, and patch alignment at full resolution refines it. The image's own points then
start new tracks in the gaps. A second pass, in reverse order, propagates those to the earlier images.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.align import compute_affine_scale
from gamma_hloc.kernels.neighbors import find_nearest, suppress_by_radius
from gamma_hloc.matching.refinement import AlignedMatches
from gamma_hloc.pairs.ordering import order_by_connectivity
from gamma_hloc.tracks.keypoints import (
    TRANSFER_RADIUS,
    IndexMatches,
    Keypoints,
    match_by_tracks,
    match_frozen_keypoints,
)
from gamma_hloc.utils.types import Graph

# Distances are in network pixels, and alignment errors in samples of the patch.
_MIN_SEED_DISTANCE = 3.0  # from a new track to the image's keypoints
_MIN_TRACK_DISTANCE = 1.0  # the same for a track that is transferred from a neighbor
_MIN_APPENDED_DISTANCE = 0.75  # the same in an extendable image, where an earlier job's tracks take up the best points
_MAX_ALIAS_DISTANCE = 0.25
_MAX_ERROR = 0.26  # standard error of one alignment
_MAX_FIRST_ERROR = 0.17  # the same for a track's first transfer, which decides whether the point is worth tracking
_PATCH_SPACING, _MAX_PATCH_SPACING = 0.4, 0.6
_MIN_CORRELATION = 0.8
_MIN_SHARED_TRACKS = 60  # a pair keeps this many tracks even if they align badly, as between day and night
_MIN_SHARED_QUERY_TRACKS = 300  # more, since only some of a map's keypoints have a 3-D point
_MAX_ATTEMPTS = 3  # neighbors from which one track is tried in one image
_SEED_NEIGHBOR_COUNT = 4  # of an image's strongest neighbors, in which its own points are tried
_EXTENSION_SEED_NEIGHBOR_COUNT = 8  # the same when existing tracks are extended
_MIN_CAPACITY = 8192  # keypoints up to which an image starts tracks, however few it will keep
_PRESENT = 255  # the attempt count of a track that the visited image has
_PREFETCH_VISITS, _PREFETCH_IMAGES = 4, 64


class MatchProvider(Protocol):
    """The builder's input. All coordinates are in stored pixels."""

    def get_matches(self, name0: str, name1: str) -> Matches: ...

    def get_points(self, name: str) -> np.ndarray:
        """Return the image's repeatable points, best first."""

    def get_pixel_scale(self, name: str) -> float:
        """Return the side of a network pixel."""

    def align(self, name0: str, name1: str, initial: Matches, spacing: np.ndarray) -> AlignedMatches: ...


@dataclass(frozen=True)
class ExistingTracks:
    """The tracks of earlier jobs on the same output."""

    keypoints: Mapping[str, Keypoints] = field(default_factory=dict)
    track_count: int = 0  # greater than all of their IDs
    extendable: Collection[str] = ()  # the images that may get keypoints appended; the others are frozen


GetOrCompute = Callable[[str, Callable[[], list[np.ndarray]]], list[np.ndarray]]


class TrackBuilder:
    def __init__(
        self,
        match_provider: MatchProvider,
        graph: Graph,
        frozen: Mapping[str, np.ndarray],
        max_kps: int | None,
        existing: ExistingTracks | None = None,
    ) -> None:
        """`graph` holds each pair's match count. `frozen` holds keypoints without tracks, which never change."""
        self._provider, self._graph, self._max_kps = match_provider, graph, max_kps
        self._existing = existing = existing or ExistingTracks()
        self._frozen = {*frozen, *existing.keypoints}.difference(existing.extendable)
        unfrozen = [name for name in order_by_connectivity(graph) if name not in self._frozen]
        self.order = sorted(unfrozen, key=lambda name: name not in existing.extendable)
        self._seed_neighbor_count = _EXTENSION_SEED_NEIGHBOR_COUNT if existing.extendable else _SEED_NEIGHBOR_COUNT
        self._rank = {name: index for index, name in enumerate(self.order)}
        self._neighbors = {
            name: sorted(filter(weights.get, weights), key=lambda other: (-weights[other], other))
            for name, weights in graph.items()
        }
        self.keypoints: dict[str, Keypoints] = {}
        self.track_count = existing.track_count
        self._lengths: np.ndarray = np.zeros(0, np.int32)  # by track ID
        self._attempts: np.ndarray = np.zeros(0, np.uint8)  # by track ID, for the image being visited
        for name, keypoints in existing.keypoints.items():
            self._set_keypoints(name, keypoints)
        for name in sorted(frozen):
            self._set_keypoints(name, Keypoints.start_tracks(frozen[name], self.track_count, self._get_spacing(name)))

    def run(
        self,
        get_or_compute: GetOrCompute = lambda _, compute: compute(),
        prefetch: Callable[[Sequence[str]], None] = lambda _: None,
    ) -> Iterator[None]:
        """Yield after each visit, of two an image.

        `get_or_compute` may store a visit's result for a resumed run. `prefetch` receives the next images to align.
        """
        visits = [[name, *self._list_sources(name, is_first=True)] for name in self.order]
        visits += [[name, *self._list_sources(name, is_first=False)] for name in reversed(self.order)]
        for step, (name, *sources) in enumerate(visits):
            upcoming = list(itertools.chain(*visits[step : step + _PREFETCH_VISITS]))
            visit = partial(self._visit, name, sources, step < len(self.order), upcoming, prefetch)
            self._set_keypoints(name, Keypoints(*get_or_compute(f"{step} {name}", visit)))
            yield
        for name in self.order:
            self.keypoints[name] = self._select_keypoints(name)

    def assign_matches(
        self, name0: str, name1: str, matches: Matches, max_error: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `matches0` and `matching_scores0` for a pair with the dense `matches`."""
        keypoints0, keypoints1 = self.keypoints[name0], self.keypoints[name1]
        parts = [match_by_tracks(keypoints0, keypoints1)] if len(matches) else []
        if parts and name0 in self._frozen and name1 in self._frozen:
            radius = TRANSFER_RADIUS * self._provider.get_pixel_scale(name0)
            parts.append(match_frozen_keypoints(matches, keypoints0.xy, keypoints1.xy, radius, max_error))
        return IndexMatches.concatenate(*parts).to_assignment(len(keypoints0))

    def _set_keypoints(self, name: str, keypoints: Keypoints) -> None:
        """`keypoints` starts with the image's previous ones."""
        added = keypoints.track[len(self.keypoints.get(name, ())) :]
        self.keypoints[name] = keypoints
        self.track_count = max(self.track_count, int(added.max(initial=-1)) + 1)
        if len(self._lengths) < self.track_count:
            self._lengths, self._attempts = (np.pad(x, (0, self.track_count)) for x in (self._lengths, self._attempts))
        self._lengths[added] += 1

    def _count_existing(self, name: str) -> int:
        return len(self._existing.keypoints.get(name, ()))

    def _select_keypoints(self, name: str) -> Keypoints:
        """Return the existing keypoints, then up to `max_kps` of the new ones, longest tracks first."""
        keypoints, existing_count = self.keypoints[name], self._count_existing(name)
        tracks = keypoints.track[existing_count:]
        order = np.lexsort((tracks, -self._lengths[tracks]))
        max_count = self._max_kps
        if existing_count and max_count:
            max_count = min(max_count, max(0, 2 * max_count - existing_count), (self._lengths[tracks] > 1).sum())
        return keypoints[np.concatenate([np.arange(existing_count), existing_count + order[:max_count]])]

    def _list_sources(self, name: str, *, is_first: bool) -> list[str]:
        """Return the neighbors whose tracks the image's first or second visit takes over, strongest first."""
        return [other for other in self._neighbors[name] if (self._rank.get(other, -1) < self._rank[name]) == is_first]

    def _get_spacing(self, name: str) -> float:
        return max(1.0, _PATCH_SPACING * self._provider.get_pixel_scale(name))

    def _is_query(self, name: str) -> bool:
        return self._max_kps is None and self._frozen.issuperset(self._graph[name])

    def _visit(
        self,
        name: str,
        sources: Sequence[str],
        is_first: bool,
        upcoming: Sequence[str],
        prefetch: Callable[[Sequence[str]], None],
    ) -> list[np.ndarray]:
        keypoints = self.keypoints.get(name, Keypoints.empty())
        self._attempts[keypoints.list_tracks()] = _PRESENT
        for index, source in enumerate(sources, 1):
            prefetch([name, *upcoming[index : index + _PREFETCH_IMAGES]])
            keypoints = self._merge_keypoints(name, keypoints, self._transfer_tracks(source, name))
        for each in (keypoints, *(self.keypoints[source] for source in sources)):
            self._attempts[each.list_tracks()] = 0
        if is_first and not self._is_query(name):
            keypoints += self._start_tracks(name, keypoints)
        return keypoints.to_arrays()

    def _start_tracks(self, name: str, keypoints: Keypoints) -> Keypoints:
        """Return new tracks at the image's own points, where `keypoints` leaves gaps."""
        # Without a limit, tracks would accumulate along a slow sequence, only to be truncated at the end.
        max_count = self._max_kps and max(0, max(self._max_kps, _MIN_CAPACITY) - len(keypoints))
        if max_count == 0:
            return Keypoints.empty()
        points, pixel_scale = self._provider.get_points(name), self._provider.get_pixel_scale(name)
        points = points[find_nearest(keypoints.xy, points, _MIN_SEED_DISTANCE * pixel_scale) < 0]
        points = points[suppress_by_radius(points, _MIN_TRACK_DISTANCE * pixel_scale)]
        return Keypoints.start_tracks(points[:max_count], self.track_count, self._get_spacing(name))

    def _transfer_tracks(self, source: str, target: str) -> Keypoints:
        """Return the source's tracks that the target lacks, as keypoints of the target, best first."""
        keypoints = self.keypoints[source]
        attempts = self._attempts[keypoints.track]
        min_shared = _MIN_SHARED_QUERY_TRACKS if self._is_query(target) else _MIN_SHARED_TRACKS
        deficit = max(0, min_shared - np.count_nonzero(attempts == _PRESENT))
        is_candidate = (attempts < (_PRESENT if deficit else _MAX_ATTEMPTS)) & np.isfinite(keypoints.error)
        is_established = (self._lengths[keypoints.track] > 1) | (source in self._frozen)
        if not (deficit or target in self._neighbors[source][: self._seed_neighbor_count]):
            is_candidate &= is_established
        candidates = np.flatnonzero(is_candidate)
        radius = TRANSFER_RADIUS * self._provider.get_pixel_scale(source)
        index, initial = self._provider.get_matches(source, target).transfer_points(keypoints.xy[candidates], radius)
        candidates = candidates[index]
        if not len(candidates):
            return Keypoints.empty()
        tracks = keypoints.track[candidates]
        self._attempts[tracks] = np.minimum(attempts[candidates] + 1, _MAX_ATTEMPTS)

        spacing = np.maximum(keypoints.spacing[candidates], 1 / compute_affine_scale(initial.affine))
        aligned = self._provider.align(source, target, initial, spacing)
        spacing = spacing * compute_affine_scale(aligned.matches.affine)
        error = aligned.error * np.sqrt(spacing / self._get_spacing(target))
        is_precise = error < np.where(is_established[candidates], _MAX_ERROR, _MAX_FIRST_ERROR)
        is_precise &= aligned.correlation > _MIN_CORRELATION
        order = np.lexsort((-initial.confidence, error, ~is_precise))
        order = order[aligned.valid[order]][: max(np.count_nonzero(is_precise & aligned.valid), deficit)]
        total_error = np.where(is_precise, np.hypot(error, keypoints.error[candidates]), np.inf).astype(np.float32)
        spacing = np.minimum(spacing, _MAX_PATCH_SPACING / _PATCH_SPACING * self._get_spacing(target))
        return Keypoints(aligned.matches.xy1, tracks, total_error, spacing, np.zeros((0, 2), int))[order]

    def _merge_keypoints(self, name: str, keypoints: Keypoints, transferred: Keypoints) -> Keypoints:
        """Append the `transferred` keypoints that lie apart from `keypoints`. One that coincides becomes an alias."""
        if not len(transferred):
            return keypoints
        pixel_scale = self._provider.get_pixel_scale(name)
        min_distance = _MIN_APPENDED_DISTANCE if name in self._existing.extendable else _MIN_TRACK_DISTANCE
        min_distance = _MAX_ALIAS_DISTANCE if self._is_query(name) else min_distance
        nearest = find_nearest(keypoints.xy, transferred.xy, min_distance * pixel_scale)
        is_new, occupied = nearest < 0, np.flatnonzero(nearest >= 0)
        distances = np.linalg.norm(keypoints.xy[nearest[occupied]] - transferred.xy[occupied], axis=1)
        coincident = occupied[distances <= _MAX_ALIAS_DISTANCE * pixel_scale]
        aliases = np.column_stack([transferred.track[coincident], nearest[coincident]])
        self._attempts[transferred.track[occupied]] = _MAX_ATTEMPTS
        self._attempts[transferred.track[coincident]] = self._attempts[transferred.track[is_new]] = _PRESENT
        return replace(keypoints, aliases=np.concatenate([keypoints.aliases, aliases])) + transferred[is_new]
