"""`hloc.matchers.gamma`. The hook loads this file under that name, since `dynamic_load` requires it."""

from typing import Any, ClassVar

from hloc.utils.base_model import BaseModel
from torch import Tensor

from gamma_hloc.adapters.hloc_dense import parse_model_conf
from gamma_hloc.adapters.kornia import KorniaMatcher


class GamMa(BaseModel):
    """Image 1's points are its repeatable keypoints, and image 0's are refined, as hloc expects."""

    default_conf: ClassVar[dict[str, Any]] = {"conf": "gamma"}
    required_inputs: ClassVar[list[str]] = ["image0", "image1"]

    def _init(self, conf: dict[str, Any]) -> None:
        self.net = KorniaMatcher(parse_model_conf(conf), own_points=1)

    def _forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.net(data)
        outputs["scores"] = outputs.pop("confidence")
        return outputs
