import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc.geometry.epipolar import compute_sampson_distances
from gamma_hloc.geometry.metrics import compute_pose_error


def make_rotation(axis, degrees):
    return cv2.Rodrigues(np.radians(degrees) * axis / np.linalg.norm(axis))[0]


@given(st.integers(0, 999), st.floats(0, 179), st.floats(0, 89), st.sampled_from([-3, 0.1]))
def test_pose_error_is_the_larger_angle_whatever_the_translation_scale(seed, rotation_angle, translation_angle, scale):
    axis, other_axis, translation = np.random.default_rng(seed).normal(size=(3, 3))
    rotation = make_rotation(axis, 40)
    estimated_translation = scale * make_rotation(np.cross(translation, axis), translation_angle) @ translation
    estimated = np.column_stack([make_rotation(other_axis, rotation_angle) @ rotation, estimated_translation])
    error = compute_pose_error(estimated, np.column_stack([rotation, translation]))
    assert error == pytest.approx(max(rotation_angle, translation_angle), abs=1e-6)


@given(st.integers(0, 999))
def test_sampson_distances_agree_with_opencv(seed):
    rng = np.random.default_rng(seed)
    fundamental, (xy0, xy1) = rng.normal(size=(3, 3)), rng.uniform(0, 100, (2, 5, 2))
    expected = [cv2.sampsonDistance(np.r_[a, 1], np.r_[b, 1], fundamental) for a, b in zip(xy0, xy1, strict=True)]
    np.testing.assert_allclose(compute_sampson_distances(fundamental, xy0, xy1) ** 2, expected)
