"""Type aliases that several layers share. This module imports nothing heavy."""

from collections.abc import Mapping
from typing import Literal

Pair = tuple[str, str]  # two image names
Graph = Mapping[str, Mapping[str, int]]  # edge weights between image names
Precision = Literal["auto", "float32", "bfloat16", "float16"]
ScanBackend = Literal["auto", "reference", "numba", "triton", "mamba_ssm"]
CoarseRule = Literal["mutual", "union", "reciprocal"]
