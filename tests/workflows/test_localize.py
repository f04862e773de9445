import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image
from support import IMAGE_SIZE, ROOT, SMALL_FLAGS, make_rigid3d, run_cli, run_python, write_pairs

from gamma_hloc import InputError, Localizer
from gamma_hloc.datasets.synthetic.demo import render_demo_views
from gamma_hloc.io.models import read_model
from gamma_hloc.io.queries import read_poses
from gamma_hloc.workflows import indexing


def make_camera(model="SIMPLE_PINHOLE", focal_length=IMAGE_SIZE.width, size=IMAGE_SIZE):
    return pycolmap.Camera.create_from_model_name(0, model, focal_length, *size)


def assert_pose(actual, expected, max_distance=0.01):
    assert actual is not None
    assert np.linalg.norm(actual.tgt_origin_in_src() - expected.tgt_origin_in_src()) < max_distance
    assert actual.rotation.angle_to(expected.rotation) < max_distance / 4


@pytest.fixture(scope="module")
def map_directory(scene, completed_job, tmp_path_factory):
    """The scene, triangulated by `reconstruct`. Tests only read it."""
    directory = shutil.copytree(completed_job.matches.parent, tmp_path_factory.mktemp("map") / "out")
    assert run_cli("reconstruct", scene.images, "--poses", scene.model, "--output", directory, *SMALL_FLAGS) == 0
    return directory


@pytest.fixture(scope="module")
def localizer(map_directory, matcher):
    return Localizer(map_directory, matcher=matcher)


@pytest.fixture(scope="module")
def query():
    """The pixels and the pose of a view that is not in the map."""
    view = render_demo_views(4, IMAGE_SIZE)[1]
    return view.pixels, make_rigid3d(view.camera.rotation.numpy(), view.camera.translation.numpy())


@pytest.fixture(scope="module")
def unrelated_pixels():
    return render_demo_views(1, IMAGE_SIZE, seed=5)[0].pixels


def test_search_stops_early_and_returns_its_inliers(localizer, query):
    result = localizer.localize(query[0], make_camera())
    assert_pose(result.cam_from_world, query[1])
    assert (result.reason, result.camera) == (None, make_camera())
    assert 1 <= len(result.references) <= 2
    points3D = np.array([localizer.model.point3D(point_id).xyz for point_id in result.point3D_ids.tolist()])
    residuals = result.camera.img_from_cam(result.cam_from_world * points3D) - result.points2D
    assert len(residuals) == result.num_inliers > 200
    assert np.median(np.linalg.norm(residuals, axis=1)) < 0.3


def test_threads_give_the_serial_result(localizer, query):
    images = [query[0], query[0] // 2, query[0][:, :, 1]]
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(localizer.localize, images))
    for image, result in zip(images, results, strict=True):
        np.testing.assert_array_equal(result.cam_from_world.matrix(), localizer.localize(image).cam_from_world.matrix())


@pytest.mark.parametrize("camera", [None, make_camera(focal_length=320)], ids=["unknown", "wrong"])
def test_focal_length_is_estimated(localizer, query, camera):
    result = localizer.localize(query[0], camera)
    assert_pose(result.cam_from_world, query[1], 0.03)
    assert result.camera.mean_focal_length() == pytest.approx(IMAGE_SIZE.width, rel=0.005)


def test_exif_gives_the_focal_length_and_the_pose_is_that_of_the_stored_pixels(localizer, query, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 5  # displayed upright and mirrored, as a selfie is
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {
            ExifTags.Base.FocalLength: 4.0,
            ExifTags.Base.FocalPlaneXResolution: 100.0,
            ExifTags.Base.FocalPlaneResolutionUnit: 4,
        }
    )
    Image.fromarray(np.rot90(query[0])).save(tmp_path / "query.jpg", exif=exif, quality=95)
    result = localizer.localize(tmp_path / "query.jpg")
    stored_from_upright = make_rigid3d(np.array([0, 0, -np.pi / 2]), np.zeros(3))
    assert_pose(result.cam_from_world, stored_from_upright * query[1])
    assert result.camera.params.tolist() == [400, 152, 200, 0]


@pytest.mark.parametrize(
    ("camera", "yaw", "is_given"),
    [
        (make_camera("OPENCV_FISHEYE", 400, (1200, 1000)), 0.9, True),
        (make_camera("EQUIRECTANGULAR", 1, (2400, 1200)), np.pi, True),  # the scene lies across the seam
        (make_camera("EQUIRECTANGULAR", 1, (2400, 1200)), np.pi / 2, False),
    ],
)
def test_fisheye_and_equirectangular_queries(localizer, query, camera, yaw, is_given):
    pinhole_from_camera = make_rigid3d(np.array([0, yaw, 0]), np.zeros(3))
    grid = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1) + 0.5
    xy = make_camera().img_from_cam(pinhole_from_camera * camera.cam_ray_from_img(grid.reshape(-1, 2))) - 0.5
    source_xy = np.nan_to_num(xy, nan=-9).clip(-9, 999).reshape(grid.shape).astype(np.float32)
    result = localizer.localize(cv2.remap(query[0], source_xy, None, cv2.INTER_CUBIC), camera if is_given else None)
    assert_pose(result.cam_from_world, pinhole_from_camera.inverse() * query[1], 0.02)
    assert result.camera.model == camera.model


def test_failures_have_reasons(localizer, query, unrelated_pixels):
    for pixels, expected in [
        (query[0][:, ::-1], "mirrored"),
        (unrelated_pixels, "no map image matches"),
        (np.zeros((99, 99), np.uint8), "no map image matches"),
        (query[0][:9], "smaller than"),
    ]:
        result = localizer.localize(pixels)
        assert result.cam_from_world is None
        assert expected in result.reason
    with pytest.raises(InputError, match="its camera is 800 x 600"):
        localizer.localize(query[0], make_camera(size=(800, 600)))


def test_plain_model_in_utm_coordinates(scene, map_directory, matcher, query, tmp_path):
    utm_from_world = pycolmap.Sim3d(1, pycolmap.Rotation3d(), np.array([5e5, 5e6, 0]))
    model = read_model(map_directory)
    model.transform(utm_from_world)
    model.write(tmp_path)
    with pytest.raises(InputError, match="give image_directory"):
        Localizer(tmp_path, matcher=matcher)
    with pytest.raises(InputError, match="no 3-D points"):
        Localizer(scene.model, image_directory=scene.images, matcher=matcher)
    result = Localizer(tmp_path, image_directory=scene.images, matcher=matcher).localize(query[0], make_camera())
    assert_pose(result.cam_from_world, utm_from_world.transform_camera_world(query[1]))


def test_read_only_map_uses_its_stored_index(localizer, map_directory, matcher, query, monkeypatch):
    modification_times = {path: path.stat().st_mtime_ns for path in map_directory.rglob("*")}
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # root may write anywhere
        patch.delattr(indexing, "load_image")
        read_only = Localizer(map_directory / "sparse", matcher=matcher)
    assert_pose(read_only.localize(query[0], make_camera()).cam_from_world, query[1])
    assert {path: path.stat().st_mtime_ns for path in map_directory.rglob("*")} == modification_times


def test_command_uses_a_reconstruction_as_it_stands_and_resumes(map_directory, query, tmp_path, monkeypatch):
    (tmp_path / "queries/day/left").mkdir(parents=True)
    for name in ("view0.png", "day/left/1.png"):  # the first has the name of a map image
        Image.fromarray(query[0]).save(tmp_path / "queries" / name)
    arguments = "localize", tmp_path / "queries", "--model", map_directory, "--output", tmp_path / "out", *SMALL_FLAGS
    assert run_cli(*arguments) == 0
    assert not (tmp_path / "out/matches.h5").exists()
    assert read_model(tmp_path / "out").num_reg_images() == 5
    assert_pose(read_poses(tmp_path / "out/poses.txt")["view0.png"], query[1], 0.03)
    monkeypatch.delattr(Localizer, "localize")
    assert run_cli(*arguments, "--prepend-camera-name") == 0
    assert sorted(read_poses(tmp_path / "out/poses.txt")) == ["left/1.png", "view0.png"]


def test_command_triangulates_a_model_and_reports_failures(scene, images, unrelated_pixels, tmp_path, capsys):
    Image.fromarray(unrelated_pixels).save(images / "unrelated.png")
    (images / "damaged.png").write_bytes((images / "view2.png").read_bytes()[:500])
    names = "view2.png", "unrelated.png", "damaged.png"
    (queries := tmp_path / "queries.txt").write_text("".join(f"{name} {scene.camera_line}\n" for name in names))
    arguments = "--model", scene.model, "--queries", queries, "--truth", scene.model, "--output", tmp_path / "out"
    assert run_cli("localize", images, *arguments, *SMALL_FLAGS) == 0
    poses, summary = (
        read_poses(tmp_path / "out/poses.txt"),
        json.loads((tmp_path / "out/localization.json").read_text()),
    )
    assert list(poses) == ["view2.png"]
    assert_pose(poses["view2.png"], scene.get_pose("view2.png"))
    assert summary["failed"] == ["unrelated.png", "damaged.png"]
    assert summary["map"]["registered"] == 4  # the query is removed from the model
    assert list(summary["recall"].values()) == [100] * 3
    assert (
        "failed: unrelated.png (no map image matches it)\nfailed: damaged.png (cannot read" in capsys.readouterr().out
    )
    assert '["unrelated.png","failed","no map image matches it"' in (tmp_path / "out/localization.html").read_text()


def test_aachen_script_accepts_both_layouts_and_resumes(aachen, tmp_path):
    dataset, results_path = (
        shutil.copytree(aachen.root, tmp_path / "aachen"),
        tmp_path / "out/Aachen-v1.1_hloc_gamma.txt",
    )
    script = ROOT / "pipelines/aachen_v1_1.py", "--dataset", dataset, "--outputs", tmp_path / "out", *SMALL_FLAGS
    pair_arguments = (
        *("--db-pairs", write_pairs(tmp_path / "db.txt", aachen.db_pairs)),
        *("--query-pairs", write_pairs(tmp_path / "q.txt", aachen.query_pairs)),
    )
    assert "5.16" in run_python(*script, *pair_arguments).stdout
    aachen.assert_localized(results_path)
    modification_time = (tmp_path / "out/matches.h5").stat().st_mtime_ns
    results_path.unlink()
    (dataset / "images").mkdir()
    (dataset / "images_upright").rename(dataset / "images/images_upright")
    run_python(*script)  # selects the same map pairs by itself
    assert (tmp_path / "out/matches.h5").stat().st_mtime_ns == modification_time
    aachen.assert_localized(results_path)
