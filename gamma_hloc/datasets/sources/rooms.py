"""Pairs from rendered rooms, textured with training images or nearly textureless."""

from dataclasses import dataclass

import numpy as np

from gamma_hloc.datasets.sources.base import PairMetadata, Rng, TrainingPairs, make_pixel_grid
from gamma_hloc.datasets.sources.warps import WarpSource
from gamma_hloc.datasets.synthetic.room import look_at, make_random_room
from gamma_hloc.geometry.projective import transfer_by_depth
from gamma_hloc.network.config import FINE_STRIDE


@dataclass(frozen=True)
class RoomSource:
    warp_source: WarpSource

    def __call__(self, rng: Rng, count: int) -> TrainingPairs:
        return TrainingPairs.concatenate([self._sample_pair(rng) for _ in range(count)])

    def _sample_pair(self, rng: Rng) -> TrainingPairs:
        size = self.warp_source.size
        atlas = self.warp_source.sample_image(rng) / 255
        if rng.random() < 0.3:
            atlas = 0.6 + (atlas - 0.5) * rng.uniform(0.03, 0.25)
        distance, focal = rng.uniform(4.0, 5.5), size * rng.uniform(0.9, 1.5)
        room = make_random_room(rng, atlas, focal / distance * rng.uniform(0.7, 1.1), box_count=10)
        target = rng.uniform((-1, -0.8, 2), (1, 1, 3))
        heading, half_angle = rng.uniform(-0.35, 0.35), rng.uniform(-0.38, 0.38)
        cameras, views = [], []
        for angle in (heading - half_angle, heading + half_angle):
            eye = target + distance * np.array([np.sin(angle), 0, -np.cos(angle)]) * rng.uniform(0.8, 1.05)
            eye[1] = rng.uniform(-1.2, 1.2)
            cameras.append(
                look_at(eye, target + rng.normal(0, 0.3, 3), focal, width=size, height=size, roll=rng.normal(0, 0.1))
            )
            views.append(room.render(cameras[-1], rng.uniform(0.45, 1, 3), width=size, height=size))
        (image0, depth0), (image1, depth1) = views
        xy0 = make_pixel_grid(size, atlas.device, FINE_STRIDE)
        flow = transfer_by_depth(xy0, depth0[::FINE_STRIDE, ::FINE_STRIDE], cameras[0], cameras[1], depth1)
        return TrainingPairs(image0[None], image1[None], flow[None], [PairMetadata(cameras=(cameras[0], cameras[1]))])
