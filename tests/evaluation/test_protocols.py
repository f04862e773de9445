"""The protocols, on exact synthetic matches."""

import numpy as np
import pycolmap
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import write_megadepth

from gamma_hloc import InputError, Matches
from gamma_hloc.evaluation.loaders import find_benchmarks
from gamma_hloc.evaluation.protocols import CorrespondenceSample, HomographySample, PoseSample, Prediction

POINTS = np.random.default_rng(0).uniform((-2, -1.5, 4), (2, 1.5, 7), (300, 3))
CAM1_FROM_CAM0 = pycolmap.Rigid3d(pycolmap.Rotation3d([0, 0.1, 0]), [-1, 0.2, 0.1])
PINHOLE = pycolmap.Camera(model="PINHOLE", width=640, height=480, params=[500, 500, 320, 240])


def make_prediction(xy0, xy1):
    return Prediction(Matches.from_points(xy0, xy1, np.ones(len(xy0))))


def project_points(camera, cam1_from_cam0=CAM1_FROM_CAM0):
    return [camera.img_from_cam(points) - 0.5 for points in (POINTS, cam1_from_cam0 * POINTS)]


def write_posed_scene(directory, camera_line):
    for name in ("images", "sparse"):
        (directory / name).mkdir()
    for name in ("a.png", "b.png"):
        Image.new("L", (640, 480)).save(directory / "images" / name)
    pose = " ".join(map(str, [*np.roll(CAM1_FROM_CAM0.rotation.quat, 1), *CAM1_FROM_CAM0.translation]))
    (directory / "sparse/cameras.txt").write_text(f"1 {camera_line}\n")
    (directory / "sparse/images.txt").write_text(f"1 1 0 0 0 0 0 0 1 a.png\n\n2 {pose} 1 b.png\n\n")
    (directory / "sparse/points3D.txt").touch()
    (directory / "pairs.txt").write_text("a.png b.png\n")


@pytest.mark.parametrize(
    "camera_line",
    [
        "PINHOLE 640 480 500 520 310 250",
        "SIMPLE_RADIAL 640 480 500 320 240 -0.12",
        "OPENCV 640 480 500 510 320 240 -0.2 0.05 0.002 -0.003",
        "OPENCV_FISHEYE 640 480 300 300 320 240 0.03 0 0 0",
    ],
)
def test_exact_matches_have_no_pose_error_under_lens_distortion(tmp_path, camera_line):
    write_posed_scene(tmp_path, camera_line)
    sample = next(find_benchmarks(tmp_path)).samples[0]
    scores = sample.evaluate_matches(make_prediction(*project_points(sample.camera0)))
    assert max(scores["error"]) < 1e-3
    assert (scores["precision"], scores["inliers"]) == (100, len(POINTS))


def test_camera_without_a_focal_length_is_rejected_by_name(tmp_path):
    write_posed_scene(tmp_path, "EQUIRECTANGULAR 640 320 640 320")
    with pytest.raises(InputError, match=r"a\.png.*EQUIRECTANGULAR"):
        next(find_benchmarks(tmp_path))


@pytest.mark.parametrize("threshold", [1e-4, 5e-4])
@given(st.lists(st.floats(-2, 2).filter(lambda x: abs(abs(x) - 1) > 0.01), min_size=1, max_size=4))
def test_precision_uses_the_symmetric_epipolar_distance(threshold, relative_offsets):
    """After a horizontal translation, a vertical offset d gives a squared symmetric distance of 2 (d / f)^2."""
    pose = pycolmap.Rigid3d(pycolmap.Rotation3d(), [1, 0, 0])
    xy0, xy1 = (xy[: len(relative_offsets)] for xy in project_points(PINHOLE, pose))
    xy1[:, 1] += np.multiply(relative_offsets, 500 * np.sqrt(threshold / 2))
    scores = PoseSample(None, None, PINHOLE, PINHOLE, pose.matrix(), 0.5, threshold).evaluate_matches(
        make_prediction(xy0, xy1)
    )
    assert scores["precision"] == pytest.approx(100 * np.mean(np.abs(relative_offsets) < 1))


def test_no_matches_is_a_failure_in_every_protocol(scene):
    paths, prediction = [scene.images / name for name in scene.pairs[0]], Prediction(Matches.empty())
    for threshold in (None, 1e-4):
        sample = PoseSample(*paths, PINHOLE, PINHOLE, CAM1_FROM_CAM0.matrix(), 1, threshold)
        assert sample.evaluate_matches(prediction) == {"error": [180] * 3, "inliers": 0, "precision": 0}
    assert min(HomographySample(*paths, np.eye(3)).evaluate_matches(prediction)["error"]) > 1000
    assert CorrespondenceSample(*paths, np.ones((1, 4))).evaluate_matches(prediction)["recall"] == 0


@pytest.mark.parametrize(
    ("index_directory", "image_directory"),
    [
        ("megadepth_test_1500_scene_info", "."),
        ("megadepth_test_1500_scene_info", "megadepth_test_1500"),
        ("megadepth/index/scene_info_val_1500", "megadepth/test"),
        ("assets/megadepth_test_1500_scene_info", "data/megadepth/test"),
    ],
)
def test_megadepth_layouts_and_thresholds(scene, tmp_path, index_directory, image_directory):
    write_megadepth(scene, tmp_path / index_directory / "0015_0.1_0.3.npz", tmp_path / image_directory)
    training_index = (tmp_path / index_directory).with_name("scene_info_0.1_0.7")
    write_megadepth(scene, training_index / "0001_0.1_0.3.npz", tmp_path / image_directory)
    (benchmark,) = find_benchmarks(tmp_path)
    assert len(benchmark.samples) == 2
    sample = benchmark.samples[0]
    assert sample.image0 == tmp_path / image_directory / "view0.png"
    assert (sample.ransac_threshold, sample.epipolar_threshold) == (0.5, 1e-4)
    sample.image0.unlink()
    with pytest.raises(InputError, match=r"view0\.png"):
        next(find_benchmarks(tmp_path))


@pytest.mark.parametrize("text", ["1 0 0\n0 1 0\n", "1 0 0\n0 1 0\n0 0 one\n"])
def test_malformed_homography_is_named(tmp_path, text):
    (tmp_path / "a").mkdir()
    for name in ("1.jpg", "2.jpg", "H_1_2"):
        (tmp_path / "a" / name).write_text(text)
    with pytest.raises(InputError, match="H_1_2"):
        next(find_benchmarks(tmp_path))
