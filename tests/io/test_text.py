"""Pairs files, query lists and configs, however an editor saved them."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gamma_hloc import InputError
from gamma_hloc.io.queries import read_queries
from gamma_hloc.pairs import generation
from gamma_hloc.pairs.files import read_pairs

CLEAN = [("a.jpg", "sub/b.jpg"), ("my photo.jpg", "é#1.jpg")]
layouts = st.tuples(
    st.sampled_from(["", "\ufeff", "# a comment\n\n"]),
    st.sampled_from([" ", "\t", "   ", ",", ";", ", "]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n", "  # why\n"]),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("names")
    (directory / "sub").mkdir()
    for name in itertools.chain(*CLEAN):
        (directory / name).touch()
    return directory


def write_rows(directory, rows, layout=("", " ", "\n")):
    start, separator, end = layout
    (directory / "file.txt").write_bytes((start + "".join(separator.join(row) + end for row in rows)).encode())
    return directory / "file.txt"


@given(
    layout=layouts,
    rows=st.permutations(
        [*CLEAN, ("a.jpg", "a.jpg"), ("./a.jpg", "sub\\b.jpg"), ('"my photo.jpg"', "e\u0301#1.jpg"), CLEAN[0][::-1]]
    ),
)
def test_pairs_read_the_same(directory, layout, rows):
    assert read_pairs(write_rows(directory, rows, layout), directory) == CLEAN


@pytest.mark.parametrize(
    ("line", "named"), [("a.jpg gone.jpg", "gone.jpg"), ("a.jpg", "two names"), ("a.jpg a.jpg a.jpg", "two names")]
)
def test_a_bad_pair_names_its_line(directory, line, named):
    with pytest.raises(InputError, match=f"line 2.*{named}"):
        read_pairs(write_rows(directory, [CLEAN[0], [line]]), directory)


def test_other_encodings_are_named(directory):
    (directory / "file.txt").write_text("a.jpg sub/b.jpg", "utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        read_pairs(directory / "file.txt", directory)


@given(layout=layouts)
def test_queries_read_the_same(directory, layout):
    queries = read_queries(
        [
            write_rows(
                directory, [["my photo.jpg", "SIMPLE_RADIAL", "640", "480", "500.5", "320", "240", "-1e-2"]], layout
            )
        ],
        directory,
    )
    assert {name: camera.params.tolist() for name, camera in queries.items()} == {
        "my photo.jpg": [500.5, 320, 240, -0.01]
    }


@pytest.mark.parametrize(
    "camera",
    [
        "PINHOLE 640 480 500 320 240",
        "PINHOL 640 480 5 5 3 2",
        "PINHOLE 640 480 500,5 320 240",
        "PINHOLE 640",
        "PINHOLE 640 480 0 0 1 1",
    ],
)
def test_a_bad_camera_names_its_line(directory, camera):
    with pytest.raises(InputError, match="line 1"):
        read_queries([write_rows(directory, [["a.jpg", camera]])], directory)


def test_an_endless_pairs_file_is_refused_unread(tmp_path):
    (tmp_path / "pairs.txt").write_text("a b\n" * (2 * generation.MAX_PAIRS + 1))
    with pytest.raises(InputError, match="limit"):
        read_pairs(tmp_path / "pairs.txt", tmp_path)
