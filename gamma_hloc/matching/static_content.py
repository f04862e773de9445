"""Detection of static content: whatever is fixed to the image instead of the scene.

Timestamps, watermarks, frames, a car's bonnet and the backdrop of a turntable match at zero displacement, and so does
the whole scene of a fixed camera. Static content is localized by the correlation of image gradients, and is masked only
if the rest of the image shows that the scene moves relative to the camera.

All lengths are in pixels of a thumbnail whose long side is `THUMBNAIL_SIDE`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.preprocessing import PreprocessedImage
from gamma_hloc.matching.refinement import ALIGNED_CONFIDENCE

THUMBNAIL_SIDE = 640
_WINDOW = (15, 15)
_MIN_TEXTURE = 0.1  # smaller eigenvalue of the structure tensor of normalized gradients, at most 0.5
_MIN_PAIR_CORRELATION, _MIN_GROUP_CORRELATION = 0.55, 0.35  # chance correlation falls with the number of images
_MAX_CHANGED_CORRELATION = 0.35
_MASK_MARGIN, _MAX_FILL_DISTANCE = 8, 48

_MAX_STATIC_DISPLACEMENT, _MAX_SLOW_DISPLACEMENT = 0.5, 2.5
_MIN_STATIC_MATCHES, _MIN_MOVING_MATCHES = 8, 30
_MIN_SLOW_FRACTION = 0.25  # of the matches outside the mask, for a fixed or slow camera
_MIN_CHANGED_AREA = 0.01  # of the image
# Outside the mask, unrelated views correlate by chance only. From day to night, a fixed camera reaches 0.03 to 0.35. So
# can a camera that moves along a street, so between these two values the matches decide.
_MAX_CHANCE_CORRELATION, _MIN_FIXED_CAMERA_CORRELATION = 0.03, 0.2
_MAX_OVERLAY_FRACTION = 0.5  # of the textured area
_MIN_TEMPLATE_COVERAGE = 0.25  # of a template's static area, which an image must show to be masked


class MaskStatistics(NamedTuple):
    is_overlay: bool  # the mask leaves most of the texture; otherwise it is a backdrop, or a fixed camera's scene
    correlation: float  # median, of the texture outside the mask; 1 if there is none

    @property
    def is_fixed_camera(self) -> bool:
        return self.correlation > _MIN_FIXED_CAMERA_CORRELATION

    @property
    def is_overlay_on_changing_scene(self) -> bool:
        return self.is_overlay and self.correlation < _MAX_CHANCE_CORRELATION


class StaticMap(NamedTuple):
    """Per-pixel comparison of images, as (H, W) arrays."""

    textured: np.ndarray  # has gradients in two directions, so that a match could lie here
    static: np.ndarray  # textured, and equal in the images
    correlation: np.ndarray  # mean correlation of the gradients over all pairs of images

    def compute_mask(self) -> np.ndarray:
        """Return the static pixels with a margin, and the flat pixels that are nearer to them than to changed ones."""
        changed = self.textured & (self.correlation < _MAX_CHANGED_CORRELATION)
        to_static, to_changed = (
            cv2.distanceTransform((~pixels).astype(np.uint8), cv2.DIST_L2, 3) for pixels in (self.static, changed)
        )
        return (to_static < _MASK_MARGIN) | (to_static < np.minimum(to_changed, _MAX_FILL_DISTANCE))

    def compute_statistics(self, mask: np.ndarray) -> MaskStatistics:
        remainder = self.textured & ~mask
        if remainder.mean() < _MIN_CHANGED_AREA:
            return MaskStatistics(is_overlay=False, correlation=1.0)
        is_overlay = remainder.sum() > (1 - _MAX_OVERLAY_FRACTION) * self.textured.sum()
        return MaskStatistics(bool(is_overlay), float(np.median(self.correlation[remainder])))


def get_thumbnail_size(size: ImageSize) -> ImageSize:
    return size.scaled(min(1, THUMBNAIL_SIDE / max(size)))


def compute_gradients(image: PreprocessedImage, size: ImageSize, to_image: np.ndarray | None = None) -> np.ndarray:
    """Return the (2, H, W) contrast-normalized gradients of a thumbnail, which by default shows the whole image."""
    to_image = coordinates.make_resize_matrix(size, image.size) if to_image is None else to_image
    gray = cv2.GaussianBlur(replace(image, color=None).warp(to_image, size).astype(np.float32), (0, 0), 0.8)
    gradients = np.stack([cv2.Sobel(gray, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1))])
    return gradients / np.sqrt(cv2.blur(gradients[0] ** 2 + gradients[1] ** 2, (7, 7)) + 1)


def _compute_structure_tensor(gradients: Sequence[np.ndarray]) -> np.ndarray:
    """Return the xx, xy and yy entries, averaged over the window and over `gradients`."""
    entries = ((0, 0), (0, 1), (1, 1))
    return np.stack([cv2.blur(sum(g[i] * g[j] for g in gradients) / len(gradients), _WINDOW) for i, j in entries])


def _compute_min_eigenvalue(tensor: np.ndarray) -> np.ndarray:
    xx, xy, yy = tensor
    return (xx + yy) / 2 - np.sqrt((xx - yy) ** 2 / 4 + xy**2)


def compare_gradients(gradients: Sequence[np.ndarray]) -> StaticMap:
    """Compare two or more results of `compute_gradients`.

    A static pixel must correlate in every direction: an edge along the camera's motion also looks unchanged.
    """
    count = len(gradients)
    auto = _compute_structure_tensor(gradients)
    cross = (count * _compute_structure_tensor([np.mean(gradients, 0)]) - auto) / (count - 1)
    texture = _compute_min_eigenvalue(auto)
    min_correlation = _MIN_PAIR_CORRELATION if count < 4 else _MIN_GROUP_CORRELATION
    static = (texture > _MIN_TEXTURE) & (_compute_min_eigenvalue(cross) > min_correlation * texture)
    static = cv2.morphologyEx(static.astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)) > 0
    return StaticMap(texture > _MIN_TEXTURE, static, (cross[0] + cross[2]) / (auto[0] + auto[2] + 0.05))


def apply_mask(image: PreprocessedImage, mask: np.ndarray, to_image: np.ndarray | None = None) -> PreprocessedImage:
    """Return `image` without the pixels that are true in the thumbnail `mask`."""
    if to_image is None:
        to_image = coordinates.make_resize_matrix(ImageSize.from_array(mask), image.size)
    return image.restrict(
        cv2.warpAffine(mask.astype(np.uint8), to_image[:2], image.size, borderMode=cv2.BORDER_REPLICATE) == 0
    )


def _count_slow_matches(matches: Matches) -> int:
    return int(np.count_nonzero(np.linalg.norm(matches.xy1 - matches.xy0, axis=1) < _MAX_SLOW_DISPLACEMENT))


def has_scene_motion(matches: Matches, size: ImageSize, statistics: MaskStatistics) -> bool:
    """Return whether the aligned `matches` outside a mask, in pixels of a thumbnail of `size`, show a moving scene.

    Before a static background, only an object that rotates in place near the image center counts: traffic that passes
    a fixed camera does not.
    """
    matches = matches[matches.confidence > ALIGNED_CONFIDENCE]
    if len(matches) < _MIN_MOVING_MATCHES or _count_slow_matches(matches) > _MIN_SLOW_FRACTION * len(matches):
        return False
    if statistics.is_overlay:
        return True
    displacements = matches.xy1 - matches.xy0
    low, high = np.percentile(np.concatenate([matches.xy0, matches.xy1]), [2, 98], axis=0)
    is_central = (np.abs((low + high) / 2 / size - 0.5) < 0.2).all()
    shift = np.median(displacements, 0)
    is_in_place = np.linalg.norm(shift) < 0.4 * max(high - low)
    is_translation = np.median(np.linalg.norm(displacements - shift, axis=1)) < 1
    return bool(is_central and is_in_place and not is_translation)


def _list_placements(size0: ImageSize, size1: ImageSize) -> list[np.ndarray]:
    """Return the transforms from image 0 to image 1 under which both could carry one overlay.

    An overlay is anchored to a corner, an edge or the center. Its size is fixed in pixels or relative to a side.
    """
    if size0 == size1:
        return [np.eye(3)]
    scales = {
        1,
        size1.width / size0.width,
        size1.height / size0.height,
        max(size1) / max(size0),
        min(size1) / min(size0),
    }
    anchors = [np.array([x, y]) for x in (0, 0.5, 1) for y in (0, 0.5, 1)]
    corners0, corners1 = size0.corners(), size1.corners()
    return [
        coordinates.make_translation_matrix(*(corners1[0] + anchor * size1))
        @ coordinates.make_scaling_matrix(scale)
        @ coordinates.make_translation_matrix(*-(corners0[0] + anchor * size0))
        for scale in sorted(scales)
        for anchor in anchors
    ]


def remove_static_matches(
    matches: Matches,
    images: tuple[PreprocessedImage, PreprocessedImage],
    match_images: Callable[[PreprocessedImage, PreprocessedImage], Matches],
) -> Matches:
    """Return `matches`, or the result of `match_images` on masked `images` if static content contributed to them.

    Matches are in the preprocessed images' pixels. A pair without static matches costs one pass over its matches.
    """
    for _ in range(1 if images[0].size == images[1].size else 3):  # each anchor has its own placement
        if (result := _mask_static_matches(matches, images, match_images)) is None:
            break
        matches, images = result
    return matches


def _mask_static_matches(
    matches: Matches,
    images: tuple[PreprocessedImage, PreprocessedImage],
    match_images: Callable[[PreprocessedImage, PreprocessedImage], Matches],
) -> tuple[Matches, tuple[PreprocessedImage, PreprocessedImage]] | None:
    size = get_thumbnail_size(images[0].size)
    to_image0 = coordinates.make_resize_matrix(size, images[0].size)
    aligned = matches[matches.confidence > ALIGNED_CONFIDENCE]
    candidates = [placement @ to_image0 for placement in _list_placements(images[0].size, images[1].size)]
    xy = coordinates.transform_points(np.linalg.inv(to_image0), aligned.xy0)
    residuals = np.array([coordinates.transform_points(np.linalg.inv(each), aligned.xy1) - xy for each in candidates])
    distances = np.hypot(residuals[..., 0], residuals[..., 1])
    best = (distances < _MAX_STATIC_DISPLACEMENT).sum(1).argmax()
    is_static, to_images = distances[best] < _MAX_STATIC_DISPLACEMENT, (to_image0, candidates[best])
    # Around a point of the scene that happens to stay in place, more matches move a little than not at all.
    if is_static.sum() < max(_MIN_STATIC_MATCHES, (distances[best] < _MAX_SLOW_DISPLACEMENT).sum() / 2):
        return None

    static_map = compare_gradients(
        [compute_gradients(image, size, to) for image, to in zip(images, to_images, strict=True)]
    )
    matched = np.zeros(size[::-1], np.uint8)
    x, y = xy[is_static].round().clip(0, np.subtract(size, 1)).astype(int).T
    matched[y, x] = 1
    mask = static_map._replace(static=static_map.static | (matched > 0)).compute_mask()
    if (statistics := static_map.compute_statistics(mask)).is_fixed_camera:
        return None
    masked = apply_mask(images[0], mask, to_images[0]), apply_mask(images[1], mask, to_images[1])
    remainder = match_images(*masked)
    in_thumbnail = remainder.transform(*map(np.linalg.inv, to_images))
    is_unrelated = statistics.is_overlay_on_changing_scene and _count_slow_matches(in_thumbnail) < _MIN_STATIC_MATCHES
    return (remainder, masked) if is_unrelated or has_scene_motion(in_thumbnail, size, statistics) else None


def make_template(gradients: Sequence[np.ndarray], static_map: StaticMap) -> np.ndarray:
    """Return the (2, H, W) gradients that a group of images shares, and zero where they share none."""
    mean = np.mean(gradients, 0)
    normalized = mean / np.sqrt(cv2.blur(mean[0] ** 2 + mean[1] ** 2, (7, 7)) + 0.02)
    return (normalized * cv2.dilate(static_map.static.astype(np.uint8), np.ones(_WINDOW, np.uint8))).astype(np.float16)


def mask_template(image: PreprocessedImage, template: np.ndarray) -> PreprocessedImage:
    """Mask the parts of `image` that show `template`. An image without that content is returned unchanged."""
    reference = template.astype(np.float32)
    static_map = compare_gradients([compute_gradients(image, ImageSize.from_array(template[0])), reference])
    expected = _compute_min_eigenvalue(_compute_structure_tensor([reference])) > 2 * _MIN_TEXTURE
    if (static_map.static & expected).sum() <= _MIN_TEMPLATE_COVERAGE * expected.sum():
        return image
    return apply_mask(image, static_map.compute_mask())
