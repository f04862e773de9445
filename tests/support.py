"""The synthetic test scene with its ground truth, and shared helpers."""

import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from gamma_hloc import cli
from gamma_hloc.datasets.synthetic.demo import render_demo_views, save_views
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.geometry.projective import sample_image, transfer_by_depth
from gamma_hloc.jobs.job import Job

ROOT = Path(__file__).parent.parent
IMAGE_SIZE = ImageSize(400, 304)
SMALL_OPTIONS = {"size": 400, "search": False}
SMALL_FLAGS = ["--set", "size=400", "--set", "search=false"]
TORCHRUN_ARGUMENTS = [
    *("-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]


@dataclass
class Scene:
    directory: Path
    views: dict

    @classmethod
    def render(cls, directory):
        views = render_demo_views(5, IMAGE_SIZE)
        scene = cls(directory, dict(zip(save_views(views, directory / "images"), views, strict=True)))
        scene.write_model(directory / "sparse", {name: name for name in scene.names})
        return scene

    @property
    def images(self):
        return self.directory / "images"

    @property
    def model(self):
        return self.directory / "sparse"

    @property
    def names(self):
        return list(self.views)

    @property
    def pairs(self):
        return list(itertools.combinations(self.names, 2))

    @property
    def camera_line(self):
        width, height = IMAGE_SIZE
        return f"PINHOLE {width} {height} {width} {width} {width / 2} {height / 2}"

    def get_pose(self, name):
        camera = self.views[name].camera
        return make_rigid3d(camera.rotation.numpy(), camera.translation.numpy())

    def write_model(self, directory, renamed):
        directory.mkdir(parents=True)
        (directory / "cameras.txt").write_text(f"1 {self.camera_line}\n")
        (directory / "points3D.txt").write_text("")
        with (directory / "images.txt").open("w") as file:
            for index, (name, new_name) in enumerate(renamed.items(), 1):
                camera = self.views[name].camera
                rotation_vector = cv2.Rodrigues(camera.rotation.numpy())[0].ravel() / 2
                quaternion = np.cos(angle := np.linalg.norm(rotation_vector)), *rotation_vector * np.sinc(angle / np.pi)
                print(index, *quaternion, *camera.translation.numpy(), 1, new_name, end="\n\n", file=file)

    def compute_errors(self, pair, xy0, xy1):
        """Pixels between each `xy1` and the true image of its `xy0`; infinite where that is hidden."""
        first, second = (self.views[name] for name in pair)
        xy = torch.tensor(np.array(xy0), dtype=torch.float32)[None]
        depth = sample_image(torch.from_numpy(first.depth)[None], xy)[0]
        expected = transfer_by_depth(xy, depth, first.camera, second.camera, torch.from_numpy(second.depth))[0].numpy()
        return np.nan_to_num(np.linalg.norm(expected - xy1, axis=1), nan=np.inf, posinf=np.inf)

    def assert_matched(self, job, pair, min_count=200, max_error=0.3):
        errors = self.compute_errors(pair, *read_matched_points(job.features, job.matches, pair))
        assert len(errors) >= min_count
        assert np.median(errors) < max_error


def make_rigid3d(rotation, translation):
    pycolmap = pytest.importorskip("pycolmap")  # the CUDA tests run without it
    return pycolmap.Rigid3d(pycolmap.Rotation3d(rotation), translation)


def make_job(images, pairs, directory, **options):
    return Job(
        images=images, pairs=pairs, features=directory / "features.h5", matches=directory / "matches.h5", **options
    )


def read_h5_datasets(path):
    result = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: result.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None)
    return result


def assert_same_files(job, other):
    for kind in ("features", "matches"):
        np.testing.assert_equal(read_h5_datasets(getattr(job, kind)), read_h5_datasets(getattr(other, kind)))


def read_matched_points(features, matches, pair):
    with h5py.File(features) as points, h5py.File(matches) as match_file:
        matches0 = match_file["/".join(name.replace("/", "-") for name in pair)]["matches0"][()]
        return points[pair[0]]["keypoints"][()][matches0 >= 0], points[pair[1]]["keypoints"][()][
            matches0[matches0 >= 0]
        ]


def write_pairs(path, pairs):
    path.write_text("".join(f"{a} {b}\n" for a, b in pairs), encoding="utf-8")
    return path


def run_cli(*arguments):
    return cli.main([str(word) for word in arguments])


def run_python(*arguments, check=True, **options):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )
    assert not (check and process.returncode), process.stderr[-3000:]
    return process


class Aachen:
    """The scene in the exact layout of Aachen Day-Night v1.1."""

    def __init__(self, scene, root):
        self.scene, self.root, self.images = scene, root, root / "images_upright"
        self.model = root / "3D-models/aachen_v_1_1"
        database = {
            "view0.png": "db/1.jpg",
            "view2.png": "db/2.jpg",
            "view4.png": "sequences/gopro3_undistorted/gopro3_00001.png",
        }
        self.queries = {"view1.png": "query/day/nexus4/IMG_1.jpg", "view3.png": "query/night/nexus5x/IMG_2.jpg"}
        for name, new_name in (database | self.queries).items():
            (self.images / new_name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(scene.views[name].pixels // (3 if "night" in new_name else 1)).save(
                self.images / new_name, quality=95
            )
        scene.write_model(root / "text", database)
        self.model.mkdir(parents=True)
        pytest.importorskip("pycolmap").Reconstruction(root / "text").write(self.model)
        (root / "queries").mkdir()
        for time, name in zip(("day", "night"), self.queries.values(), strict=True):
            width, height = IMAGE_SIZE
            camera = f"SIMPLE_RADIAL {width} {height} {width} {width / 2} {height / 2} 0"
            (root / f"queries/{time}_time_queries_with_intrinsics.txt").write_text(f"{name} {camera}\n")
        self.db_pairs = list(itertools.permutations(database.values(), 2))
        self.query_pairs = list(itertools.product(self.queries.values(), database.values()))

    def assert_localized(self, results):
        rows = {name: np.array(numbers, float) for name, *numbers in map(str.split, results.read_text().splitlines())}
        assert sorted(rows) == ["IMG_1.jpg", "IMG_2.jpg"]
        for name, new_name in self.queries.items():
            w, x, y, z, *translation = rows[Path(new_name).name]
            result = make_rigid3d(np.array([x, y, z, w]), np.array(translation))
            np.testing.assert_allclose(result.matrix(), self.scene.get_pose(name).matrix(), atol=0.01)


def write_megadepth(scene, index, root):
    """The scene as one of LoFTR's index files, with its images and depths under `root`."""
    views = list(scene.views.values())
    root.mkdir(parents=True, exist_ok=True)
    for name, view in scene.views.items():
        Image.fromarray(view.pixels).save(root / name)
        with h5py.File(root / f"{name}.h5", "w") as file:
            file["depth"] = view.depth
    index.parent.mkdir(parents=True)
    np.savez(
        index,
        image_paths=np.array(scene.names, object),
        depth_paths=np.array([f"{name}.h5" for name in scene.names], object),
        intrinsics=[view.camera.intrinsics.numpy() + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]) for view in views],
        poses=[np.vstack([scene.get_pose(name).matrix(), [0, 0, 0, 1]]) for name in scene.names],
        pair_infos=np.array([((0, 2), 0.5, None), ((3, 1), 0.5, None)], object),
    )
