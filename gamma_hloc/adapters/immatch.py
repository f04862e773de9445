"""A matcher for image-matching-toolbox, whose benchmarks call `match_pairs`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np

from gamma_hloc.evaluation.resizing import ResizingMatcher, scale_size
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import ImageLike
from gamma_hloc.network.config import COARSE_STRIDE
from gamma_hloc.utils.settings import require

# The toolbox passes a matcher its whole config section. These keys configure the benchmark, not the matcher.
_BENCHMARK_KEYS = {
    *("class", "benchmark", "pairs", "npts", "rthres", "ransac_thres", "skip_matches", "covis_cluster"),
    *("sc_thres", "qt_dthres", "qt_psize", "qt_unique"),
}
_SIDE_FUNCTIONS = {"max": max, "min": min}


class ToolboxMatcher:
    """`args` is a section of a toolbox config, with any option of `Matcher` added. docs/python.md lists the keys."""

    def __init__(self, args: Mapping[str, Any] | Namespace | None = None) -> None:
        config = vars(args) if isinstance(args, Namespace) else args or {}
        options = {name: value for name, value in config.items() if name not in _BENCHMARK_KEYS}
        self.match_threshold = options.pop("match_threshold", 0.0)
        self.no_match_upscale = options.pop("no_match_upscale", False)
        self.eval_coarse = options.pop("eval_coarse", False)
        imsize = options.pop("imsize", None) or -1
        self._imsize: Any = imsize
        side = options.pop("value_to_scale", "max")
        is_size = isinstance(imsize, list | tuple) and [isinstance(n, int) and n > 0 for n in imsize] == [True, True]
        require(
            is_size or isinstance(self._imsize, int),
            f"imsize must be an integer or [width, height], got {self._imsize!r}",
        )
        require(side in _SIDE_FUNCTIONS, f"value_to_scale must be 'max' or 'min', got {side!r}")
        self._get_side = _SIDE_FUNCTIONS[side]
        if weights := options.pop("ckpt", None):
            options["weights"] = weights
        self.name = f"GamMa_{options.get('conf', 'gamma')}{'_noms' if self.no_match_upscale else ''}"
        self.matcher = Matcher(**options)
        is_resized = is_size or self._imsize > 0
        self.imsize = self._imsize if is_resized else self.matcher.config.size
        self._resizing_matcher = ResizingMatcher(
            self.matcher, self._get_input_size, "size" in options or not is_resized
        )

    def _get_input_size(self, size: ImageSize) -> ImageSize:
        """The toolbox's `resize_im`: an integer `imsize` only downscales."""
        if not isinstance(self._imsize, int):
            return ImageSize(*self._imsize)
        return scale_size(size, min(1, self._imsize / self._get_side(size))) if self._imsize > 0 else size

    def match_pairs(self, im1_path: ImageLike, im2_path: ImageLike) -> tuple[np.ndarray, ...]:
        """(M, 4) matches, the (M, 2) points of each image, and the scores, in stored pixels.

        With `no_match_upscale`, points are in the resized images, and a fifth value holds the scales
        `(x0, y0, x1, y1)`. The toolbox multiplies by them, with no half-pixel offset, to get stored pixels.
        """
        images = [self._resizing_matcher.describe(image) for image in (im1_path, im2_path)]
        matches = self._resizing_matcher.match(*images)
        matches = matches[matches.confidence >= self.match_threshold]
        scales = np.concatenate([np.divide(image.stored_size, image.input_size) for image in images])
        points = np.hstack([matches.xy0, matches.xy1])
        if self.eval_coarse:
            points = (points / scales / COARSE_STRIDE).round() * COARSE_STRIDE * scales
        if self.no_match_upscale:
            points = points / scales
        outputs = points, points[:, :2], points[:, 2:], matches.confidence
        return (*outputs, scales) if self.no_match_upscale else outputs
