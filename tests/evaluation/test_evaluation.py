import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import IMAGE_SIZE, SMALL_FLAGS, run_cli, write_megadepth, write_pairs

from gamma_hloc import Matcher, Matches
from gamma_hloc.evaluation.baselines import SparseMatcher
from gamma_hloc.evaluation.loaders import find_benchmarks
from gamma_hloc.evaluation.runner import evaluate, run_benchmark
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.geometry.metrics import compute_auc


def test_auc_is_the_area_under_the_recall_curve():
    assert (compute_auc([0, 0], 5), compute_auc([9, 180], 5)) == (100, 0)
    assert compute_auc([1, 3, 9, 9], 5) == pytest.approx(100 * (0.125 + 0.75 + 1) / 5)


def write_all_layouts(scene, root):
    shutil.copytree(scene.directory, root / "posed/room")
    write_pairs(root / "posed/room/pairs.txt", scene.pairs[:2])
    write_megadepth(scene, root / "mega/megadepth_test_1500_scene_info/0015_0.1_0.3.npz", root / "mega")

    pixels, homography = scene.views["view0.png"].pixels, np.array([[0.9, 0.1, 12], [-0.05, 1, 3], [1e-4, 0, 1]])
    for directory, suffix in (("homography/v_a", "jpg"), ("hpatches/v_a", "ppm"), ("hpatches/v_talent", "ppm")):
        (root / directory).mkdir(parents=True)
        Image.fromarray(pixels).save(root / directory / f"1.{suffix}")
        Image.fromarray(cv2.warpPerspective(pixels, homography, IMAGE_SIZE)).save(root / directory / f"2.{suffix}")
        np.savetxt(root / directory / "H_1_2", homography)

    (root / "labelled/a").mkdir(parents=True)
    (root / "scannet/scene0707_00/color").mkdir(parents=True)
    for index in range(2):
        Image.fromarray(scene.views[scene.names[index]].pixels).save(root / f"labelled/a/{index + 1}.jpg")
        shutil.copy(root / f"labelled/a/{index + 1}.jpg", root / f"scannet/scene0707_00/color/{15 * index}.jpg")
    view0, view1 = (scene.views[name] for name in scene.pairs[0])

    xy0 = torch.tensor([[100.0, 100], [300, 80], [200, 250]])
    world = (
        view0.camera.center
        + view0.camera.compute_rays(xy0) * torch.from_numpy(view0.depth[xy0[:, 1].int(), xy0[:, 0].int()])[:, None]
    )
    np.savetxt(root / "labelled/a/corrs.txt", np.hstack([xy0, view1.camera.project(world)[0]]))
    pose = (scene.get_pose("view1.png") * scene.get_pose("view0.png").inverse()).matrix()
    np.savez(root / "scannet/test.npz", name=np.array([[707, 0, 0, 15]], np.uint16), rel_pose=pose.reshape(1, 12))
    np.savez(
        root / "scannet/intrinsics.npz",
        scene0707_00=coordinates.make_resize_matrix(IMAGE_SIZE, ImageSize(640, 480)) @ view0.camera.intrinsics.numpy(),
    )


def test_evaluate_command_on_every_layout(scene, tmp_path):
    write_all_layouts(scene, tmp_path / "data")
    assert (
        run_cli("evaluate", tmp_path / "data", "--confs", "gamma", "sift", "orb", "--output", tmp_path, *SMALL_FLAGS)
        == 0
    )
    results = json.loads((tmp_path / "evaluation.json").read_text())
    summaries = {name: by_conf["gamma"]["summary"] for name, by_conf in results.items()}
    assert {name: summary["pairs"] for name, summary in summaries.items()} == {
        "room": 2, "MegaDepth-1500": 2, "ScanNet-1500": 1, "homography": 1, "hpatches": 1, "labelled": 1
    }  # fmt: skip
    assert summaries.pop("labelled")["recall"] == 100
    for name, summary in summaries.items():
        assert min(summary["auc@5"], summary["precision"]) > 85, name
        assert results[name]["sift"]["summary"]["auc@10"] > 70, name
        assert results[name]["orb"]["summary"]["inliers"] > 50, name
    assert summaries["homography"]["repeatability"] > 50
    assert Image.open(tmp_path / "kept-cells-room.png").size == IMAGE_SIZE


def test_protocols_resize_images_for_every_matcher(scene, tmp_path, matcher, monkeypatch):
    write_all_layouts(scene, tmp_path)
    inputs = set()

    def record_input(self, image):
        inputs.add((Image.open(image).size if isinstance(image, Path) else image.size, self.config.size))
        return SimpleNamespace(stored_points=None)

    for matcher_class in (Matcher, SparseMatcher):
        monkeypatch.setattr(matcher_class, "describe", record_input)
        monkeypatch.setattr(matcher_class, "match", lambda *_: Matches.empty())
    for directory, expected_size in {"mega": (832, 632), "scannet": (640, 480), "hpatches": (632, 480)}.items():
        for candidate in (matcher, SparseMatcher("sift")):
            inputs.clear()
            run_benchmark(next(find_benchmarks(tmp_path / directory)), candidate)
            assert inputs == {(expected_size, max(expected_size))}
    inputs.clear()
    results = evaluate([tmp_path / "posed"] * 2, ["sift"], "cpu", {"size": 200})
    assert inputs == {(IMAGE_SIZE, 200)}
    assert list(results) == ["room", "room-2"]
    assert matcher.config.size == 400


def test_pose_accuracy_on_real_pairs(real_data):
    benchmark = next(find_benchmarks(real_data / "eval/posed/Herz-Jesus-P25"))
    del benchmark.samples[40:], benchmark.samples[:35]
    summary = run_benchmark(benchmark, Matcher())["summary"]
    assert summary["auc@5"] > 95
    assert summary["precision_top1000"] > summary["precision_rest"]
