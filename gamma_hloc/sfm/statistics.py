"""Statistics and pose errors of a COLMAP model."""

import itertools
from collections.abc import Mapping

import numpy as np
import pycolmap

from gamma_hloc.geometry.metrics import compute_auc, compute_pose_error
from gamma_hloc.io.models import get_poses


def compute_model_statistics(model: pycolmap.Reconstruction, image_count: int) -> dict[str, float]:
    return {
        "images": image_count,
        "registered": model.num_reg_images(),
        "points": model.num_points3D(),
        "mtl": model.compute_mean_track_length(),
        "mre": model.compute_mean_reprojection_error(),
        "mopi": model.compute_mean_observations_per_reg_image(),
    }


def compute_relative_pose_errors(
    poses: Mapping[str, pycolmap.Rigid3d], true_poses: Mapping[str, pycolmap.Rigid3d]
) -> np.ndarray:
    """Return the error in degrees for every pair of true poses. A pair with an unregistered image counts as 180."""
    errors = []
    for name0, name1 in itertools.combinations(sorted(true_poses), 2):
        if name0 in poses and name1 in poses:
            errors.append(compute_pose_error(*((p[name1] * p[name0].inverse()).matrix() for p in (poses, true_poses))))
        else:
            errors.append(180.0)
    return np.array(errors)


def compute_pose_statistics(
    model: pycolmap.Reconstruction, true_poses: Mapping[str, pycolmap.Rigid3d]
) -> dict[str, float]:
    errors = compute_relative_pose_errors(get_poses(model), true_poses)
    return {
        "pose_error_deg": float(np.median(errors)),
        "auc@1": compute_auc(errors, 1),
        "auc@5": compute_auc(errors, 5),
    }
