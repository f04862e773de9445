"""Synthetic images with content that is fixed to the image."""

import cv2
import numpy as np

from gamma_hloc.datasets.synthetic.demo import render_demo_views
from gamma_hloc.geometry.coordinates import ImageSize


def add_overlay(pixels, index=0, opacity=1.0):
    """Return `pixels` with a timestamp that depends on `index` at the top left, and a watermark at the bottom right."""
    height, width = pixels.shape[:2]
    result = pixels.copy()
    for text, origin in (
        (f"2024-06-17 14:32:{7 * index:02d}", (12, 32)),
        ("(c) Northwind 2024", (width - 270, height - 16)),
    ):
        for color, thickness in (((0, 0, 0), 5), ((255, 255, 255), 2)):
            cv2.putText(result, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.8, color, thickness, cv2.LINE_AA)
    return cv2.addWeighted(result, opacity, pixels, 1 - opacity, 0)


def render_unrelated_image(size=ImageSize(400, 304), seed=1):  # noqa: B008
    return render_demo_views(1, size, seed)[0].pixels


def add_noise(pixels, seed, gain=1.0):
    return (gain * pixels + np.random.default_rng(seed).normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


def shift_image(pixels, x, y=0.0, scale=1.0):
    """Scale `pixels` about the center, and translate them."""
    size = pixels.shape[1::-1]
    transform = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), 0, scale) + np.array([[0, 0, x], [0, 0, y]])
    return cv2.warpAffine(pixels, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def render_turntable(backdrop, texture, degrees):
    """Return a textured cylinder, rotated by `degrees`, before `backdrop`, and the cylinder's boolean mask."""
    height, width = backdrop.shape[:2]
    y, x = np.mgrid[:height, :width].astype(np.float32)
    sine, level = (x - width / 2) / (0.22 * width), (y - height / 2) / (0.33 * height)
    mask = (np.abs(sine) < 1) & (np.abs(level) < 1)
    u = (np.arcsin(sine.clip(-1, 1)) + np.radians(degrees)) * 0.22 * width
    surface = cv2.remap(texture, (u + width / 2).astype(np.float32), y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return np.where(mask[..., None], surface, backdrop), mask


def count_static_matches(xy0, xy1):
    return np.count_nonzero(np.linalg.norm(xy1 - xy0, axis=1) < 0.5)
