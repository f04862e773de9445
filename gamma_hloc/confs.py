"""The named configurations. This module imports nothing heavy: hloc's hook and `--help` read it."""

from dataclasses import dataclass, replace
from typing import Literal

from gamma_hloc.utils.settings import make_unknown_name_error, require
from gamma_hloc.utils.types import CoarseRule, Precision, ScanBackend


@dataclass(frozen=True, kw_only=True)
class MatcherConfig:
    weights: str = ""  # a file or hf://owner/repository[/file]; empty for the shipped weights
    size: int = 832  # the long side at which the network sees an image
    search: bool = True  # estimate the scale, rotation and warp between the images, and match the warped views
    max_passes: int = 6  # full-resolution passes of the network per pair, at most
    semantic: bool = True  # in the search, add DINOv2-small's features for hard pairs; it is downloaded once
    semantic_model: str = ""  # a directory with facebook/dinov2-small, instead of the download
    windows: bool = False  # match once more in windows of the full-resolution images
    coarse_rule: CoarseRule = "mutual"
    coarse_share: float = 0.7  # the fraction of cells, by index network score, that enter coarse matching
    coarse_threshold: float = 0.0
    verify: bool = True  # keep only matches consistent with their neighbors and with one epipolar geometry
    refine: bool = True  # align patches of the full-resolution images
    keep_rough: int = 1000  # unaligned matches are kept until a pair has this many in total
    ablate: Literal["nothing", "mamba", "selection"] = "nothing"  # Mamba off, or cells kept at random
    precision: Precision = "auto"
    int8: bool = True  # with the precision "auto" on an x86 processor, convolve and compare in 8-bit integers
    scan: ScanBackend = "auto"
    batch: int = 0  # pairs per batch of the joint stage; 0 is 4 on CUDA and 1 on a CPU
    max_error: float = 3.0  # stored pixels within which a match joins two frozen keypoints
    ignore_static_content: bool = True  # with `verify`, mask what is fixed to the image: overlays and backdrops
    chain_pairs: bool = True  # in a job, derive a pair's matches from those of its neighbors where enough of them align

    def __post_init__(self) -> None:
        require(64 <= self.size <= 3200, f"size must be from 64 to 3200, got {self.size}")
        require(0 <= self.coarse_threshold < 1, f"coarse_threshold must be in [0, 1), got {self.coarse_threshold}")
        require(0 < self.coarse_share <= 1, f"coarse_share must be in (0, 1], got {self.coarse_share}")
        require(self.max_passes > 0, f"max_passes must be positive, got {self.max_passes}")
        require(0 <= self.batch <= 64, f"batch must be from 0 to 64, got {self.batch}")
        require(self.max_error > 0, f"max_error must be positive, got {self.max_error}")
        require(self.verify or not (self.search or self.windows), "search and windows need verify")


JAMMA_WEIGHTS = "jamma.ckpt"
_DEFAULT = MatcherConfig()
CONFS = {
    "gamma": _DEFAULT,
    "gamma_fast": replace(_DEFAULT, max_passes=1, semantic=False, coarse_share=0.5),
    "gamma_aachen": replace(_DEFAULT, size=1024),
    "gamma_large": replace(_DEFAULT, windows=True),
    "jamma": MatcherConfig(
        weights=JAMMA_WEIGHTS,
        coarse_share=1,
        search=False,
        coarse_rule="union",
        coarse_threshold=0.2,
        verify=False,
        refine=False,
        int8=False,
    ),
}


def get_conf(name: str) -> MatcherConfig:
    if name not in CONFS:
        raise make_unknown_name_error("conf", name, CONFS)
    return CONFS[name]
