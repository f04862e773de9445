"""The view graph: images with their cameras and keypoints, and the verified pairs between them."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pycolmap

from gamma_hloc.utils.types import Pair


@dataclass(frozen=True, kw_only=True, eq=False)
class ViewGraph:
    image_ids: Mapping[str, int]  # also the frame ids
    cameras: Mapping[str, pycolmap.Camera]  # by image name; images that share intrinsics have equal camera ids
    keypoints: Mapping[str, np.ndarray]  # (N, 2), in COLMAP's pixels
    geometries: Mapping[Pair, pycolmap.TwoViewGeometry] = field(default_factory=dict)  # without their matches
    inliers: Mapping[Pair, np.ndarray] = field(default_factory=dict)  # (M, 2) keypoint indices; the graph's edges

    def select_images(self, names: Collection[str]) -> "ViewGraph":
        selected = set(names)
        return replace(
            self,
            image_ids={name: self.image_ids[name] for name in sorted(selected)},
            inliers={pair: matches for pair, matches in self.inliers.items() if selected.issuperset(pair)},
        )

    def remove_pairs(self, pairs: Collection[Pair]) -> "ViewGraph":
        return replace(self, inliers={pair: matches for pair, matches in self.inliers.items() if pair not in pairs})

    def update_cameras(self, cameras: Mapping[str, pycolmap.Camera]) -> "ViewGraph":
        """Replace the cameras of the named images, and the parameters of all images that share one of them."""
        cameras_by_id = {camera.camera_id: camera for camera in cameras.values()}
        merged = {**self.cameras, **cameras}
        return replace(self, cameras={name: cameras_by_id.get(c.camera_id, c) for name, c in merged.items()})

    def get_matched_points(self, pair: Pair, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.keypoints[pair[0]][matches[:, 0]].astype(float), self.keypoints[pair[1]][matches[:, 1]].astype(
            float
        )

    def find_components(self) -> list[list[str]]:
        """Return the connected components of at least two images, largest first."""
        return find_components(self.inliers)


def find_components(pairs: Iterable[Pair]) -> list[list[str]]:
    components: dict[str, set[str]] = {}
    for pair in pairs:
        smaller, larger = sorted((components.setdefault(name, {name}) for name in pair), key=len)
        if smaller is not larger:
            larger |= smaller
            components.update(dict.fromkeys(smaller, larger))
    distinct = {id(component): component for component in components.values()}
    return sorted(map(sorted, distinct.values()), key=lambda names: (-len(names), names))


def sample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows if len(rows) <= max_count else rows[np.linspace(0, len(rows) - 1, max_count).astype(int)]


def copy_camera(camera: pycolmap.Camera, camera_id: int) -> pycolmap.Camera:
    camera = copy.copy(camera)
    camera.camera_id = camera_id
    return camera


def create_model(graph: ViewGraph, poses: Mapping[str, pycolmap.Rigid3d]) -> pycolmap.Reconstruction:
    """Return a model of the images in `poses`, with the graph's ids and cameras, and no points."""
    model = pycolmap.Reconstruction()
    for name, pose in poses.items():
        camera = graph.cameras[name]
        if not model.exists_camera(camera.camera_id):
            model.add_camera_with_trivial_rig(camera)
        image = pycolmap.Image(name=name, camera_id=camera.camera_id, image_id=graph.image_ids[name])
        model.add_image_with_trivial_frame(image, pose)
    return model


def get_cameras(model: pycolmap.Reconstruction) -> dict[str, pycolmap.Camera]:
    """Return copies of the registered images' cameras, by image name."""
    return {image.name: copy.copy(image.camera) for image in model.images.values() if image.has_pose}
