"""Epipolar geometry on NumPy arrays."""

import numpy as np


def compute_sampson_distances(fundamental: np.ndarray, xy0: np.ndarray, xy1: np.ndarray) -> np.ndarray:
    """Return the Sampson distance of each match, in the units of the points."""
    line1, line0 = xy0 @ fundamental[:, :2].T + fundamental[:, 2], xy1 @ fundamental[:2] + fundamental[2]
    residual = (line1[:, :2] * xy1).sum(1) + line1[:, 2]
    return abs(residual) / np.sqrt((line1[:, :2] ** 2 + line0[:, :2] ** 2).sum(1) + 1e-30)
