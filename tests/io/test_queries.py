import numpy as np
import pycolmap
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import InputError
from gamma_hloc.io.queries import get_result_names, read_poses, read_queries, write_poses


@pytest.mark.parametrize(
    ("names", "prepend_camera_name", "expected"),
    [
        (["query/day/a.jpg", "query/night/b.jpg"], False, ["a.jpg", "b.jpg"]),  # Aachen
        (["night/left/1.jpg", "night/rear/1.jpg"], False, ["night/left/1.jpg", "night/rear/1.jpg"]),
        (["night/left/1.jpg", "night/rear/1.jpg"], True, ["left/1.jpg", "rear/1.jpg"]),  # RobotCar
        (["seq2/frame00001.png", "seq2/frame00002.png"], True, ["seq2/frame00001.png", "seq2/frame00002.png"]),
        (["seq-03/frame-000000.color.png", "a.png"], True, ["seq-03/frame-000000.color.png", "a.png"]),  # 7Scenes
    ],
)
def test_result_names(names, prepend_camera_name, expected):
    assert list(get_result_names(names, prepend_camera_name=prepend_camera_name).values()) == expected


def test_colliding_result_names_are_refused():
    with pytest.raises(InputError, match="same directory/name"):
        get_result_names(["day/left/1.jpg", "night/left/1.jpg"], prepend_camera_name=True)


def test_intrinsics_are_optional_and_may_be_spherical(tmp_path):
    for name in ("a 1.jpg", "b.jpg", "c.jpg"):
        (tmp_path / name).touch()
    path = tmp_path / "queries.txt"
    path.write_text("a 1.jpg\nb.jpg EQUIRECTANGULAR 640 320 640 320\nc.jpg EQUIRECTANGULAR 640 320\n")
    queries = read_queries([path], tmp_path)
    assert queries["a 1.jpg"] is None
    assert queries["b.jpg"].is_spherical()
    assert queries["b.jpg"] == queries["c.jpg"]
    for text, message in [
        ("b.jpg\nb.jpg PINHOLE 9 9 1 1 1 1", "line 2: b.jpg is listed before"),
        ("b.jpg PINHOLE 9 9 -1 5 1 1", "positive focal"),
        ("d.jpg", "line 1: expected"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_queries([path], tmp_path)


@given(st.tuples(*[st.floats(-3, 3)] * 3), st.tuples(*[st.floats(-1e7, 1e7)] * 3))
def test_poses_keep_their_precision_in_utm(tmp_path_factory, axis_angle, translation):
    path = tmp_path_factory.mktemp("poses") / "poses.txt"
    expected = pycolmap.Rigid3d(pycolmap.Rotation3d(np.array(axis_angle)), np.array(translation))
    write_poses(path, {"a b.jpg": expected})
    np.testing.assert_allclose(read_poses(path)["a b.jpg"].tgt_origin_in_src(), expected.tgt_origin_in_src(), atol=1e-6)
