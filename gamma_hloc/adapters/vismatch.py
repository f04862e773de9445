"""A matcher for `vismatch`, which must be installed."""

from typing import Any

import numpy as np
from torch import Tensor
from vismatch import BaseMatcher

from gamma_hloc.matching.matcher import Matcher

_RANSAC_OPTIONS = "ransac_iters", "ransac_conf", "ransac_reproj_thresh"


class VismatchMatcher(BaseMatcher):
    def __init__(self, device: str = "cpu", conf: str = "gamma", **options: Any) -> None:
        super().__init__(device, **{name: options.pop(name) for name in _RANSAC_OPTIONS if name in options})
        self.matcher = Matcher(conf, device=device, **options)

    def _forward(self, img0: Tensor, img1: Tensor) -> tuple[np.ndarray | None, ...]:
        image0, image1 = (self.matcher.describe(image.permute(1, 2, 0)) for image in (img0, img1))
        matches = self.matcher.match(image0, image1)
        return matches.xy0, matches.xy1, image0.stored_points, image1.stored_points, None, None, matches.confidence
