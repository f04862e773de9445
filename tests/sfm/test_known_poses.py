import numpy as np
import pycolmap
import pytest
from sfm_support import SyntheticMatches, make_arc_poses, make_camera, make_pose

from gamma_hloc import InputError
from gamma_hloc.io.models import get_poses, write_point_cloud
from gamma_hloc.sfm import known_poses
from gamma_hloc.sfm.alignment import get_centers, make_translation, transform_poses
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.view_graph import ViewGraph, create_model

OPENGL_AXES = make_pose((0, 0, 0), 0, 180)
UTM_OFFSET = np.array([5e5, 5e6, 0])


def make_model(poses, camera):
    image_ids = {name: image_id for image_id, name in enumerate(poses, 1)}
    return create_model(ViewGraph(image_ids=image_ids, cameras=dict.fromkeys(poses, camera), keypoints={}), poses)


def check_poses(scene, poses):
    samples = [
        ((a, b), scene.keypoints[a][m[:, 0]], scene.keypoints[b][m[:, 1]]) for (a, b), m in scene.matches.items()
    ]
    known_poses.check_pose_agreement(make_model(poses, make_camera()), samples)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda pose: pose.inverse(), "are camera-to-world; invert"),
        (lambda pose: (OPENGL_AXES * pose).inverse(), "camera-to-world with OpenGL"),
        (lambda pose: OPENGL_AXES * pose, "have OpenGL"),
        (lambda pose: pycolmap.Rigid3d(pose.rotation, pose.tgt_origin_in_src()), "camera centre"),
        (
            lambda pose: pycolmap.Rigid3d(pycolmap.Rotation3d(np.roll(pose.rotation.quat, -1)), pose.translation),
            "w first",
        ),
    ],
)
def test_other_pose_conventions_are_named(convert, message):
    scene = SyntheticMatches().add_scene(make_arc_poses(4))
    poses = transform_poses(pycolmap.Sim3d(1.0, make_pose((0, 0, 0), 50, 20).rotation, np.ones(3)), scene.poses)
    check_poses(scene, poses)
    with pytest.raises(InputError, match=message):
        check_poses(scene, {name: convert(pose) for name, pose in poses.items()})


def test_poses_of_another_scene_are_refused():
    scene = SyntheticMatches().add_scene(make_arc_poses(4))
    with pytest.raises(InputError, match="each pose belongs to its image"):
        check_poses(scene, {name: make_pose((i, i**2, 0), 0, 30 * i, 50 * i) for i, name in enumerate(scene.poses)})


@pytest.mark.parametrize(
    "camera", [make_camera(), make_camera("EQUIRECTANGULAR", 0, 1000, 500)], ids=lambda c: c.model_name
)
def test_utm_coordinates_lose_no_precision(tmp_path, camera):
    scene = SyntheticMatches().add_scene(make_arc_poses(4), [camera] * 4, point_count=1000)
    clouds = []
    for offset in (np.zeros(3), UTM_OFFSET):
        known = make_model(poses := transform_poses(make_translation(offset), scene.poses), camera)
        known_poses.write_posed_database(tmp_path / "database.db", known, scene.keypoints, scene.matches.items(), 6)
        model = known_poses.triangulate_known_poses(known, tmp_path / "database.db", MappingOptions(poses=known))
        actual_poses = {name: get_poses(model)[name] for name in poses}
        np.testing.assert_allclose(get_centers(actual_poses), get_centers(poses), rtol=0, atol=1e-7)
        write_point_cloud(model, tmp_path / "points.ply")
        header, body = (tmp_path / "points.ply").read_bytes().split(b"end_header\n")
        assert (b"property double x" in header) == offset.any()
        clouds.append(
            np.frombuffer(body, [("xyz", "<f8" if offset.any() else "<f4", 3), ("rgb", "u1", 3)])["xyz"] - offset
        )
    assert len(clouds[0]) > 0.7 * len(scene.keypoints["view1.png"])
    np.testing.assert_allclose(*clouds, atol=1e-4)
