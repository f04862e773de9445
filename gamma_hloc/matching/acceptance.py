"""The acceptance classifier: the probability that the matches of a hypothesis or a trial are correct."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

ModelName = Literal["hypothesis", "semantic_hypothesis", "trial", "semantic_trial"]
ACCEPTANCE_PATH = Path(__file__).parent.parent / "weights" / "acceptance.json"


@cache
def _load_models() -> dict[ModelName, dict[str, float]]:
    return json.loads(ACCEPTANCE_PATH.read_text())


def predict_probability(model: ModelName, statistics: Mapping[str, float]) -> float:
    """Logistic regression. A model maps the names of statistics, and "bias", to their weights."""
    logit = sum(
        weight * (1.0 if name == "bias" else statistics[name]) for name, weight in _load_models()[model].items()
    )
    return float(1 / (1 + np.exp(-np.clip(logit, -30, 30))))
