import itertools
import json
import shutil
import threading

import av
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image
from support import IMAGE_SIZE, SMALL_FLAGS, make_job, run_cli, run_python

from gamma_hloc import InputError
from gamma_hloc.io.models import get_poses, read_model
from gamma_hloc.io.outputs import OutputDirectory
from gamma_hloc.pairs.covisibility import make_covisible_pairs
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.statistics import compute_pose_statistics
from gamma_hloc.workflows.reconstruct import reconstruct


@pytest.fixture
def output(completed_job, tmp_path):
    """An output directory in which the matching is already done."""
    return shutil.copytree(completed_job.matches.parent, tmp_path / "out")


@pytest.fixture(scope="module")
def reconstructed_directory(scene, matcher, completed_job, tmp_path_factory):
    directory = shutil.copytree(completed_job.matches.parent, tmp_path_factory.mktemp("reconstructed") / "out")
    reconstruct(make_job(scene.images, list_first_pairs(scene), directory), matcher, MappingOptions(), directory)
    return directory


@pytest.fixture
def partial_output(reconstructed_directory, tmp_path):
    """An output directory with all matches, and a model of the first four images."""
    return shutil.copytree(reconstructed_directory, tmp_path / "out")


def list_first_pairs(scene):
    return [pair for pair in scene.pairs if scene.names[4] not in pair]


@pytest.mark.parametrize(
    "flags", [[], ["--mapper", "global", "--cameras", "shared"], ["--cameras", "separate"]], ids=str
)
def test_reconstruct(scene, output, flags):
    assert run_cli("reconstruct", scene.images, "--output", output, *SMALL_FLAGS, *flags) == 0
    metrics, model = json.loads((output / "metrics.json").read_text()), read_model(output / "sparse")
    assert (metrics["registered"], metrics["points"]) == (5, model.num_points3D())
    assert metrics["mtl"] > 3.5
    assert metrics["mre"] < 0.2
    assert metrics["mopi"] > 600
    assert model.num_cameras() == (5 if "separate" in flags else 1)
    assert (metrics["unregistered"], metrics["rejected_pairs"]) == ({}, [])
    assert (output / metrics["relative_image_directory"]).samefile(scene.images)
    assert all(pose.rotation.matrix()[1, 2] < -0.95 for pose in get_poses(model).values())  # image y is world -z
    assert compute_pose_statistics(model, get_poses(read_model(scene.model)))["pose_error_deg"] < 0.5
    assert f"element vertex {model.num_points3D()}".encode() in (output / "points.ply").read_bytes()


def test_triangulation_keeps_the_poses_and_is_reused(scene, output):
    words = "reconstruct", scene.images, "--poses", scene.model, "--output", output, *SMALL_FLAGS
    assert run_cli(*words) == 0
    model, written = read_model(output / "sparse"), (output / "sparse/points3D.bin").stat().st_mtime_ns
    assert model.num_points3D() > 800
    assert model.compute_mean_reprojection_error() < 0.2
    for name, pose in get_poses(model).items():
        np.testing.assert_allclose(pose.matrix(), scene.get_pose(name).matrix(), atol=1e-9)
    assert run_cli(*words) == 0
    assert (output / "sparse/points3D.bin").stat().st_mtime_ns == written
    for known in (model, read_model(scene.model)):  # by shared points, and by poses alone
        assert all(abs(int(a[4]) - int(b[4])) <= 2 for a, b in make_covisible_pairs(known, 1))


def test_camera_to_world_poses_are_refused_before_a_large_job(scene, matcher, tmp_path):
    model = read_model(scene.model)
    for frame in model.frames.values():
        frame.rig_from_world = frame.rig_from_world.inverse()
    with pytest.raises(InputError, match="are camera-to-world; invert"):
        reconstruct(make_job(scene.images, scene.pairs * 10, tmp_path), matcher, MappingOptions(poses=model), tmp_path)
    assert not list(tmp_path.glob("matches.h5*"))


def test_gps_tags_give_a_model_in_metres(scene, matcher, tmp_path):
    names = scene.names[::2]
    enu = np.array([scene.get_pose(name).tgt_origin_in_src() for name in names])[:, [0, 2, 1]] * (10, 10, -10)
    geodetic = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).enu_to_ellipsoid(enu, 47, 8, 400)
    for name, (latitude, longitude, altitude) in zip(names, geodetic, strict=True):
        exif = Image.Exif()
        tags = {1: "N", 2: (latitude, 0.0, 0.0), 3: "E", 4: (longitude, 0.0, 0.0), 6: altitude}
        exif.get_ifd(ExifTags.IFD.GPSInfo).update(tags)
        Image.open(scene.images / name).save(tmp_path / name, exif=exif.tobytes())
    job = make_job(tmp_path, list(itertools.combinations(names, 2)), tmp_path / "out")
    poses = get_poses(reconstruct(job, matcher, MappingOptions(), tmp_path / "out"))
    centers = np.array([poses[name].tgt_origin_in_src() for name in names])
    np.testing.assert_allclose(centers - centers[0], enu - enu[0], atol=0.03 * np.ptp(enu, axis=0).max())
    assert json.loads((tmp_path / "out/metrics.json").read_text())["coordinate_frame"]["type"] == "gps"


def test_a_users_model_is_never_replaced(scene, tmp_path, capsys):
    shutil.copytree(scene.model, tmp_path / "sparse")
    assert run_cli("reconstruct", scene.images, "--output", tmp_path, *SMALL_FLAGS) == 1
    assert "not made by gamma-hloc" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "sparse").iterdir()) == [
        "cameras.txt",
        "images.txt",
        "points3D.txt",
    ]


def test_names_with_spaces_and_subdirectories_reach_the_database(images, tmp_path):
    (images / "day 1").mkdir()
    (images / "view0.png").rename(images / "day 1/é 0.PNG")
    (images / "._view1.png").write_text("resource fork")
    flags = "--pairing", "sequential", "--neighbours", 1, "--database", *SMALL_FLAGS
    assert run_cli("match", images, "--output", tmp_path, *flags) == 0
    with pycolmap.Database.open(tmp_path / "database.db") as database:
        assert database.read_image_with_name("day 1/é 0.PNG") is not None
        assert (database.num_images(), database.num_verified_image_pairs()) == (5, 4)
    assert pycolmap.incremental_mapping(tmp_path / "database.db", images, tmp_path)[0].num_reg_images() == 5


def test_an_edited_model_is_kept_and_then_extended_in_its_coordinates(scene, matcher, partial_output):
    edited = read_model(partial_output / "sparse")
    edited.transform(pycolmap.Sim3d(2.5, pycolmap.Rotation3d(), np.array([10.0, 20, 30])))
    edited.write(partial_output / "sparse")
    edited_bytes = (partial_output / "sparse/points3D.bin").read_bytes()
    with pycolmap.Database.open(partial_output / "database.db") as database:
        database.clear_matches()

    for pairs, name in ((list_first_pairs(scene), "sparse"), (scene.pairs, "sparse.backup-1")):
        model = reconstruct(make_job(scene.images, pairs, partial_output), matcher, MappingOptions(), partial_output)
        assert (partial_output / name / "points3D.bin").read_bytes() == edited_bytes
    assert model.num_reg_images() == 5
    for name, pose in get_poses(edited).items():
        np.testing.assert_allclose(get_poses(model)[name].matrix(), pose.matrix(), atol=1e-6)
    with pycolmap.Database.open(partial_output / "database.backup-1.db") as database:
        assert database.num_matches() == 0


def test_a_missing_model_is_rebuilt_from_the_database_and_exported(scene, partial_output, tmp_path):
    shutil.rmtree(partial_output / "sparse")
    (tmp_path / "pairs.txt").write_text("".join(f"{a} {b}\n" for a, b in list_first_pairs(scene)))
    words = "reconstruct", scene.images, "--pairs", tmp_path / "pairs.txt", "--output", partial_output, *SMALL_FLAGS
    paths = [
        partial_output / name for name in ("database.db", "splat/sparse/0/images.bin", "nerfstudio/transforms.json")
    ]
    inodes = [paths[0].stat().st_ino]
    for _ in range(2):
        assert run_cli(*words, "--export", "splat", "--export", "nerfstudio") == 0
        inodes += [path.stat().st_ino for path in paths[len(inodes) :]]
        assert [path.stat().st_ino for path in paths] == inodes
    assert not OutputDirectory(partial_output).is_edited("database.db")
    assert read_model(partial_output / "splat").num_reg_images() == 4


def test_a_video_is_reconstructed_with_one_camera(scene, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=IMAGE_SIZE.width, height=IMAGE_SIZE.height, bit_rate=10**7)
        for name in scene.names[:4]:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(scene.images / name).convert("RGB"))))
        container.mux(stream.encode())
    assert run_cli("reconstruct", tmp_path / "clip.mp4", "--output", tmp_path / "out", *SMALL_FLAGS) == 0
    model = read_model(tmp_path / "out")
    assert (model.num_reg_images(), model.num_cameras()) == (len(list(tmp_path.glob("out/images/*.jpg"))), 1)
    assert model.num_reg_images() >= 3
    assert json.loads((tmp_path / "out/metrics.json").read_text())["relative_image_directory"] == "images"


def test_concurrent_jobs_are_serialized(scene, matcher, output):
    counts, job = [], make_job(scene.images, scene.pairs, output)
    threads = [
        threading.Thread(
            target=lambda: counts.append(reconstruct(job, matcher, MappingOptions(), output).num_reg_images())
        )
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts == [5, 5]
    assert not [*output.glob("*backup*"), *output.glob(".*unfinished")]


def test_a_full_disk_is_reported_and_changes_nothing(partial_output):
    pytest.importorskip("resource")
    script = """
import resource, sys, pathlib
from gamma_hloc.io.models import read_model, save_model
from gamma_hloc.sfm.database import read_view_graph, write_view_graph
output = pathlib.Path(sys.argv[1])
model, graph = read_model(output), read_view_graph(output / "database.db")
for limit in (2_000, 70_000, (output / "sparse/images.bin").stat().st_size - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for write in lambda: write_view_graph(output / "database.db", graph), lambda: save_model(model, output / "sparse"):
        try:
            write()
        except OSError as error:
            print(error)
"""
    expected = {path: path.read_bytes() for path in partial_output.glob("sparse/*")}
    lines = run_python("-c", script, partial_output).stdout.splitlines()
    assert len(lines) == 6
    assert all(line.startswith("cannot write") for line in lines)
    assert {path: path.read_bytes() for path in partial_output.glob("sparse/*")} == expected
    assert read_model(partial_output).num_reg_images() == 4
    assert not list(partial_output.glob(".*partial*"))


def test_formats_that_colmap_cannot_read_are_reconstructed_in_colour(scene, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    for name, suffix in zip(scene.names[::2], ("webp", "jp2", "avif"), strict=True):
        red = np.asarray(Image.open(scene.images / name).convert("L"))[..., None] * np.array([1, 0.6, 0.2])
        Image.fromarray(red.astype(np.uint8)).save(tmp_path / f"images/view.{suffix}", quality=95)
    Image.new("RGB", (100, 80)).save(tmp_path / "images/blank.png")
    assert run_cli("reconstruct", tmp_path / "images", "--output", tmp_path / "out", *SMALL_FLAGS) == 0
    model = read_model(tmp_path / "out")
    color = np.mean([point.color for point in model.points3D.values()], axis=0)
    assert model.num_reg_images() == 3
    np.testing.assert_allclose(color / color[0], (1, 0.6, 0.2), atol=0.03)
    assert "blank.png" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [("--cameras", "shared"), ("--camera-params", "400,200,152,0")], ids=str)
def test_mixed_sizes_are_refused_before_matching(images, tmp_path, capsys, flags):
    Image.new("RGB", (100, 80)).save(images / "z.png")
    assert run_cli("reconstruct", images, "--output", tmp_path / "out", *SMALL_FLAGS, *flags) == 1
    assert "z.png is 100 x 80" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/matches.h5*"))
