"""The result of matching two images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gamma_hloc.geometry import coordinates
from gamma_hloc.kernels.neighbors import find_nearest


def invert_2x2(affine: np.ndarray) -> np.ndarray:
    """Invert (M, 2, 2) matrices; 20 times as fast as `np.linalg.inv`, and finite for singular ones."""
    a, b, c, d = affine.reshape(-1, 4).T
    determinant = a * d - b * c
    return (np.stack([d, -b, -c, a], 1) / np.where(abs(determinant) > 1e-9, determinant, 1)[:, None]).reshape(-1, 2, 2)


def matmul_2x2(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compute (M, 2, 2) @ (M, 2, K), several times as fast as `np.matmul` on such small matrices."""
    return left[:, :, :1] * right[:, :1] + left[:, :, 1:] * right[:, 1:]


@dataclass(frozen=True, eq=False)
class Matches:
    """Float32 arrays. Points are (x, y), and the center of the top-left pixel is (0, 0). M may be 0."""

    xy0: np.ndarray  # (M, 2), pixels of image 0
    xy1: np.ndarray  # (M, 2), pixels of image 1
    confidence: np.ndarray  # (M,), in [0, 1]
    affine: np.ndarray  # (M, 2, 2): a small step d from xy0 is a step affine @ d from xy1

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, selection: np.ndarray | slice) -> "Matches":
        index = np.arange(len(self))[selection]  # `take` copies short rows several times as fast as indexing does
        return Matches(*(x.take(index, 0) for x in (self.xy0, self.xy1, self.confidence, self.affine)))

    @classmethod
    def empty(cls) -> "Matches":
        return cls.from_table(np.zeros((0, 9), np.float32))

    @classmethod
    def from_points(cls, xy0: np.ndarray, xy1: np.ndarray, confidence: np.ndarray) -> "Matches":
        """Create matches whose local affine maps are the identity."""
        return cls.from_table(
            np.column_stack([xy0, xy1, confidence, np.tile([1, 0, 0, 1], (len(xy0), 1))]).astype(np.float32)
        )

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Matches":
        return cls(table[:, :2], table[:, 2:4], table[:, 4], table[:, 5:].reshape(-1, 2, 2))

    @classmethod
    def concatenate(cls, parts: Sequence["Matches"]) -> "Matches":
        return cls.from_table(np.concatenate([part.to_table() for part in (cls.empty(), *parts)]))

    def to_table(self) -> np.ndarray:
        """Return (M, 9) rows of `xy0`, `xy1`, `confidence` and the flattened `affine`."""
        return np.column_stack([self.xy0, self.xy1, self.confidence, self.affine.reshape(-1, 4)]).astype(np.float32)

    def sort_by_confidence(self) -> "Matches":
        return self[np.argsort(-self.confidence, kind="stable")]

    def swap_images(self) -> "Matches":
        return Matches(self.xy1, self.xy0, self.confidence, invert_2x2(self.affine))

    def transform(self, matrix0: np.ndarray, matrix1: np.ndarray) -> "Matches":
        """Apply a homography to the points of each image, and update the local affine maps."""
        affine = matmul_2x2(coordinates.compute_jacobians(matrix1, self.xy1), self.affine)
        affine = matmul_2x2(affine, invert_2x2(coordinates.compute_jacobians(matrix0, self.xy0)))
        return Matches(
            coordinates.transform_points(matrix0, self.xy0),
            coordinates.transform_points(matrix1, self.xy1),
            self.confidence,
            affine,
        )

    def transfer_points(self, xy0: np.ndarray, radius: float) -> tuple[np.ndarray, "Matches"]:
        """Predict matches for other points of image 0, each from the nearest match within `radius`.

        Returns the indices of the points that have such a match, and their predicted matches.
        """
        nearest = find_nearest(self.xy0, xy0, radius)
        index = np.flatnonzero(nearest >= 0)
        anchors, xy0 = self[nearest[index]], xy0[index]
        xy1 = anchors.xy1 + matmul_2x2(anchors.affine, (xy0 - anchors.xy0)[:, :, None])[:, :, 0]
        return index, Matches(xy0, xy1, anchors.confidence, anchors.affine)
