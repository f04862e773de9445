import dataclasses

from gamma_hloc.confs import MatcherConfig
from gamma_hloc.matching import digest


@dataclasses.dataclass(frozen=True)
class NestedOptions:
    radius: float = 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExtendedConfig(MatcherConfig):
    added: int = 1
    nested: NestedOptions = dataclasses.field(default_factory=NestedOptions)


def compute(config_type=MatcherConfig, weights_digest="a", **options):
    return digest.compute_settings_digest(config_type(**options), weights_digest)


def test_added_field_counts_only_when_changed():
    assert compute(ExtendedConfig) == compute()
    assert len({compute(), compute(ExtendedConfig, added=2), compute(ExtendedConfig, nested=NestedOptions(3.0))}) == 3


def test_options_without_effect_do_not_count():
    assert compute(weights="moved.safetensors", batch=2, scan="reference", precision="float32") == compute()
    assert compute(refine=False, keep_rough=7) == compute(refine=False)
    assert compute(coarse_share=1, max_error=2, coarse_threshold=0) == compute(coarse_share=1.0, max_error=2.0)


def test_weights_and_options_count():
    changes = [{"size": 640}, {"refine": False}, {"keep_rough": 7}, {"ignore_static_content": False}, {"max_error": 2}]
    digests = [compute(), compute(weights_digest="b"), *(compute(**change) for change in changes)]
    assert len(set(digests)) == len(digests)


def test_the_algorithm_version_counts(monkeypatch):
    current = compute()
    monkeypatch.setattr(digest, "ALGORITHM_VERSION", digest.ALGORITHM_VERSION + 1)
    assert compute() != current
