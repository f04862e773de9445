import numpy as np
import pycolmap
import pytest

from gamma_hloc import InputError
from gamma_hloc.io import models
from gamma_hloc.io.outputs import OutputDirectory

CAMERAS = "1 PINHOLE 640 480 500 500 320 240\n"
IMAGE_LINES = [
    f"{index + 1} 1 0 0 0 {index}.5 0 0 1 {name}" for index, name in enumerate(["a.jpg", "1 b.jpg", "c/d.jpg"])
]
CLEAN_IMAGES = "".join(f"{line}\n\n" for line in IMAGE_LINES)


def write_text_model(directory, images, cameras=CAMERAS):
    (directory / "cameras.txt").write_bytes(cameras.encode())
    (directory / "images.txt").write_bytes(images.encode())
    return directory


@pytest.fixture
def rig_model():
    pycolmap.set_random_seed(0)
    return pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(num_cameras_per_rig=2, num_frames_per_rig=2))


@pytest.mark.parametrize(
    "images",
    [
        CLEAN_IMAGES,
        "\n".join(IMAGE_LINES),
        "\ufeff# comment\r\n" + "\r\n".join(IMAGE_LINES) + "\r\n\r\n",
        "\n\n\n".join(line.replace(" ", "\t", 9) for line in IMAGE_LINES),
        "\n".join(line.replace(" ", ",", 9).replace("/", "\\") for line in IMAGE_LINES),
        "".join(f"{line}\n10.5 20 7 30 40 -1\n" for line in IMAGE_LINES),
    ],
    ids=["clean", "no POINTS2D lines", "Notepad", "tabs", "commas", "POINTS2D without points"],
)
def test_text_models_as_people_write_them(tmp_path, images):
    poses = models.get_poses(models.read_model(write_text_model(tmp_path, images)))
    assert {name: pose.translation[0] for name, pose in poses.items()} == {"a.jpg": 0.5, "1 b.jpg": 1.5, "c/d.jpg": 2.5}


@pytest.mark.parametrize(
    ("images", "cameras", "message"),
    [
        (CLEAN_IMAGES.replace("1.5", "1,5"), CAMERAS, "images.txt, line 3: .* decimal point"),
        (CLEAN_IMAGES.replace(" 1 a.jpg", " a.jpg"), CAMERAS, "line 1: expected 'IMAGE_ID QW"),
        (CLEAN_IMAGES.replace("1 a.jpg", "2 a.jpg"), CAMERAS, "camera 2 is not in cameras.txt"),
        (CLEAN_IMAGES.replace("3 1 0", "2 1 0"), CAMERAS, "image 2 is listed twice"),
        (CLEAN_IMAGES.replace("3 1 0", "3 4 0"), CAMERAS, "quaternion"),
        (CLEAN_IMAGES, CAMERAS.replace(" 240", ""), "cameras.txt, line 1: .* fx, fy, cx, cy"),
    ],
)
def test_malformed_lines_are_named(tmp_path, images, cameras, message):
    with pytest.raises(InputError, match=message):
        models.read_model(write_text_model(tmp_path, images, cameras))


def test_colmaps_own_text_model_is_read_whole(tmp_path, rig_model):
    rig_model.write_text(tmp_path)
    model = models.read_model(tmp_path)
    assert (model.num_frames(), model.compute_num_observations()) == (4, rig_model.compute_num_observations())
    for name, pose in models.get_poses(rig_model).items():
        np.testing.assert_allclose(models.get_poses(model)[name].matrix(), pose.matrix(), atol=1e-12)


def test_the_expected_file_sizes_are_colmaps(tmp_path, rig_model):
    rig_model.deregister_frame(1)
    models.save_model(rig_model, tmp_path / "sparse")
    assert {path.name: path.stat().st_size for path in tmp_path.glob("*/*")} == models._compute_file_sizes(rig_model)


def test_an_edited_output_is_kept_and_an_unedited_one_replaced(tmp_path):
    def publish(text):
        with OutputDirectory.lock(tmp_path) as outputs, outputs.stage("test", text) as scratch_directory:
            (scratch_directory / "a.ply").write_text(text)
            outputs.publish("a.ply", scratch_directory / "a.ply", text)

    publish("first")
    publish("second")
    for text in ("edit 1", "edit 2"):
        (tmp_path / "a.ply").write_text(text)
        publish("third")
    contents = {path.name: path.read_text() for path in tmp_path.glob("a*")}
    assert contents == {"a.ply": "third", "a.backup-1.ply": "edit 1", "a.backup-2.ply": "edit 2"}
    assert not list(tmp_path.glob(".*unfinished"))
