"""Scoring of a pair's matches against a relative pose, a homography or labelled correspondences."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import poselib
import pycolmap

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.geometry.metrics import compute_auc, compute_pose_error
from gamma_hloc.io.images import read_image_size
from gamma_hloc.kernels.neighbors import find_nearest

Scores = dict[str, float | list[float]]
RANSAC_SEEDS = 0, 1, 2
HOMOGRAPHY_SHORT_SIDE = 480  # homography errors are in pixels at this size
_HOMOGRAPHY_THRESHOLD = 3.0
_MAX_POSE_ERROR, _MAX_CORNER_ERROR = 180.0, 1e6  # the errors of a failed estimate
_REPEATABILITY_KEYPOINT_COUNT = 2000
_RECALL_THRESHOLD = 10.0  # stored pixels


class Prediction(NamedTuple):
    """A matcher's output in stored pixels. A detector-free matcher has no keypoints."""

    matches: Matches
    keypoints0: np.ndarray | None = None
    keypoints1: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class PoseSample:
    image0: Path
    image1: Path
    camera0: pycolmap.Camera
    camera1: pycolmap.Camera
    cam1_from_cam0: np.ndarray  # (3, 4)
    ransac_threshold: float  # undistorted pixels
    # LoFTR's threshold of a correct match: the squared symmetric epipolar distance, in normalized coordinates.
    # With None, a match is correct if its Sampson distance is below `ransac_threshold`.
    epipolar_threshold: float | None = None

    def evaluate_matches(self, prediction: Prediction) -> Scores:
        cameras, matches = (self.camera0, self.camera1), prediction.matches
        xy0, xy1 = (
            camera.cam_from_img(coordinates.to_colmap(xy.astype(float))).reshape(-1, 2)
            for camera, xy in zip(cameras, (matches.xy0, matches.xy1), strict=True)
        )
        is_finite = np.isfinite(xy0 + xy1).all(1)  # undistortion fails outside the camera model's field of view
        xy0, xy1, is_correct = xy0[is_finite], xy1[is_finite], np.zeros(len(matches), bool)
        focal0, focal1 = ([camera.focal_length_x, camera.focal_length_y] for camera in cameras)
        essential = pycolmap.essential_matrix_from_pose(pycolmap.Rigid3d(self.cam1_from_cam0))
        if self.epipolar_threshold is None:
            fundamental = essential / np.outer([*focal1, 1], [*focal0, 1])
            distances = compute_sampson_distances(fundamental, xy0 * focal0, xy1 * focal1)
            is_correct[is_finite] = distances < self.ransac_threshold
        else:
            is_correct[is_finite] = (_compute_line_distances(essential, xy0, xy1) ** 2).sum(0) < self.epipolar_threshold
        pinholes = [{"model": "PINHOLE", "width": 0, "height": 0, "params": [*f, 0, 0]} for f in (focal0, focal1)]
        errors, inlier_count = [_MAX_POSE_ERROR] * len(RANSAC_SEEDS), 0
        for index, seed in enumerate(RANSAC_SEEDS if len(xy0) >= 5 else ()):
            options = {"max_epipolar_error": self.ransac_threshold, "seed": seed}
            pose, info = poselib.estimate_relative_pose(xy0 * focal0, xy1 * focal1, *pinholes, options, {})
            if (inlier_count := info["num_inliers"]) and pose.t.any():
                errors[index] = compute_pose_error(pose.Rt, self.cam1_from_cam0)
        return {"error": errors, "inliers": inlier_count, **_compute_precision(is_correct)}


@dataclass(frozen=True, eq=False)
class HomographySample:
    """A pair is solved, as in EVD, if ten inliers lie within 10 stored pixels of the ground truth."""

    image0: Path
    image1: Path
    homography: np.ndarray
    max_matches: int | None = None

    def evaluate_matches(self, prediction: Prediction) -> Scores:
        size0, size1 = read_image_size(self.image0), read_image_size(self.image1)
        resize = coordinates.make_resize_matrix(size1, size1.scaled(HOMOGRAPHY_SHORT_SIDE / min(size1)))
        threshold, matches = _HOMOGRAPHY_THRESHOLD / resize[0, 0], prediction.matches[: self.max_matches]
        residuals = np.linalg.norm(coordinates.transform_points(self.homography, matches.xy0) - matches.xy1, axis=1)
        true_corners = coordinates.transform_points(resize @ self.homography, size0.corners())
        errors, is_inlier = [_MAX_CORNER_ERROR] * len(RANSAC_SEEDS), np.zeros(len(matches), bool)
        for index, seed in enumerate(RANSAC_SEEDS if len(matches) >= 4 else ()):
            estimate, info = poselib.estimate_homography(
                matches.xy0.astype(float), matches.xy1.astype(float), {"max_reproj_error": threshold, "seed": seed}, {}
            )
            is_inlier = np.array(info["inliers"], bool)
            with np.errstate(all="ignore"):
                corners = coordinates.transform_points(resize @ estimate, size0.corners())
                errors[index] = float(np.fmin(np.linalg.norm(corners - true_corners, axis=1).mean(), _MAX_CORNER_ERROR))
        scores: Scores = {"error": errors, "inliers": int(is_inlier.sum())}
        scores["solved"] = int((residuals[is_inlier] < _RECALL_THRESHOLD).sum() >= 10)
        if prediction.keypoints0 is not None and prediction.keypoints1 is not None:
            count = _REPEATABILITY_KEYPOINT_COUNT
            warped = coordinates.transform_points(self.homography, prediction.keypoints0[:count])
            is_repeated = find_nearest(prediction.keypoints1[:count], warped[size1.contains(warped)], threshold) >= 0
            scores["repeatability"] = 100 * float(is_repeated.sum() / max(len(is_repeated), 1))
        return scores | _compute_precision(residuals < threshold)


@dataclass(frozen=True, eq=False)
class CorrespondenceSample:
    """Recall is the percentage of labelled points whose mean distance to the estimated epipolar lines is small."""

    image0: Path
    image1: Path
    correspondences: np.ndarray  # (N, 4): x0, y0, x1, y1

    def evaluate_matches(self, prediction: Prediction) -> Scores:
        matches, recalls, inlier_count = prediction.matches, np.zeros(len(RANSAC_SEEDS)), 0
        for index, seed in enumerate(RANSAC_SEEDS if len(matches) >= 8 else ()):
            options = {"max_epipolar_error": max(read_image_size(self.image0)) / 1024, "seed": seed}
            estimate, info = poselib.estimate_fundamental(
                matches.xy0.astype(float), matches.xy1.astype(float), options, {}
            )
            if inlier_count := info["num_inliers"]:
                distances = _compute_line_distances(estimate, self.correspondences[:, :2], self.correspondences[:, 2:])
                recalls[index] = 100 * np.mean(distances.mean(0) < _RECALL_THRESHOLD)
        return {"recall": float(recalls.mean()), "inliers": inlier_count}


Sample = PoseSample | HomographySample | CorrespondenceSample


def _compute_line_distances(fundamental: np.ndarray, xy0: np.ndarray, xy1: np.ndarray) -> np.ndarray:
    """(2, M) distances of the points in each image to the epipolar lines of their matches."""
    if not len(xy0):
        return np.zeros((2, 0))
    lines = np.stack([cv2.computeCorrespondEpilines(xy, index, fundamental) for xy, index in ((xy1, 2), (xy0, 1))])
    lines = lines.reshape(2, -1, 3)
    return abs((lines[..., :2] * [xy0, xy1]).sum(2) + lines[..., 2])


def _compute_precision(is_correct: np.ndarray) -> Scores:
    """Matches are sorted by confidence. With more than 1000, the top 1000 and the rest are also scored separately."""
    subsets = {"precision": is_correct}
    if len(is_correct) > 1000:
        subsets |= {"precision_top1000": is_correct[:1000], "precision_rest": is_correct[1000:]}
    return {name: 100 * float(subset.sum() / max(len(subset), 1)) for name, subset in subsets.items()}


def summarize_scores(pair_scores: Sequence[Scores], auc_thresholds: Sequence[float]) -> dict[str, float]:
    """The AUC at each threshold, averaged over the seeds; the number of solved pairs; the mean of other scores."""
    summary: dict[str, float] = {"pairs": len(pair_scores)}
    errors_by_seed = np.array([scores.get("error", []) for scores in pair_scores]).T
    for threshold in auc_thresholds:
        summary[f"auc@{threshold}"] = float(np.mean([compute_auc(errors, threshold) for errors in errors_by_seed]))
    for name in dict.fromkeys(name for scores in pair_scores for name in scores if name != "error"):
        values = np.array([scores[name] for scores in pair_scores if name in scores])
        summary[name] = int(values.sum()) if name == "solved" else float(values.mean())
    return summary
