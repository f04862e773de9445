"""Synthetic keypoints and matches with known poses, for testing structure from motion without images."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pycolmap

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.models import get_poses
from gamma_hloc.sfm.cameras import get_anonymous_images
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.graph_builder import analyze_view_graph, build_view_graph
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.scene_mapper import SceneMapper
from gamma_hloc.sfm.statistics import compute_relative_pose_errors


def make_camera(model_name="SIMPLE_PINHOLE", focal_length=550, width=640, height=480):
    return pycolmap.Camera.create_from_model_name(1, model_name, focal_length, width, height)


def make_pose(center, yaw=0, pitch=0, roll=0):
    """Return `cam_from_world` in a world with y down. Angles are in degrees, and a positive pitch looks up."""
    pitch, yaw, roll = map(pycolmap.Rotation3d, np.diag(np.radians([pitch, yaw, roll])))
    return pycolmap.Rigid3d(yaw * pitch * roll, np.array(center, float)).inverse()


def make_arc_poses(count):
    """Return cameras that move sideways and converge, with varied pitch so that the focal length is observable."""
    return [
        make_pose((x, 0.3 * (-1) ** index, 0.2 * (index % 3)), -12 * x, 5 * (-1) ** index)
        for index, x in enumerate(np.linspace(-1.5, 1.5, count))
    ]


@dataclass
class SyntheticMatches:
    poses: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    keypoints: dict = field(default_factory=dict)
    matches: dict = field(default_factory=dict)

    def add_scene(self, poses, cameras=None, prefix="view", point_count=3000, noise=0.1, seed=0):
        """Add images of random points that surround the cameras, at 4 to 9 units from the origin."""
        rng = np.random.default_rng(seed)
        directions = rng.normal(size=(point_count, 3))
        points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(4, 9, (point_count, 1))
        point_ids = {}
        for index, (pose, camera) in enumerate(zip(poses, cameras or [make_camera()] * len(poses), strict=True)):
            name = f"{prefix}{index}.png"
            xy = camera.img_from_cam(pose * points) + rng.normal(0, noise, (point_count, 2))
            is_inside = ((xy > 0) & (xy < (camera.width, camera.height))).all(1)
            if camera.is_perspective_pinhole():  # polynomial distortion folds far points back into the image
                is_inside &= (pose * points)[:, 2] > 0.6 * np.linalg.norm(pose * points, axis=1)
            point_ids[name] = np.flatnonzero(is_inside)
            self.poses[name], self.keypoints[name] = pose, xy[point_ids[name]].astype(np.float32)
            self.metadata[name] = ImageMetadata(ImageSize(camera.width, camera.height))
        for pair in itertools.combinations(sorted(point_ids), 2):
            indices = np.intersect1d(*(point_ids[name] for name in pair), return_indices=True)[1:]
            self.matches[pair] = np.column_stack(indices).astype(np.uint32)
        return self

    def select_images(self, names):
        matches = {pair: indices for pair, indices in self.matches.items() if set(pair) <= set(names)}
        return SyntheticMatches(self.poses, {name: self.metadata[name] for name in names}, self.keypoints, matches)

    def build_graph(self, **options):
        return build_view_graph(self.metadata, self.keypoints, self.matches, MappingOptions(**options))

    def build_models(self, scratch_directory, earlier_models=(), **options):
        """Return the models, largest first, and the mapper."""
        graph, options = self.build_graph(**options), MappingOptions(**options)
        graph, suspect_pairs = analyze_view_graph(graph, self.metadata, list(self.matches), options, scratch_directory)
        anonymous_images = get_anonymous_images(self.metadata, options)
        mapper = SceneMapper(options, scratch_directory, anonymous_images, earlier_models, extend=True)
        return [result.model for result in mapper.build_models(graph, suspect_pairs)], mapper

    def compute_pose_error(self, model):
        """Return the largest error over all pairs of registered images, in degrees."""
        poses = get_poses(model)
        return compute_relative_pose_errors(poses, {name: self.poses[name] for name in poses}).max()
