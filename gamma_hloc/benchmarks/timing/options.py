"""What `gamma-hloc bench` measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Table = dict[str, dict[str, Any]]  # rows by name


@dataclass(frozen=True, kw_only=True)
class TimingOptions:
    scenes: Sequence[Path]  # empty for the demo's scene
    image_counts: Sequence[int]
    megapixels: Sequence[int]  # resolutions to measure besides the images' own
    tasks: Sequence[str]  # "match", "reconstruct"
    interfaces: Sequence[str]  # "hloc", "python"; measured besides the command
    cold: bool  # also measure with empty kernel caches
    pairing: str | None  # None for the commands' default
    neighbor_count: int
    confs: Sequence[str]
    baselines: Sequence[str]  # "eloftr", "loftr", "sift"
    device: str
    overrides: Mapping[str, Any]  # of `MatcherConfig` fields
