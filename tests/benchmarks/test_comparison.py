import json
import shutil

import numpy as np
from support import ROOT, SMALL_FLAGS, run_python


def test_the_comparison_script(scene, tmp_path):
    renamed = {name: f"<img src=x onerror=alert(1)>{name}" for name in scene.names[:4]}
    scene.write_model(tmp_path / "scene/sparse", {name: name for name in scene.names})
    (tmp_path / "scene/images").mkdir()
    for name, new_name in renamed.items():
        shutil.copy(scene.images / name, tmp_path / "scene/images" / (new_name if name > "view1.png" else name))
    run_python(
        ROOT / "pipelines/compare_colmap.py",
        tmp_path / "scene",
        "--outputs",
        tmp_path / "out",
        "--confs",
        "gamma",
        "sift",
        "orb",
        *SMALL_FLAGS,
    )
    rows = json.loads((tmp_path / "out/scene/comparison.json").read_text())
    assert rows["gamma"]["registered"] == rows["sift"]["registered"] == 4
    assert rows["gamma"]["mopi"] > rows["sift"]["mopi"]
    assert rows["gamma"]["pose_error_deg"] < 1
    assert all(row["seconds"] > 0 and row["peak_mb"] > 50 and 0.5 < row["inlier_ratio"] <= 1 for row in rows.values())
    page = (tmp_path / "out/scene/comparison.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page
    assert 'src="http' not in page


def test_semi_dense_matches_are_quantized_to_shared_keypoints():
    from gamma_hloc.benchmarks.comparison.baselines import quantize_matches

    xy = np.array([[1.0, 1], [41, 1], [2, 2]])
    keypoints, matches = quantize_matches({("a", "b"): (xy, xy + 100), ("c", "a"): (xy[:1], xy[1:2] + 1)})
    np.testing.assert_allclose(keypoints["a"], [[1.5, 1.5], [41.5, 1.5]])
    assert (matches["a", "b"].tolist(), matches["c", "a"].tolist()) == ([[0, 0], [1, 1]], [[0, 1]])
