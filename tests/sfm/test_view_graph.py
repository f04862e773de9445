import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sfm_support import SyntheticMatches, make_arc_poses, make_camera, make_pose

from gamma_hloc.sfm.bearings import compute_bearings, compute_epipolar_errors
from gamma_hloc.sfm.database import read_view_graph, write_view_graph
from gamma_hloc.sfm.parallax import is_pure_rotation
from gamma_hloc.sfm.subsampling import label_tracks, subsample_tracks
from gamma_hloc.sfm.view_graph import ViewGraph, find_components

NODES = st.tuples(st.sampled_from("abcd"), st.integers(0, 5))


@given(st.lists(st.tuples(NODES, NODES).filter(lambda edge: edge[0][0] < edge[1][0]), max_size=30))
def test_tracks_are_the_connected_components_of_the_matches(edges):
    inliers = {}
    for (name0, index0), (name1, index1) in edges:
        inliers.setdefault((name0, name1), []).append((index0, index1))
    graph = ViewGraph(
        image_ids=dict(zip("abcd", range(4), strict=True)),
        cameras={},
        keypoints=dict.fromkeys("abcd", np.zeros((6, 2))),
        inliers={pair: np.array(matches) for pair, matches in inliers.items()},
    )
    tracks = {}
    for name, track_ids in label_tracks(graph).items():
        for index, track_id in enumerate(track_ids):
            tracks.setdefault(track_id, []).append((name, index))
    assert sorted(track for track in tracks.values() if len(track) > 1) == sorted(find_components(edges))


def test_subsampling_keeps_weak_pairs_and_covers_each_image():
    scene = SyntheticMatches().add_scene(make_arc_poses(4), point_count=60000)
    weak_pair = "view0.png", "view3.png"
    scene.matches[weak_pair] = scene.matches[weak_pair][:40]
    graph = scene.build_graph(camera_model="PINHOLE")
    sparse_graph = subsample_tracks(graph)
    assert len(sparse_graph.inliers[weak_pair]) == 40
    assert sum(map(len, sparse_graph.inliers.values())) < 0.2 * sum(map(len, graph.inliers.values()))
    pair = "view1.png", "view2.png"
    xy = graph.get_matched_points(pair, sparse_graph.inliers[pair])[0]
    assert np.histogram2d(*xy.T, bins=4, range=((0, 640), (0, 480)))[0].min() >= 3


@pytest.mark.parametrize("model_name", ["SIMPLE_RADIAL", "OPENCV_FISHEYE"])
def test_verification_classifies_the_matches_outside_its_sample(model_name):
    scene = SyntheticMatches().add_scene(make_arc_poses(2), [make_camera(model_name, 300)] * 2, point_count=10000)
    ((pair, matches),) = scene.matches.items()
    expected = matches[np.arange(len(matches)) % 10 > 0]
    matches[::10, 1] = np.roll(matches[::10, 1], 1)
    inliers = scene.build_graph(camera_model=model_name).inliers[pair]
    assert len(expected) > 600
    assert set(map(tuple, expected)) <= set(map(tuple, inliers))
    assert len(inliers) < 1.01 * len(expected)


def test_epipolar_errors_are_in_pixels():
    camera, xy = make_camera(), np.array([[100.0, 50], [400, 300]])
    essential = np.array([[0, 0, 0], [0, 0, -1], [0, 1, 0]])  # of a translation along x
    errors = compute_epipolar_errors(
        essential, compute_bearings(camera, xy), compute_bearings(camera, xy + np.array([30, 2]))
    )
    np.testing.assert_allclose(errors, 2 / np.sqrt(2), rtol=0.01)


def test_translation_above_a_plane_is_not_a_pure_rotation():
    scene = SyntheticMatches().add_scene([make_pose((0, 0, 0))] * 2, point_count=6000)
    scene.keypoints["view1.png"] += (120, 0)
    assert not is_pure_rotation(scene.build_graph(camera_model="SIMPLE_RADIAL"))


def test_a_database_holds_the_graph(tmp_path):
    scene = SyntheticMatches().add_scene(make_arc_poses(3)).add_scene(make_arc_poses(1), prefix="z", point_count=0)
    graph = scene.build_graph(cameras="shared")
    write_view_graph(tmp_path / "database.db", graph, scene.matches.items())
    loaded = read_view_graph(tmp_path / "database.db")
    assert (loaded.image_ids, loaded.cameras) == (graph.image_ids, graph.cameras)
    np.testing.assert_equal((loaded.keypoints, loaded.inliers), (graph.keypoints, graph.inliers))
    assert [path.name for path in tmp_path.iterdir()] == ["database.db"]
