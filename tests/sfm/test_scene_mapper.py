import numpy as np
import pycolmap
import pytest
from sfm_support import SyntheticMatches, make_arc_poses, make_camera, make_pose

from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm import mapping, scene_mapper, triangulation
from gamma_hloc.sfm.alignment import get_centers
from gamma_hloc.sfm.view_graph import get_cameras


def add_false_pair(scene, pair, look_alike):
    """Replace the matches of `pair` by those of the two images of another scene."""
    scene.matches[pair] = look_alike.matches["view0.png", "view1.png"] + np.uint32(
        [len(scene.keypoints[n]) for n in pair]
    )
    for name, xy in zip(pair, look_alike.keypoints.values(), strict=True):
        scene.keypoints[name] = np.vstack([scene.keypoints[name], xy])


@pytest.mark.parametrize("mapper", ["incremental", "global"])
def test_images_of_one_camera_share_it_and_all_tracks_are_triangulated(tmp_path, mapper):
    scene = SyntheticMatches().add_scene(make_arc_poses(5), point_count=12000)
    (model,), _ = scene.build_models(tmp_path, mapper=mapper)
    assert (model.num_reg_images(), model.num_cameras()) == (5, 1)
    assert model.cameras[1].focal_length == pytest.approx(550, rel=0.005)
    assert scene.compute_pose_error(model) < 0.1
    assert model.compute_num_observations() > 0.85 * sum(map(len, scene.keypoints.values()))


@pytest.mark.parametrize(
    ("focal_lengths", "camera_count"),
    [([550] * 3 + [700] + [550] * 4, 2), ([450, 800, 550, 700, 620, 500], 6)],
    ids=str,
)
def test_zoomed_images_get_their_own_cameras(tmp_path, focal_lengths, camera_count):
    cameras = [make_camera(focal_length=focal_length) for focal_length in focal_lengths]
    scene = SyntheticMatches().add_scene(make_arc_poses(len(cameras)), cameras)
    (model,), _ = scene.build_models(tmp_path)
    assert model.num_cameras() == camera_count
    np.testing.assert_allclose(
        [c.focal_length for _, c in sorted(get_cameras(model).items())], focal_lengths, rtol=0.02
    )


@pytest.mark.parametrize("model_name", [None, "OPENCV_FISHEYE"])
def test_fisheye_images_are_reconstructed(tmp_path, model_name):
    scene = SyntheticMatches().add_scene(make_arc_poses(4), [make_camera("OPENCV_FISHEYE", 230)] * 4, point_count=1000)
    (model,), _ = scene.build_models(tmp_path, camera_model=model_name)
    assert (model.num_reg_images(), model.cameras[1].model_name) == (4, "OPENCV_FISHEYE")
    assert scene.compute_pose_error(model) < 0.2


@pytest.mark.parametrize("model_name", [None, "OPENCV_FISHEYE", "OPENCV"])
def test_strong_barrel_distortion_is_reconstructed(tmp_path, model_name):
    scene = SyntheticMatches().add_scene(make_arc_poses(5), [make_camera("OPENCV_FISHEYE", 560)] * 5)
    (model,), _ = scene.build_models(tmp_path, camera_model=model_name)
    assert model.num_reg_images() == 5
    assert scene.compute_pose_error(model) < 0.3


def test_false_pairs_do_not_make_a_pinhole_a_fisheye():
    scene = SyntheticMatches().add_scene(make_arc_poses(4))
    pair = "view0.png", "view3.png"
    look_alike = SyntheticMatches().add_scene(make_arc_poses(2), [make_camera("OPENCV_FISHEYE", 300)] * 2)
    add_false_pair(scene, pair, look_alike)
    assert {camera.model_name for camera in scene.build_graph().cameras.values()} == {"SIMPLE_RADIAL"}


def test_equirectangular_images_are_reconstructed_with_points_behind_them(tmp_path):
    poses = [make_pose((x, 0.2 * x**2, 0), 70 * x) for x in (-1.5, -0.5, 0.5, 1.5)]
    scene = SyntheticMatches().add_scene(poses, [make_camera("EQUIRECTANGULAR", 0, 1000, 500)] * 4, point_count=500)
    (model,), _ = scene.build_models(tmp_path)
    assert (model.num_reg_images(), model.cameras[1].model_name) == (4, "EQUIRECTANGULAR")
    assert model.num_points3D() > 450
    assert scene.compute_pose_error(model) < 0.2


@pytest.mark.parametrize(("distortion", "height"), [(0, 320), (-0.15, 480)])
def test_pinhole_images_are_not_mistaken_for_another_projection(distortion, height):
    camera = pycolmap.Camera(model="SIMPLE_RADIAL", width=640, height=height, params=[550, 320, height / 2, distortion])
    scene = SyntheticMatches().add_scene(make_arc_poses(4), [camera] * 4)
    assert {camera.model_name for camera in scene.build_graph().cameras.values()} == {"SIMPLE_RADIAL"}


def test_forward_motion_is_reconstructed(tmp_path):
    poses = [make_pose((0.02 * (-1) ** i, 0, 0.5 * i - 1), 3 * (-1) ** i, i % 3) for i in range(5)]
    scene = SyntheticMatches().add_scene(poses, point_count=6000)
    (model,), _ = scene.build_models(tmp_path)
    assert model.num_reg_images() == 5
    assert scene.compute_pose_error(model) < 1


@pytest.mark.parametrize("focal_lengths", [(550,) * 4, (500, 600, 550, 700)], ids=["fixed", "zooming"])
def test_pure_rotation_is_named_as_the_cause(tmp_path, focal_lengths):
    cameras = [
        pycolmap.Camera(model="SIMPLE_RADIAL", width=640, height=480, params=[f, 320, 240, -0.05])
        for f in focal_lengths
    ]
    scene = SyntheticMatches().add_scene([make_pose((0, 0, 0), 12 * i, 3 * (-1) ** i) for i in range(4)], cameras)
    models, mapper = scene.build_models(tmp_path)
    assert not models
    assert set(mapper.failure_reasons.values()) == {scene_mapper.PURE_ROTATION}


@pytest.mark.parametrize(
    ("step_degrees", "focal_lengths", "point_count"),
    [(2, [3000] * 3, 100_000), (0, [500, 600, 800], 6000), (0, [550] * 3, 6000)],
    ids=["telephoto", "zoom only", "duplicates"],
)
def test_other_captures_from_one_viewpoint_give_no_model(tmp_path, step_degrees, focal_lengths, point_count):
    poses = [make_pose((0, 0, 0), step_degrees * index) for index in range(3)]
    cameras = [make_camera(focal_length=focal_length) for focal_length in focal_lengths]
    assert not SyntheticMatches().add_scene(poses, cameras, point_count=point_count).build_models(tmp_path)[0]


def test_a_model_that_contradicts_its_pairs_is_replaced(tmp_path, monkeypatch):
    run_pipeline = mapping._run_incremental_pipeline

    def run_and_distort(*arguments):
        models = run_pipeline(*arguments)
        for model in models:
            model.camera(1).params = 900, 320, 240, 0.9
            model.frame(1).rig_from_world = make_pose((0, 0, 0), 0, 0, 90)
        return models

    monkeypatch.setattr(mapping, "_run_incremental_pipeline", run_and_distort)
    scene = SyntheticMatches().add_scene(make_arc_poses(5))
    (model,), _ = scene.build_models(tmp_path)
    assert model.num_reg_images() == 5
    assert scene.compute_pose_error(model) < 0.2


def test_every_scene_gets_a_model_and_other_images_a_reason(tmp_path):
    scene = SyntheticMatches().add_scene(make_arc_poses(5), prefix="a").add_scene(make_arc_poses(2), prefix="b", seed=1)
    models, mapper = scene.add_scene(make_arc_poses(1), prefix="c").build_models(tmp_path)
    assert [sorted({name[0] for name in get_poses(model)}) for model in models] == [["a"], ["b"]]
    assert [model.num_reg_images() for model in models] == [5, 2]
    assert mapper.failure_reasons == {"c0.png": scene_mapper.NO_VERIFIED_PAIR}


def test_a_pair_that_contradicts_the_rotation_cycles_is_rejected(tmp_path):
    scene = SyntheticMatches().add_scene(make_arc_poses(6))
    look_alike = SyntheticMatches().add_scene([make_pose((-1, 0, 0), 10), make_pose((1, 0, 0), -10, 0, 80)], seed=1)
    pair = "view0.png", "view5.png"
    add_false_pair(scene, pair, look_alike)
    (model,), mapper = scene.build_models(tmp_path)
    assert mapper.rejected_pairs == {pair}
    assert scene.compute_pose_error(model) < 0.2


def test_a_single_pair_between_similar_scenes_does_not_merge_them(tmp_path):
    poses = make_arc_poses(7)
    scene = SyntheticMatches().add_scene(poses[:4], prefix="a").add_scene(poses[4:], prefix="b")
    for name0 in ("a0.png", "a1.png", "a2.png", "a3.png"):
        scene.matches |= {(name0, f"b{index}.png"): np.zeros((0, 2), np.uint32) for index in range(3)}
    scene.matches["a3.png", "b0.png"] = SyntheticMatches().add_scene(poses).matches["view3.png", "view4.png"]
    models, mapper = scene.build_models(tmp_path)
    assert mapper.rejected_pairs == {("a3.png", "b0.png")}
    assert [model.num_reg_images() for model in models] == [4, 3]


def test_added_images_keep_the_earlier_poses(tmp_path):
    scene = SyntheticMatches().add_scene(make_arc_poses(7))
    (earlier_model,), _ = scene.select_images(list(scene.poses)[2:]).build_models(tmp_path)
    earlier_model.transform(pycolmap.Sim3d(3.0, make_pose((0, 0, 0), 40, 10).rotation, np.array([5e5, 5e6, 20])))
    (model,), _ = scene.build_models(tmp_path, [earlier_model])
    expected, poses = get_poses(earlier_model), get_poses(model)
    assert len(poses) == 7
    np.testing.assert_allclose(
        get_centers({name: poses[name] for name in expected}), get_centers(expected), atol=1e-6, rtol=0
    )
    assert scene.compute_pose_error(model) < 0.2


def test_interrupted_mapping_continues_from_its_checkpoint(tmp_path, monkeypatch):
    scene = SyntheticMatches().add_scene(make_arc_poses(6))
    write_checkpoint = scene_mapper.SceneMapper._write_checkpoint

    def interrupt_after_checkpoint(mapper, model):
        write_checkpoint(mapper, model)
        if model.num_reg_images() == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(scene_mapper, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(scene_mapper.SceneMapper, "_write_checkpoint", interrupt_after_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            scene.build_models(tmp_path)
    monkeypatch.delattr(mapping, "run_mapper")  # which would start again from an initial pair
    (model,), _ = scene.build_models(tmp_path)
    assert model.num_reg_images() == 6
    assert scene.compute_pose_error(model) < 0.2


def test_a_large_model_is_refined_in_chunks(tmp_path, monkeypatch):
    scene = SyntheticMatches().add_scene(make_arc_poses(5), point_count=20000)
    (expected,), _ = scene.build_models(tmp_path)
    monkeypatch.setattr(triangulation, "_MAX_JOINT_OBSERVATIONS", expected.compute_num_observations() // 2)
    (model,), _ = scene.build_models(tmp_path)
    assert model.num_points3D() == pytest.approx(expected.num_points3D(), rel=0.01)
    assert model.compute_mean_reprojection_error() < 1.03 * expected.compute_mean_reprojection_error()


def test_mapper_settings_reach_the_final_bundle_adjustment(tmp_path):
    scene = SyntheticMatches().add_scene(make_arc_poses(5))
    settings = {"ba_refine_focal_length": False, "ba_refine_extra_params": False}
    (model,), _ = scene.build_models(tmp_path, camera_params=(552, 320, 240, 0), mapper_settings=settings)
    assert model.cameras[1].params.tolist() == [552, 320, 240, 0]
