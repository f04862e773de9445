"""The network architecture. A weights file stores the configuration that it was trained with."""

from dataclasses import dataclass
from typing import Literal

from gamma_hloc.utils.settings import require

COARSE_STRIDE = 8
FINE_STRIDE = 2


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The defaults are those of the GamMa paper. A new field's default must preserve the previous behavior."""

    trunk: Literal["convnextv2_nano", "resnet18"] = "convnextv2_nano"
    coarse_width: int = 256
    fine_width: int = 64
    position_encoding: bool = True
    # Cell selection: by the Gated Index Network, by a fixed random ranking, or at a uniform stride along the scan.
    selection: Literal["learned", "random", "even"] = "learned"
    keep_fraction: float = 0.5
    scan_reach: float = 4.0  # scan positions by which an offset of 1 moves a cell; 0 is a fixed scan
    mamba: bool = True
    # If nonzero, Mamba runs at this width on putative matches, and the coarse merge runs once per image.
    consensus_width: int = 0
    merge_width: int = 0  # hidden channels of the coarse merge; 0 selects coarse_width
    residual_merge: bool = True  # add the merge's output to its input; initialized to the identity
    cosine: bool = True  # use cosine similarity instead of raw dot products
    coarse_temperature: float = 0.05
    fine_temperature: float = 0.1
    decoder: Literal["deep", "light"] = "deep"
    decode_per_pair: bool = False  # the fine decoder reads the merged map, so it runs again for each pair
    window: int = 5
    mixer_layers: int = 4
    anchored: bool = True  # one end of a match is a detected keypoint; otherwise both ends are refined

    def __post_init__(self) -> None:
        require(0 < self.keep_fraction <= 1, f"keep_fraction must be in (0, 1], got {self.keep_fraction}")
        require(self.window >= 3 and self.window % 2 == 1, f"window must be odd and at least 3, got {self.window}")
        for name in ("coarse_width", "fine_width"):
            width = getattr(self, name)
            require(0 < width <= 2048 and width % 16 == 0, f"{name} must be a multiple of 16 up to 2048, got {width}")
        require(0 <= self.merge_width <= 2048, f"merge_width must be in [0, 2048], got {self.merge_width}")
        require(0 <= self.consensus_width <= 512, f"consensus_width must be in [0, 512], got {self.consensus_width}")
        require(not self.consensus_width or (self.cosine and self.anchored), "consensus needs cosine and anchored")
        require(0 <= self.mixer_layers <= 32, f"mixer_layers must be in [0, 32], got {self.mixer_layers}")
        require(min(self.coarse_temperature, self.fine_temperature) > 0, "temperatures must be positive")
        require(self.decoder == "deep" or self.trunk == "resnet18", "the light decoder needs the resnet18 trunk")
        require(not (self.anchored and self.decode_per_pair), "anchored points need the per-image decoder")


JAMMA_CONFIG = NetworkConfig(
    selection="even",
    keep_fraction=1.0,
    residual_merge=False,
    cosine=False,
    coarse_temperature=0.1,
    decode_per_pair=True,
    anchored=False,
)
