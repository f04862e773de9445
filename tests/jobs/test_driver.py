"""hloc's file format, and jobs on existing outputs."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image
from support import IMAGE_SIZE, SMALL_OPTIONS, assert_same_files, make_job, read_h5_datasets, read_matched_points

from gamma_hloc import InputError, Matcher
from gamma_hloc.io import h5
from gamma_hloc.jobs.driver import count_matches, run_job
from gamma_hloc.jobs.plan import make_plan


@pytest.fixture
def copied_job(completed_job, images, tmp_path):
    """The completed job, on copies that a test may change."""
    shutil.copytree(completed_job.matches.parent, tmp_path / "out")
    return make_job(images, completed_job.pairs, tmp_path / "out")


def test_files_follow_hloc_format(scene, completed_job):
    features, matches = read_h5_datasets(completed_job.features), read_h5_datasets(completed_job.matches)
    for pair in scene.pairs:
        group = {key.split("/")[-1]: value for key, value in matches.items() if key.startswith("/".join(pair))}
        keypoints, indices1 = features[f"{pair[0]}/keypoints"], group["matches0"][group["matches0"] >= 0]
        assert (group["matches0"].dtype, group["matching_scores0"].dtype) == (np.int32, np.float16)
        assert {x.dtype for x in (keypoints, group["keypoints0"], group["keypoints1"], group["scores"])} == {
            np.dtype("float32")
        }
        assert len(group["matches0"]) == len(keypoints) == len(features[f"{pair[0]}/score"])
        assert len(set(indices1)) == len(indices1)
        assert IMAGE_SIZE.contains(keypoints).all()
        assert np.median(scene.compute_errors(pair, group["keypoints0"], group["keypoints1"])) < 0.5
        scene.assert_matched(completed_job, pair)
    with h5py.File(completed_job.features) as file:
        assert file["view0.png/scores"] == file["view0.png/score"]
    with h5py.File(completed_job.matches) as file:
        header = json.loads(file.attrs["gamma_hloc"])
    assert (header["format_version"], header["conf"]["size"], len(header["weights"])) == (1, 400, 32)


def test_matches_are_cycle_consistent(completed_job):
    matches = read_h5_datasets(completed_job.matches)
    first, second, direct = (matches[f"view{a}.png/view{b}.png/matches0"] for a, b in ((0, 2), (2, 4), (0, 4)))
    transitive = np.where(first >= 0, second[first], -1)
    assert (transitive >= 0).sum() > 300
    assert np.mean(transitive[transitive >= 0] == direct[transitive >= 0]) > 0.95


def test_results_are_independent_of_pair_order_and_cache_size(scene, completed_job, matcher, tmp_path):
    run_job(job := make_job(scene.images, scene.pairs[::-1] + scene.pairs[:2], tmp_path, cache_mb=1), matcher)
    assert_same_files(job, completed_job)


def test_pairs_keep_their_direction(scene, completed_job, matcher, tmp_path):
    run_job(job := make_job(scene.images, [pair[::-1] for pair in scene.pairs], tmp_path), matcher)
    np.testing.assert_equal(read_h5_datasets(job.features), read_h5_datasets(completed_job.features))
    scene.assert_matched(job, scene.pairs[0][::-1])
    dense = read_h5_datasets(job.matches)
    assert (
        np.median(
            scene.compute_errors(scene.pairs[0][::-1], *(dense[f"view1.png/view0.png/keypoints{i}"] for i in "01"))
        )
        < 0.3
    )


def test_completed_job_is_not_rewritten(copied_job, matcher):
    before = copied_job.matches.stat().st_mtime_ns, copied_job.features.stat().st_mtime_ns
    run_job(copied_job, matcher)
    assert (copied_job.matches.stat().st_mtime_ns, copied_job.features.stat().st_mtime_ns) == before


def count_indexed_matches(job, pairs):
    return np.array([len(read_matched_points(job.features, job.matches, pair)[0]) for pair in pairs])


@pytest.mark.parametrize("first_indices", [(0, 1, 2, 3), (0, 7), (0, 1, 4)], ids=["star", "disjoint", "three images"])
def test_added_pairs_keep_indices_and_matches(scene, completed_job, matcher, tmp_path, first_indices):
    first_pairs = [scene.pairs[index] for index in first_indices]
    run_job(job := make_job(scene.images, first_pairs, tmp_path), matcher)
    old_features, old_matches = read_h5_datasets(job.features), read_h5_datasets(job.matches)
    run_job(replace(job, pairs=[pair for pair in scene.pairs if pair not in first_pairs]), matcher)
    features, matches = read_h5_datasets(job.features), read_h5_datasets(job.matches)
    for key in (f"{name}/keypoints" for name in scene.names):
        np.testing.assert_array_equal(features[key][: len(old_features[key])], old_features[key])
    for key in (f"{name0}/{name1}/matches0" for name0, name1 in first_pairs):
        index = np.flatnonzero(old_matches[key] >= 0)
        np.testing.assert_array_equal(matches[key][index], old_matches[key][index])
    assert (count_indexed_matches(job, scene.pairs) >= 0.9 * count_indexed_matches(completed_job, scene.pairs)).all()
    for pair in scene.pairs:
        scene.assert_matched(job, pair)
    assert not make_plan(replace(job, pairs=scene.pairs), matcher.digest).input_digests


def test_added_pairs_tolerate_a_deleted_neighbor(scene, images, matcher, tmp_path):
    run_job(job := make_job(images, scene.pairs[:2], tmp_path / "out"), matcher)
    (images / "view0.png").unlink()
    run_job(replace(job, pairs=[("view1.png", "view2.png")]), matcher)
    for pair in (*scene.pairs[:2], ("view1.png", "view2.png")):
        scene.assert_matched(job, pair)


def test_counting_rounds_equal_a_single_run(scene, completed_job, matcher, tmp_path, monkeypatch):
    job = make_job(scene.images, scene.pairs, tmp_path)
    counts = count_matches(replace(job, pairs=scene.pairs[:7]), matcher)
    assert not job.matches.exists()
    assert counts.items() <= h5.read_match_counts(completed_job.matches).items()
    calls, match = [], matcher.match
    monkeypatch.setattr(matcher, "match", lambda *features: calls.append(None) or match(*features))
    run_job(job, matcher)
    assert_same_files(job, completed_job)
    assert count_matches(job, matcher) == h5.read_match_counts(completed_job.matches)
    assert len(calls) == 3


def test_query_like_image_leaves_known_keypoints_frozen(scene, matcher, tmp_path):
    run_job(job := make_job(scene.images, [pair for pair in scene.pairs if "view4.png" not in pair], tmp_path), matcher)
    before = read_h5_datasets(job.features)
    assert before.pop("view4.png/keypoints").shape == (0, 2)  # in no pair, yet hloc's reconstruction asks for it
    run_job(replace(job, pairs=scene.pairs), matcher)
    for name in scene.names[:4]:
        np.testing.assert_array_equal(read_h5_datasets(job.features)[f"{name}/keypoints"], before[f"{name}/keypoints"])
        scene.assert_matched(job, (name, "view4.png"))


def test_overwriting_some_pairs_keeps_the_others_valid(scene, copied_job, completed_job, matcher):
    run_job(replace(copied_job, pairs=scene.pairs[:2], overwrite=True), matcher)
    np.testing.assert_equal(read_h5_datasets(copied_job.features), read_h5_datasets(completed_job.features))
    for pair in scene.pairs:
        scene.assert_matched(copied_job, pair)


def test_overwriting_keeps_keypoints_that_another_match_file_uses(scene, copied_job, completed_job, matcher):
    run_job(
        other := replace(copied_job, pairs=scene.pairs[:1], matches=copied_job.matches.with_name("other.h5")), matcher
    )
    run_job(replace(copied_job, overwrite=True), Matcher(**SMALL_OPTIONS | {"size": 320}))
    scene.assert_matched(other, scene.pairs[0])
    np.testing.assert_equal(read_h5_datasets(copied_job.features), read_h5_datasets(completed_job.features))


def test_changed_settings_are_detected(scene, copied_job, completed_job):
    other = Matcher(**SMALL_OPTIONS | {"size": 320})
    with pytest.raises(InputError, match="other weights, settings or images"):
        run_job(copied_job, other)
    assert_same_files(copied_job, completed_job)
    run_job(replace(copied_job, overwrite=True), other)
    assert len(read_h5_datasets(copied_job.features)["view0.png/keypoints"]) != len(
        read_h5_datasets(completed_job.features)["view0.png/keypoints"]
    )
    scene.assert_matched(copied_job, scene.pairs[0])


def test_changed_max_kps_is_detected(copied_job, matcher):
    with pytest.raises(InputError, match="max_kps 8192, not 500"):
        run_job(replace(copied_job, max_kps=500), matcher)
    run_job(replace(copied_job, max_kps=500, overwrite=True), matcher)
    assert len(read_h5_datasets(copied_job.features)["view0.png/keypoints"]) == 500


@pytest.mark.parametrize("has_orientation_tag", [True, False])
def test_keypoints_of_a_rotated_image_are_in_stored_pixels(scene, images, tmp_path, has_orientation_tag):
    exif = Image.Exif()
    exif[0x0112] = 6 if has_orientation_tag else 1
    Image.fromarray(np.rot90(scene.views["view1.png"].pixels)).save(images / "view1.png", exif=exif)
    job = make_job(images, [("view0.png", "view1.png"), ("view1.png", "view2.png")], tmp_path)
    run_job(job, Matcher(size=400))
    stored, xy1 = read_matched_points(job.features, job.matches, job.pairs[1])
    upright = np.column_stack([IMAGE_SIZE.width - 1 - stored[:, 1], stored[:, 0]])
    assert len(xy1) > 200
    assert np.median(scene.compute_errors(job.pairs[1], upright, xy1)) < 0.3


def test_changed_image_is_detected(scene, copied_job, matcher):
    shutil.copy(scene.images / "view1.png", copied_job.images / "view0.png")
    with pytest.raises(InputError, match=r"view0\.png.*changed"):
        run_job(copied_job, matcher)
    run_job(replace(copied_job, pairs=scene.pairs[1:2], overwrite=True), matcher)
    for other in ("view2.png", "view3.png"):  # the second was not asked for, but its indices would have gone stale
        ends = read_matched_points(copied_job.features, copied_job.matches, ("view0.png", other))
        assert np.median(scene.compute_errors(("view1.png", other), *ends)) < 0.3


def test_deleted_features_are_rebuilt_for_every_pair_of_the_file(scene, copied_job, completed_job, matcher):
    copied_job.features.unlink()
    run_job(replace(copied_job, pairs=scene.pairs[:1]), matcher)
    assert_same_files(copied_job, completed_job)


def test_max_kps_keeps_the_longest_tracks(scene, matcher, tmp_path):
    run_job(job := make_job(scene.images, scene.pairs, tmp_path, max_kps=300), matcher)
    assert {len(read_h5_datasets(job.features)[f"{name}/keypoints"]) for name in scene.names} == {300}
    scene.assert_matched(job, ("view0.png", "view4.png"), min_count=250)


def test_foreign_keypoints_stay_frozen_and_queries_unquantized(scene, matcher, tmp_path):
    points = np.mgrid[10:390:9, 10:300:9].reshape(2, -1).T.astype(np.float16)
    with h5py.File(reference := tmp_path / "superpoint.h5", "w") as file:
        file["view1.png/keypoints"], file["view2.png/keypoints"] = points, points
    stored = reference.read_bytes()
    pairs = [("view0.png", "view1.png"), ("view0.png", "view2.png"), ("view1.png", "view2.png")]
    run_job(job := make_job(scene.images, pairs, tmp_path, references=[reference], max_kps=None), matcher)
    assert reference.read_bytes() == stored
    np.testing.assert_array_equal(read_h5_datasets(job.features)["view1.png/keypoints"], points)
    scene.assert_matched(job, pairs[0])
    scene.assert_matched(job, pairs[1])
    scene.assert_matched(job, pairs[2], max_error=matcher.config.max_error)


def test_foreign_data_is_preserved(scene, matcher, tmp_path):
    job = make_job(scene.images, scene.pairs[:1], tmp_path)
    with h5py.File(job.features, "w") as features, h5py.File(job.matches, "w") as matches:
        features["other.jpg/descriptors"] = matches["other.jpg/more.jpg/matches0"] = np.arange(5)
    for overwrite in (False, True):
        run_job(replace(job, overwrite=overwrite), matcher)
        assert (
            read_h5_datasets(job.features)["other.jpg/descriptors"].sum()
            == read_h5_datasets(job.matches)["other.jpg/more.jpg/matches0"].sum()
            == 10
        )
    job.matches.write_text("not HDF5")
    with pytest.raises(InputError, match=r"matches\.h5"):
        run_job(job, matcher)
    assert job.matches.read_text() == "not HDF5"


def test_blank_and_tiny_images_get_empty_results(images, matcher, tmp_path):
    Image.new("L", (300, 200)).save(images / "blank.png")
    Image.new("L", (5, 3)).save(images / "tiny.png")
    run_job(job := make_job(images, [("blank.png", "view0.png"), ("tiny.png", "view0.png")], tmp_path), matcher)
    for name in ("blank.png", "tiny.png"):
        assert read_h5_datasets(job.matches)[f"{name}/view0.png/keypoints0"].shape == (0, 2)
        assert read_h5_datasets(job.features)[f"{name}/keypoints"].shape[1:] == (2,)
        assert not (read_h5_datasets(job.matches)[f"{name}/view0.png/matches0"] >= 0).any()


def test_a_truncated_image_is_named_and_the_rest_is_kept(scene, images, matcher, tmp_path):
    content = (images / "view2.png").read_bytes()
    (images / "view2.png").write_bytes(content[: len(content) // 2])
    job = make_job(images, [("view0.png", "view1.png"), ("view1.png", "view2.png")], tmp_path)
    with pytest.raises(InputError, match=r"view2\.png"):
        run_job(job, matcher)
    scene.assert_matched(job, job.pairs[0])
    (images / "view2.png").write_bytes(content)
    run_job(job, matcher)
    scene.assert_matched(job, job.pairs[1])


@pytest.mark.parametrize(
    ("pair", "expected_name"),
    [
        (("view0.png", "gone.png"), "gone.png"),
        (("view0.png", "text.png"), "text.png"),
        (("a/b.png", "a-b.png"), "a-b.png"),
    ],
)
def test_bad_inputs_stop_the_job_before_any_work(images, matcher, tmp_path, pair, expected_name):
    (images / "a").mkdir()
    (images / "text.png").write_text("no image")
    for name in ("a/b.png", "a-b.png"):
        shutil.copy(images / "view0.png", images / name)
    with pytest.raises(InputError, match=expected_name):
        run_job(job := make_job(images, [("view0.png", "view1.png"), pair], tmp_path / "out"), matcher)
    assert not job.matches.exists()
    assert not job.journal_directory.exists()


@pytest.mark.parametrize("kind", ["mask file", "alpha channel"])
def test_masks_apply_to_keypoints(scene, images, matcher, tmp_path, kind):
    mask = np.zeros(IMAGE_SIZE[::-1], np.uint8)
    mask[150:] = 255
    job = make_job(images, scene.pairs[:2], tmp_path / "out")
    if kind == "mask file":
        Image.fromarray(mask // 255).save(tmp_path / "view1.png.png")
        job = replace(job, masks=tmp_path, allow_missing_masks=True)
    else:
        Image.fromarray(np.dstack([scene.views["view1.png"].pixels, mask])).save(images / "view1.png")
    run_job(job, matcher)
    assert read_h5_datasets(job.features)["view1.png/keypoints"][:, 1].min() >= 149.5
    scene.assert_matched(job, scene.pairs[0])


def test_missing_mask_is_refused(scene, matcher, tmp_path):
    Image.new("L", IMAGE_SIZE, 255).save(tmp_path / "view1.png.png")
    with pytest.raises(InputError, match=r"no mask for 2 of 3 images: view0\.png; view2\.png"):
        run_job(make_job(scene.images, scene.pairs[:2], tmp_path / "out", masks=tmp_path), matcher)


@pytest.mark.parametrize("pair_count", [1, 6], ids=["some pairs", "all pairs"])
def test_overwrite_after_one_image_is_deleted_and_one_edited(scene, copied_job, matcher, pair_count):
    (copied_job.images / "view4.png").unlink()
    Image.fromarray(scene.views["view0.png"].pixels // 2).save(copied_job.images / "view0.png")
    pairs = [pair for pair in scene.pairs if "view4.png" not in pair]
    run_job(replace(copied_job, pairs=pairs[:pair_count], overwrite=True), matcher)
    for path in (copied_job.features, copied_job.matches):
        assert not any("view4.png" in key for key in read_h5_datasets(path))
    for pair in pairs:
        scene.assert_matched(copied_job, pair)
