"""Pose errors and the area under their recall curve."""

import numpy as np
from numpy.typing import ArrayLike


def compute_auc(errors: ArrayLike, threshold: float) -> float:
    """Return the area under the recall curve up to `threshold`, in percent, as SuperGlue and LoFTR compute it."""
    sorted_errors = np.sort(errors)
    below = sorted_errors[sorted_errors < threshold]
    recall = np.arange(len(below) + 1) / len(sorted_errors)
    return float(100 * np.trapezoid([*recall, recall[-1]], [0, *below, threshold]) / threshold)


def compute_rotation_error(rotation0: np.ndarray, rotation1: np.ndarray) -> float:
    """Return the angle in degrees, from the chordal distance, which unlike the trace is accurate at small angles."""
    return float(np.degrees(2 * np.arcsin(min(1, np.linalg.norm(rotation0 - rotation1) / np.sqrt(8)))))


def compute_pose_error(estimated_3x4: np.ndarray, true_3x4: np.ndarray) -> float:
    """Return the larger of the rotation error and the angle between the translations (up to sign), in degrees."""
    estimated, true = estimated_3x4[:, 3], true_3x4[:, 3]
    translation_angle = np.degrees(np.arctan2(np.linalg.norm(np.cross(estimated, true)), abs(estimated @ true)))
    return max(float(translation_angle), compute_rotation_error(estimated_3x4[:, :3], true_3x4[:, :3]))
