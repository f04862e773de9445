"""Integration tests with an unmodified hloc. They are skipped if it is not importable."""

import copy
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_files, make_job, read_h5_datasets, run_python, write_pairs

hloc = pytest.importorskip("hloc", reason="hloc is not installed")

from hloc import localize_sfm, match_dense, matchers, pairs_from_covisibility, reconstruction, triangulation  # noqa: E402
from hloc.utils.base_model import dynamic_load  # noqa: E402

from gamma_hloc import InputError  # noqa: E402


def make_small_conf(name="gamma"):
    conf = copy.deepcopy(match_dense.confs[name])
    conf["preprocessing"]["resize_max"] = 400
    conf["model"]["search"] = False
    return conf


@pytest.fixture
def pairs(scene, tmp_path):
    return write_pairs(tmp_path / "pairs.txt", scene.pairs)


def run_hloc(pairs, images, export_directory, *flags, **options):
    return run_python(
        "-m",
        "hloc.match_dense",
        "--conf",
        "gamma",
        "--pairs",
        pairs,
        "--image_dir",
        images,
        "--export_dir",
        export_directory,
        *flags,
        **options,
    )


def test_command_line_with_a_cold_numba_cache_then_hloc_reconstruction(scene, images, tmp_path):
    shutil.copy(images / "view0.png", images / "in-no-pair.png")
    raw_pairs = tmp_path / "pairs.txt"
    raw_pairs.write_text(
        "\ufeff# pairs\r\n\r\nview0.png view0.png\r\n" + "".join(f"{a}\t{b}\r\n" for a, b in scene.pairs), "utf-8"
    )
    (tmp_path / "cwd").mkdir()
    result = run_hloc(
        raw_pairs,
        images,
        export_directory := tmp_path / "new/export",
        cwd=tmp_path / "cwd",
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "numba")},
    )
    assert not list((tmp_path / "cwd").iterdir())
    normalized_pairs = export_directory / "matches-gamma_pairs.pairs.txt"
    assert str(normalized_pairs) in result.stderr
    model = reconstruction.main(
        tmp_path / "sfm",
        images,
        normalized_pairs,
        export_directory / "feats_matches-gamma.h5",
        export_directory / "matches-gamma_pairs.h5",
    )
    assert model.num_reg_images() == 5
    assert model.compute_mean_track_length() > 3.5


def test_missing_image_is_a_one_line_error(scene, tmp_path):
    result = run_hloc(write_pairs(tmp_path / "p.txt", [("view0.png", "gone.png")]), scene.images, tmp_path, check=False)
    assert result.returncode == 1
    assert "gone.png" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_outputs_equal_those_of_run_job_and_string_paths_are_accepted(scene, completed_job, pairs, tmp_path):
    features, matches = match_dense.main(make_small_conf(), str(pairs), str(scene.images), str(tmp_path / "out"))
    assert (features.name, matches.name) == ("feats_matches-gamma.h5", "matches-gamma_pairs.h5")
    np.testing.assert_equal(read_h5_datasets(matches), read_h5_datasets(completed_job.matches))
    features.unlink()
    assert match_dense.main(make_small_conf(), pairs, scene.images, features=str(features), matches=str(matches)) == (
        features,
        matches,
    )
    np.testing.assert_equal(read_h5_datasets(features), read_h5_datasets(completed_job.features))


def test_overwrite_new_pairs_and_other_settings(scene, completed_job, pairs, tmp_path):
    job = make_job(scene.images, scene.pairs, shutil.copytree(completed_job.matches.parent, tmp_path / "out"))
    files = {"features": job.features, "matches": job.matches}
    match_dense.main(make_small_conf(), pairs, scene.images, **files)
    assert_same_files(job, completed_job)
    with pytest.raises(InputError, match="other weights, settings"):
        match_dense.main(match_dense.confs["gamma"], pairs, scene.images, **files)
    match_dense.main(
        make_small_conf(), write_pairs(tmp_path / "one.txt", scene.pairs[:1]), scene.images, overwrite=True, **files
    )
    for pair in scene.pairs:
        scene.assert_matched(job, pair)


def test_unknown_options_and_names_with_spaces_are_rejected_before_matching(images, pairs, tmp_path):
    with pytest.raises(InputError, match="max_eror"):
        match_dense.main(make_small_conf() | {"max_eror": 1}, pairs, images, tmp_path)
    (images / "view0.png").rename(images / "view 0.png")
    with pytest.raises(InputError, match=r"view 0\.png"):
        match_dense.main(make_small_conf(), write_pairs(pairs, [("view 0.png", "view1.png")]), images, tmp_path)


def test_hloc_aachen_pipeline_stages(aachen, tmp_path):
    conf, db_pairs = make_small_conf("gamma_aachen"), write_pairs(tmp_path / "pairs-db.txt", aachen.db_pairs)
    features, matches = match_dense.main(conf, db_pairs, aachen.images, tmp_path, max_kps=8192, overwrite=False)
    model = triangulation.main(tmp_path / "sfm", aachen.model, aachen.images, db_pairs, features, matches)
    assert model.num_points3D() > 300
    pairs_from_covisibility.main(tmp_path / "sfm", tmp_path / "covisible.txt", num_matched=2)
    assert len((tmp_path / "covisible.txt").read_text().splitlines()) == 6
    query_pairs = write_pairs(tmp_path / "pairs-query.txt", aachen.query_pairs)
    features, matches = match_dense.main(
        conf, query_pairs, aachen.images, tmp_path, features=features, max_kps=None, matches=matches
    )
    queries = aachen.root / "queries/*_time_queries_with_intrinsics.txt"
    localize_sfm.main(tmp_path / "sfm", queries, query_pairs, features, matches, tmp_path / "results.txt")
    aachen.assert_localized(tmp_path / "results.txt")


def test_base_model(scene):
    model = dynamic_load(matchers, "gamma")(make_small_conf()["model"]).eval()
    first, second = (torch.tensor(scene.views[name].pixels[..., 1])[None, None] / 255 for name in scene.names[:2])
    outputs = model({"image0": first, "image1": second[..., :280, :360]})
    assert len(outputs["scores"]) > 400
    assert (
        np.median(scene.compute_errors(scene.pairs[0], outputs["keypoints0"].numpy(), outputs["keypoints1"].numpy()))
        < 0.3
    )


def test_other_confs_use_hloc_match_dense(scene, pairs, tmp_path, monkeypatch):
    def raise_model_name(conf, *_, **__):
        raise LookupError(conf["model"]["name"])

    monkeypatch.setattr(match_dense, "match_dense", raise_model_name)
    with pytest.raises(LookupError, match="loftr"):
        match_dense.main(match_dense.confs["loftr"], pairs, scene.images, tmp_path)


def test_hloc_with_another_interface_is_left_unpatched(tmp_path):
    module_path = Path(shutil.copytree(Path(hloc.__file__).parent, tmp_path / "hloc")) / "match_dense.py"
    module_path.write_text(module_path.read_text().replace("match_and_assign", "renamed"))
    result = run_python(
        "-c", "import hloc.match_dense as m; print(list(m.confs))", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert "loftr" in result.stdout
    assert "gamma" not in result.stdout
    assert "not registered" in result.stderr


def test_real_images_are_all_registered(real_data, tmp_path):
    directory = real_data / "eval/posed/Herz-Jesus-P8"
    run_hloc(directory / "pairs.txt", directory / "images", tmp_path)
    files = tmp_path / "feats_matches-gamma.h5", tmp_path / "matches-gamma_pairs.h5"
    model = reconstruction.main(tmp_path / "sfm", directory / "images", directory / "pairs.txt", *files)
    assert model.num_reg_images() == 8
    assert model.compute_mean_track_length() > 5
    assert model.compute_mean_reprojection_error() < 0.27
