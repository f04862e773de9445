import numpy as np
import pycolmap
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sfm_support import make_arc_poses, make_camera, make_pose

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm.alignment import align_model, estimate_pose_alignment, get_centers, transform_poses
from gamma_hloc.sfm.exif import GpsPosition, ImageMetadata
from gamma_hloc.sfm.view_graph import ViewGraph, create_model

ENU_FROM_WORLD = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
ARBITRARY_FRAME = pycolmap.Sim3d(0.13, pycolmap.Rotation3d(np.array([1.0, -2, 0.5])), np.array([3.0, 4, 5]))
CAPTURES = {
    "orbit": [make_pose((-20 * np.sin(a), -8, -20 * np.cos(a)), np.degrees(a), -25) for a in np.linspace(0, 2, 8)],
    "straight walk": [make_pose((0, 0, 10 * index)) for index in range(8)],
    "nadir survey": [make_pose((20 * x, -50, 15 * z), 180 * (x % 2), -90) for x in range(3) for z in range(3)],
}


def align_poses(true_poses, gps_errors=None, *, orientation=1, has_altitude=True):
    """Return the aligned poses, the frame's description, and the error of the vertical in degrees."""
    true_poses = {str(index): pose for index, pose in enumerate(true_poses)}
    metadata = dict.fromkeys(true_poses, ImageMetadata(ImageSize(640, 480), orientation=orientation))
    if gps_errors is not None:
        enu = get_centers(true_poses) @ ENU_FROM_WORLD.T + gps_errors
        geodetic = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).enu_to_ellipsoid(enu, -33.9, 151.2, 40)
        for name, (latitude, longitude, altitude) in zip(true_poses, geodetic, strict=True):
            position = GpsPosition(latitude, longitude, altitude if has_altitude else None)
            metadata[name] = metadata[name]._replace(gps=position)
    image_ids = {name: int(name) + 1 for name in true_poses}
    graph = ViewGraph(image_ids=image_ids, cameras=dict.fromkeys(true_poses, make_camera()), keypoints={})
    model = create_model(graph, transform_poses(ARBITRARY_FRAME, true_poses))
    frame = align_model(model, metadata)
    poses = {name: get_poses(model)[name] for name in true_poses}
    up = estimate_pose_alignment(true_poses, poses).rotation * np.array([0, -1.0, 0])
    return poses, frame, np.degrees(np.arccos(min(up[2], 1)))


@pytest.mark.parametrize("capture", CAPTURES)
def test_without_gps_the_model_is_upright(capture):
    _, frame, tilt = align_poses(CAPTURES[capture])
    assert frame == {"type": "upright"}
    assert tilt < 1.5


def test_the_exif_orientation_gives_the_vertical():
    # Orientation 6 stores the top of the scene in the left column.
    poses = [make_pose((index, 0, 0), 15 * index, 0, 90) for index in range(5)]
    assert poses[0].rotation * np.array([0, 1.0, 0]) == pytest.approx([1, 0, 0])
    assert align_poses(poses, orientation=6)[2] < 1


@pytest.mark.parametrize("has_altitude", [True, False])
@pytest.mark.parametrize("capture", CAPTURES)
def test_gps_gives_metres_east_north_up_despite_an_outlier(capture, has_altitude):
    errors = np.random.default_rng(0).normal(0, 0.3, (len(CAPTURES[capture]), 3))
    errors[2] = 900, 400, 0
    poses, frame, tilt = align_poses(CAPTURES[capture], errors, has_altitude=has_altitude)
    centers, expected = get_centers(poses), get_centers(dict(enumerate(CAPTURES[capture]))) @ ENU_FROM_WORLD.T
    np.testing.assert_allclose(centers - centers.mean(0), expected - expected.mean(0), atol=0.7)
    assert frame["type"] == "gps"
    assert frame["origin"]["latitude"] == pytest.approx(-33.9, abs=0.001)
    assert tilt < 1.5


@pytest.mark.parametrize("seed", range(5))
def test_gps_noise_larger_than_the_scene_is_ignored(seed):
    assert align_poses(make_arc_poses(8), np.random.default_rng(seed).normal(0, 8, (8, 3)))[1] == {"type": "upright"}


@given(st.floats(0.01, 100), st.lists(st.floats(-3, 3), min_size=6, max_size=6), st.integers(2, 5))
def test_pose_alignment_recovers_a_similarity(scale, values, count):
    expected = pycolmap.Sim3d(scale, pycolmap.Rotation3d(np.array(values[:3])), np.array(values[3:]))
    poses = dict(enumerate(CAPTURES["straight walk"][:count]))
    actual = estimate_pose_alignment(poses, transform_poses(expected, poses))
    np.testing.assert_allclose(actual.matrix(), expected.matrix(), atol=1e-8)
