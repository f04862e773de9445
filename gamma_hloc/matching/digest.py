"""The digest that identifies a matcher's results in h5 files and journals."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.utils.digests import compute_digest

# Raise this when equal weights and options give other matches, as after changing an option's default, the semantic
# head or the acceptance classifier.
ALGORITHM_VERSION = 2

# These change rounding at most, so a job may move to another directory or machine. The weights are hashed by content.
_IGNORED_FIELDS = "weights", "semantic_model", "precision", "int8", "scan", "batch"
_PREREQUISITES = {
    "max_passes": "search",
    "semantic": "search",
    "keep_rough": "refine",
    "ignore_static_content": "verify",
}


def _find_changed_options(config: Any, default: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each option that differs from its default."""
    for field in dataclasses.fields(config):
        value, default_value = getattr(config, field.name), getattr(default, field.name)
        if dataclasses.is_dataclass(value):
            yield from _find_changed_options(value, default_value, f"{prefix}{field.name}.")
        elif value != default_value:
            yield prefix + field.name, int(value) if isinstance(value, float) and value.is_integer() else value


def compute_settings_digest(config: MatcherConfig, weights_digest: str) -> str:
    """Only options that differ from their defaults count, so adding an option invalidates no stored file."""
    changed = {
        name: value
        for name, value in sorted(_find_changed_options(config, type(config)()))
        if name not in _IGNORED_FIELDS and getattr(config, _PREREQUISITES.get(name, ""), True)
    }
    return compute_digest(weights_digest, changed, ALGORITHM_VERSION)
