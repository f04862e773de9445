import numpy as np
import pycolmap
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gamma_hloc.sfm.absolute_pose import estimate_absolute_pose

POSE = pycolmap.Rigid3d(pycolmap.Rotation3d(np.array([0.3, -1.0, 0.2])), np.array([1.0, -2.0, 0.5]))


def make_camera(model="SIMPLE_RADIAL", focal_length=700.0):
    return pycolmap.Camera.create_from_model_name(0, model, focal_length, 800, 400)


def make_correspondences(camera, seed=0, depth_range=(6, 10), outlier_count=100):
    """Return 400 points with 0.3 pixels of noise. The first `outlier_count` are outliers."""
    rng = np.random.default_rng(seed)
    points2D = rng.uniform((0, 0), (camera.width, camera.height), (400, 2))
    rays = camera.cam_ray_from_img(points2D)
    rays = rays / rays[:, 2:] if camera.is_perspective_pinhole() else rays
    points3D = POSE.inverse() * (rays * rng.uniform(*depth_range, (400, 1)))
    points2D[:outlier_count] = rng.uniform((0, 0), (camera.width, camera.height), (outlier_count, 2))
    return points2D + rng.normal(0, 0.3, points2D.shape), points3D


def compute_position_error(estimate, offset=0):
    return np.linalg.norm(estimate.cam_from_world.tgt_origin_in_src() - offset - POSE.tgt_origin_in_src())


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), offset=st.tuples(*[st.floats(-1e7, 1e7)] * 3))
def test_correct_camera_is_kept_at_any_world_offset(seed, offset):
    points2D, points3D = make_correspondences(make_camera(), seed)
    estimate = estimate_absolute_pose(points2D, points3D + offset, make_camera(), has_prior=True)
    assert estimate.camera == make_camera()
    assert compute_position_error(estimate, np.array(offset)) < 0.005
    assert estimate.inlier_mask[100:].all()
    assert estimate.inlier_mask[:100].sum() < 3


@pytest.mark.parametrize("factor", [0.3, 0.8, 0.97, 1.25, 3.0])
def test_wrong_focal_length_is_estimated_again(factor):
    prior = make_camera(focal_length=700 * factor)
    estimate = estimate_absolute_pose(*make_correspondences(make_camera()), prior, has_prior=True)
    assert estimate.camera.mean_focal_length() == pytest.approx(700, rel=0.005)
    assert compute_position_error(estimate) < 0.03
    assert prior == make_camera(focal_length=700 * factor)


@pytest.mark.parametrize("prior", ["true", "pinhole", None])
@pytest.mark.parametrize(
    ("model", "focal_length"),
    [("SIMPLE_RADIAL", 2500), ("OPENCV_FISHEYE", 290), ("OPENCV_FISHEYE", 400), ("EQUIRECTANGULAR", 1)],
)
def test_camera_models_with_and_without_intrinsics(model, focal_length, prior):
    camera = make_camera(model, focal_length)
    given_camera = camera if prior == "true" else make_camera("PINHOLE")
    estimate = estimate_absolute_pose(*make_correspondences(camera), given_camera, has_prior=prior is not None)
    assert compute_position_error(estimate) < 0.03
    assert estimate.inlier_mask.sum() >= 295


def test_frontal_plane_leaves_the_distance_uncertain_only_without_a_focal_length():
    correspondences = make_correspondences(make_camera(), depth_range=(8, 8), outlier_count=0)
    unknown = estimate_absolute_pose(*correspondences, make_camera(), has_prior=False)
    assert unknown is None or unknown.position_uncertainty > 0.05
    known = estimate_absolute_pose(*correspondences, make_camera(), has_prior=True)
    assert known.position_uncertainty < 0.005
    assert compute_position_error(known) < 0.02


def test_outliers_alone_give_no_pose():
    correspondences = make_correspondences(make_camera(), outlier_count=400)
    assert estimate_absolute_pose(*correspondences, make_camera(), has_prior=False) is None
    assert estimate_absolute_pose(np.zeros((0, 2)), np.zeros((0, 3)), make_camera(), has_prior=True) is None


@pytest.mark.parametrize("is_same_camera", [True, False])
def test_map_camera_is_used_only_if_it_fits(is_same_camera):
    map_camera = make_camera(focal_length=700 if is_same_camera else 715)
    correspondences = make_correspondences(make_camera())
    estimate = estimate_absolute_pose(*correspondences, make_camera(), has_prior=False, map_camera=map_camera)
    assert (estimate.camera == map_camera) == is_same_camera


@pytest.mark.parametrize(("model", "focal_length"), [("EQUIRECTANGULAR", 1), ("SIMPLE_FISHEYE", 290)])
def test_part_of_a_wide_image_is_not_taken_for_a_pinhole(model, focal_length):
    points2D, points3D = make_correspondences(make_camera(model, focal_length), outlier_count=0)
    is_visible = (abs(points2D - (560, 200)) < (160, 120)).all(1)
    estimate = estimate_absolute_pose(points2D[is_visible], points3D[is_visible], make_camera(), has_prior=False)
    assert compute_position_error(estimate) < 0.2
