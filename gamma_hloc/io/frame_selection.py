"""Camera motion and sharpness of video frames, and the selection of frames for reconstruction.

One unit of motion is the target spacing of selected frames: `_UNIT_PARALLAX` of parallax, or `_UNIT_DISPLACEMENT` of
image displacement, whichever is reached first. Parallax alone would select nothing in a pan, or along a flat wall.
"""

from typing import NamedTuple

import cv2
import numpy as np

from gamma_hloc.geometry.coordinates import ImageSize

ANALYSIS_LONG_SIDE = 960  # sharpness is measured at this size
_TRACKING_LONG_SIDE = 480
_UNIT_PARALLAX = np.radians(1.5)
_UNIT_DISPLACEMENT = 0.12  # fraction of the image's width or height
_FOCAL_LENGTH_FACTOR = 0.85  # focal length over long side, typical of phones; it only scales the parallax
_TRACKING_FAILURE_MOTION = 1.5
_MAX_CORNERS, _MIN_CORNERS = 200, 12
_MIN_CORNER_RESPONSE = 1e-4  # above sensor noise
_BLUR_RATIO = 0.35  # a frame is blurred if its sharpness is below this fraction of the reference frame's
_INITIAL_BLUR_RATIO = 0.7  # for the first frame, relative to the sharpest within one unit of motion
_MAX_BLUR_MOTION = 3.1  # a longer run of blurred frames is not skipped, so that the selected frames overlap
_MIN_SPACING = 0.25
_SHORT_CLIP_FRAME_COUNT = 20


class FrameMeasurement(NamedTuple):
    motion: float  # cumulative and non-decreasing
    sharpness: float  # 0 for a frame that must not be selected
    is_reference: bool


class MotionTracker:
    """Tracks corners from a reference frame, which is replaced after each unit of motion.

    Motion is measured against the reference, not the previous frame, so that camera shake in a pause does not
    accumulate. A tracker that starts at a reference frame with that frame's `motion` gives the same measurements.
    """

    def __init__(self, motion: float = 0.0) -> None:
        self._motion = self._reference_motion = motion
        self._reference = np.zeros((0, 0), np.uint8)
        self._reference_sharpness = 0.0
        self._corners = self._predictions = np.zeros((0, 2), np.float32)

    def update(self, gray: np.ndarray) -> FrameMeasurement:
        """Measure the next frame. All frames are (H, W) uint8 of one size."""
        sharpness, size = compute_sharpness(gray), ImageSize.from_array(gray)
        size = size.scaled(min(1, _TRACKING_LONG_SIDE / max(size)))
        smoothed = cv2.GaussianBlur(cv2.resize(gray, size, interpolation=cv2.INTER_AREA), (0, 0), 1)
        image = _normalize_exposure(smoothed)
        motion = 0.0
        if len(self._corners):
            motion = self._measure_motion(image, is_blurred=sharpness < _BLUR_RATIO * self._reference_sharpness)
        is_reference = motion >= 1 or not len(self._corners)
        if is_reference and len(corners := _detect_corners(smoothed)) < _MIN_CORNERS:
            return FrameMeasurement(self._motion, 0.0, False)  # a blank frame
        self._motion = max(self._motion, self._reference_motion + motion)
        if is_reference:
            self._reference, self._reference_motion, self._reference_sharpness = image, self._motion, sharpness
            self._corners = self._predictions = corners
        return FrameMeasurement(self._motion, sharpness, is_reference)

    def _measure_motion(self, image: np.ndarray, *, is_blurred: bool) -> float:
        points, is_tracked = _track_points(self._reference, image, self._corners, self._predictions)
        if is_tracked.sum() < _MIN_CORNERS // 2:
            return _TRACKING_FAILURE_MOTION
        size, xy0, xy1 = ImageSize.from_array(image), self._corners[is_tracked], points[is_tracked]
        self._predictions = np.where(is_tracked[:, None], points, self._corners + np.median(xy1 - xy0, 0))
        displacement = np.median(np.linalg.norm((xy1 - xy0) / size, axis=1)) / _UNIT_DISPLACEMENT
        # Blur and compression lose some tracks with no motion. Losing 60 % of them counts as one unit.
        track_loss = 0.0 if is_blurred else (0.75 - is_tracked.mean()) / 0.35
        parallax = compute_parallax(xy0, xy1, size) / _UNIT_PARALLAX
        return float(min(max(displacement, parallax, track_loss), _TRACKING_FAILURE_MOTION))


def compute_sharpness(gray: np.ndarray) -> float:
    """The geometric mean of the variances of the second derivatives in x and y, over the variance of the image.

    It is invariant to exposure, and more sensitive than the Laplacian to blur along one direction.
    """
    images = cv2.Sobel(gray, cv2.CV_16S, 2, 0), cv2.Sobel(gray, cv2.CV_16S, 0, 2), gray
    deviation_xx, deviation_yy, deviation = (cv2.meanStdDev(image)[1].item() for image in images)
    return float(deviation_xx * deviation_yy / max(deviation, 1) ** 2)


def compute_parallax(xy0: np.ndarray, xy1: np.ndarray, size: ImageSize) -> float:
    """The 85th percentile of the angles, in radians, between matched rays after the best-fitting camera rotation.

    The high percentile also measures an object that turns before a static background.
    """
    focal_length = _FOCAL_LENGTH_FACTOR * max(size)
    rays = np.pad(
        (np.stack([xy0, xy1]) - np.divide(size, 2)) / focal_length, ((0, 0), (0, 0), (0, 1)), constant_values=1
    )
    rays0, rays1 = rays / np.linalg.norm(rays, axis=2, keepdims=True)
    u, _, vt = np.linalg.svd(rays0.T @ rays1)
    return float(np.percentile(np.linalg.norm(rays0 @ u @ vt - rays1, axis=1), 85))


def _normalize_exposure(gray: np.ndarray) -> np.ndarray:
    """Lucas-Kanade assumes constant brightness, which automatic exposure violates."""
    mean, deviation = (value.item() for value in cv2.meanStdDev(gray))
    gain = 48 / max(deviation, 1)
    return cv2.addWeighted(gray, gain, gray, 0, 128 - gain * mean)


def _detect_corners(gray: np.ndarray) -> np.ndarray:
    corners, responses = cv2.goodFeaturesToTrackWithQuality(gray, _MAX_CORNERS, 0.005, max(gray.shape) / 32, None)
    if corners is None:
        return np.zeros((0, 2), np.float32)
    return corners.reshape(-1, 2)[responses.ravel() > _MIN_CORNER_RESPONSE]


def _track_points(
    image0: np.ndarray, image1: np.ndarray, xy0: np.ndarray, initial_xy1: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pyramidal Lucas-Kanade. Returns the points in `image1`, and which pass the forward-backward check."""
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.05
    options = {"winSize": (16, 16), "maxLevel": 3, "criteria": criteria, "flags": cv2.OPTFLOW_USE_INITIAL_FLOW}
    xy1, forward_status, _ = cv2.calcOpticalFlowPyrLK(image0, image1, xy0, initial_xy1.copy(), **options)
    backward_xy0, backward_status, _ = cv2.calcOpticalFlowPyrLK(image1, image0, xy1, xy0 + xy1 - initial_xy1, **options)
    is_consistent = np.linalg.norm(backward_xy0 - xy0, axis=1) < 1
    return xy1, (forward_status & backward_status).ravel().astype(bool) & is_consistent


def select_frames(motion: np.ndarray, sharpness: np.ndarray, max_frames: int | None = None) -> list[int]:
    """Indices of the sharpest frames at a spacing of about one unit of `motion`.

    The spacing is reduced for a clip with little motion, and increased until at most `max_frames` are selected.
    """
    usable = np.flatnonzero(sharpness > 0)
    if not len(usable):
        return []
    motion, sharpness = motion[usable], sharpness[usable]
    spacing = float(np.clip((motion[-1] - motion[0]) / _SHORT_CLIP_FRAME_COUNT, _MIN_SPACING, 1))
    while len(selected := _select_at_spacing(motion, sharpness, spacing)) > (max_frames or len(usable)):
        spacing *= 1.05
    return usable[selected].tolist()


def _select_at_spacing(motion: np.ndarray, sharpness: np.ndarray, spacing: float) -> list[int]:
    """Each frame is the sharpest of those from 0.7 to 1.3 times `spacing` after the previous one."""

    def find_sharpest(start: int, max_motion: float) -> int:
        return start + int(sharpness[start : np.searchsorted(motion, max_motion, "right")].argmax())

    start = int(np.argmax(sharpness >= _INITIAL_BLUR_RATIO * sharpness[find_sharpest(0, motion[0] + 1)]))
    selected = [last := find_sharpest(start, motion[start] + 0.5 * spacing)]
    while (start := int(np.searchsorted(motion, motion[last] + 0.7 * spacing))) < len(motion):
        end = np.searchsorted(motion, motion[last] + _MAX_BLUR_MOTION * max(spacing, 1), "right")
        is_sharp = sharpness[start:end] >= _BLUR_RATIO * sharpness[last]
        if is_sharp.any():
            start += int(is_sharp.argmax())
        elif end == len(motion):
            break
        last = find_sharpest(start, max(motion[last] + 1.3 * spacing, motion[start] + 0.3 * spacing))
        selected.append(last)
    return selected
