"""Training recipes, which are TOML files."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gamma_hloc.io.files import read_text
from gamma_hloc.network.config import NetworkConfig
from gamma_hloc.utils import settings
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Precision


@dataclass(frozen=True, kw_only=True)
class Mix:
    """Relative sampling weights of the pair sources."""

    warps: float = 0.0
    rooms: float = 0.0
    aligned: float = 0.0
    multiview: float = 0.0
    megadepth: float = 0.0


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    size: int = 256  # side of a training image
    megadepth: str = ""  # the directory with `index/` and `train/`, in LoFTR's layout
    mix: Mix = field(default_factory=Mix)
    held_out: tuple[str, ...] = ()  # names of directories that are used for validation only

    def __post_init__(self) -> None:
        require(self.size >= 64 and self.size % 8 == 0, f"size must be a multiple of 8 from 64, got {self.size}")
        require(min(vars(self.mix).values()) >= 0, "weights in data.mix cannot be negative")


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    kind: Literal["focal", "infonce"] = "focal"
    canny: float = 0.5
    subpixel: float = 1e4
    index: float = 0.1
    confidence: float = 0.3
    single: float = 0.5  # the coarse loss on the per-image descriptors, which the search over views uses
    fine_matches: int = 384  # per pair


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    network: NetworkConfig = field(default_factory=NetworkConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    start_from: str = ""  # a weights file, JamMa's checkpoint, "shipped", or "imagenet" for a pretrained trunk
    trunk_weights: str = ""  # for "imagenet": a file or hf://owner/repository[/file]; empty for timm's
    seed: int = 0
    steps: int = 10_000
    minutes: float = 0  # if set, the schedule ends after this much training time even if steps are left
    batch: int = 4  # pairs per process
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 2e-4
    joint_rate: float = 1.0  # the learning rate multiplier of the joint stage
    weight_decay: float = 0.01  # with Muon, applied to its matrices only
    warmup_steps: int = 100
    decay_share: float = 0.5  # the learning rate decays linearly over this final fraction of the schedule
    precision: Precision = "auto"
    validate_every: int = 500
    validation_pairs: int = 48  # per source

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "learning_rate", "joint_rate", "warmup_steps", "decay_share", "validate_every"):
            require(getattr(self, name) > 0, f"{name} must be positive, got {getattr(self, name)}")


def read_config(path: Path, overrides: tuple[str, ...] = (), _ancestors: tuple[Path, ...] = ()) -> TrainConfig:
    """`extends` names a base recipe, relative to this file. Each of `overrides` is `option=value`."""
    require(path.resolve() not in _ancestors, f"config {path} extends itself")
    try:
        data = tomllib.loads(read_text(path, "config"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"config {path} is not valid TOML: {error}") from error
    parent = data.pop("extends", None)
    config = read_config(path.parent / str(parent), (), (*_ancestors, path.resolve())) if parent else TrainConfig()
    for overrides_table in (data, *map(settings.parse_assignment, overrides)):
        config = settings.update_config(config, overrides_table)
    return config
