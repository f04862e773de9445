"""The resizing that a benchmark protocol applies to an image before any matcher sees it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.preprocessing import ImageLike, decode_input

SizeRule = Callable[[ImageSize], ImageSize]  # from the stored size to the matcher's input size
_SIZE_DIVISOR = 8
_MIN_SIZE, _MAX_SIZE = 64, 3200  # the range of `MatcherConfig.size`


def scale_size(size: ImageSize, factor: float) -> ImageSize:
    """Scale, then round each side down to a multiple of 8, as LoFTR's data loaders do."""
    return ImageSize(*(max(1, side // _SIZE_DIVISOR) * _SIZE_DIVISOR for side in size.scaled(factor)))


@dataclass(frozen=True, eq=False)
class ResizedFeatures:
    features: Any
    input_size: ImageSize
    stored_size: ImageSize

    @property
    def to_stored(self) -> np.ndarray:
        return coordinates.make_resize_matrix(self.input_size, self.stored_size)

    @property
    def stored_points(self) -> np.ndarray | None:
        points = self.features.stored_points
        return None if points is None else coordinates.transform_points(self.to_stored, points)


@dataclass(frozen=True)
class ResizingMatcher:
    """Gives `matcher`, a `Matcher` or a baseline, only the resized images. Results are in stored pixels."""

    matcher: Any
    size_rule: SizeRule
    keep_config_size: bool = False  # otherwise `config.size` follows each image, so that it is not resized again

    def describe(self, image: ImageLike) -> ResizedFeatures:
        """Resizing is bilinear without antialiasing, as in LoFTR's data loaders."""
        decoded, matcher = decode_input(image, color=True), copy.copy(self.matcher)
        input_size = self.size_rule(decoded.size)
        pixels = decoded.pixels if decoded.alpha is None else np.dstack([decoded.pixels, decoded.alpha])
        resized = Image.fromarray(cv2.resize(pixels, input_size))
        resized.getexif()[ExifTags.Base.Orientation] = decoded.orientation
        if not self.keep_config_size:
            matcher.config = replace(matcher.config, size=min(max(*input_size, _MIN_SIZE), _MAX_SIZE))
        return ResizedFeatures(matcher.describe(resized), input_size, decoded.size)

    def match(self, image0: ResizedFeatures, image1: ResizedFeatures) -> Matches:
        return self.matcher.match(image0.features, image1.features).transform(image0.to_stored, image1.to_stored)
