"""An image's keypoints, and the matches between two images' keypoints. All coordinates are in stored pixels."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.kernels.neighbors import find_nearest

TRANSFER_RADIUS = 12.0  # network pixels within which a dense match predicts a keypoint's position in the other image


@dataclass(frozen=True, eq=False)
class Keypoints:
    """Journals store the fields in this order."""

    xy: np.ndarray  # (K, 2)
    track: np.ndarray  # (K,), track IDs
    error: np.ndarray  # (K,), the standard error relative to the track's first point; infinite if never aligned
    spacing: np.ndarray  # (K,), pixels between the samples of the track's patch in this image
    aliases: np.ndarray  # (A, 2): the ID of another track that coincides with a keypoint, and that keypoint's index

    @classmethod
    def start_tracks(cls, xy: np.ndarray, first_track: int, spacing: float) -> "Keypoints":
        """Start one track at each point, with IDs from `first_track`."""
        spacings = np.full(len(xy), spacing, np.float32)
        tracks = first_track + np.arange(len(xy))
        return cls(xy.astype(np.float32), tracks, np.zeros_like(spacings), spacings, np.zeros((0, 2), int))

    @classmethod
    def empty(cls) -> "Keypoints":
        return cls.start_tracks(np.zeros((0, 2)), 0, 1)

    def __len__(self) -> int:
        return len(self.xy)

    def __getitem__(self, selection: np.ndarray) -> "Keypoints":
        index, new_index = np.arange(len(self))[selection], np.full(len(self), -1)
        new_index[index] = np.arange(len(index))
        aliases = np.column_stack([self.aliases[:, 0], new_index[self.aliases[:, 1]]])
        xy, track, error, spacing = (column.take(index, 0) for column in self.to_arrays()[:-1])
        return Keypoints(xy, track, error, spacing, aliases[aliases[:, 1] >= 0])

    def __add__(self, other: "Keypoints") -> "Keypoints":
        xy, track, error, spacing = map(np.concatenate, zip(self.to_arrays()[:-1], other.to_arrays()[:-1], strict=True))
        aliases = np.concatenate([self.aliases, other.aliases + np.array([0, len(self)])])
        return Keypoints(xy, track, error, spacing, aliases)

    def to_arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def list_tracks(self) -> np.ndarray:
        """Return the IDs of the keypoints' own tracks, followed by those of the aliases."""
        return np.concatenate([self.track, self.aliases[:, 0]])

    def compute_scores(self) -> np.ndarray:
        return np.maximum(1 / (1 + self.error), 0.05).astype(np.float32)


class IndexMatches(NamedTuple):
    """Matches between keypoint indices, in order of priority. They need not be one-to-one."""

    index0: np.ndarray
    index1: np.ndarray
    scores: np.ndarray

    @classmethod
    def concatenate(cls, *parts: "IndexMatches") -> "IndexMatches":
        empty = np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32)
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @classmethod
    def from_assignment(cls, matches0: np.ndarray, scores0: np.ndarray) -> "IndexMatches":
        index0 = np.flatnonzero(matches0 >= 0)
        return cls(index0, matches0[index0], scores0[index0])

    def to_assignment(self, keypoint_count0: int) -> tuple[np.ndarray, np.ndarray]:
        """Return hloc's one-to-one `matches0` and `matching_scores0`. A keypoint keeps its first match."""
        index0, index1, scores = self
        for side in range(2):
            indices, positions = (index0, index1)[side], np.arange(len(scores))
            first_position = np.full(indices.max(initial=0) + 1, len(scores))
            np.minimum.at(first_position, indices, positions)
            is_first = first_position[indices] == positions
            index0, index1, scores = index0[is_first], index1[is_first], scores[is_first]
        matches0, scores0 = np.full(keypoint_count0, -1, np.int32), np.zeros(keypoint_count0, np.float16)
        matches0[index0], scores0[index0] = index1, scores
        return matches0, scores0


def match_by_tracks(keypoints0: Keypoints, keypoints1: Keypoints) -> IndexMatches:
    """Match the keypoints that lie on the same track."""
    _, *positions = np.intersect1d(
        keypoints0.list_tracks(), keypoints1.list_tracks(), assume_unique=True, return_indices=True
    )
    index0, index1 = (
        np.concatenate([np.arange(len(keypoints)), keypoints.aliases[:, 1]])[position]
        for keypoints, position in zip((keypoints0, keypoints1), positions, strict=True)
    )
    scores = np.minimum(keypoints0.compute_scores()[index0], keypoints1.compute_scores()[index1])
    return IndexMatches(index0, index1, scores)


def match_frozen_keypoints(
    matches: Matches, xy0: np.ndarray, xy1: np.ndarray, radius: float, max_error: float
) -> IndexMatches:
    """Transfer `xy0` by the `matches` within `radius`, and match each to the nearest of `xy1` within `max_error`."""
    index0, transferred = matches.transfer_points(xy0, radius)
    index1 = find_nearest(xy1, transferred.xy1, max_error)
    order = np.flatnonzero(index1 >= 0)
    order = order[np.argsort(np.linalg.norm(xy1[index1[order]] - transferred.xy1[order], axis=1), kind="stable")]
    return IndexMatches(index0[order], index1[order], transferred.confidence[order])
