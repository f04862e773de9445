"""Adds the GamMa confs to `hloc.match_dense` and routes them to our job driver. Other confs are unaffected."""

import functools
import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gamma_hloc.confs import CONFS, MatcherConfig, get_conf
from gamma_hloc.utils import settings
from gamma_hloc.utils.errors import InputError

logger = logging.getLogger(__name__)
MODEL_NAME = "gamma"
_CONF_KEYS = "output", "model", "preprocessing", "max_error", "cell_size", "masks", "allow_missing_masks"
_PREPROCESSING_KEYS = "grayscale", "resize_max", "dfactor", "cache_images"


def make_hloc_conf(name: str) -> dict[str, Any]:
    """`cell_size`, `grayscale` and `dfactor` are for code that runs hloc's own matching loop on our model."""
    config = CONFS[name]
    return {
        "output": f"matches-{name}",
        "model": {"name": MODEL_NAME, "conf": name},
        "preprocessing": {"grayscale": name != "jamma", "resize_max": config.size, "dfactor": 8},
        "max_error": config.max_error,
        "cell_size": 8,
    }


def parse_model_conf(model: Mapping[str, Any]) -> MatcherConfig:
    options = {key: value for key, value in model.items() if key not in ("name", "conf")}
    return settings.update_config(get_conf(model.get("conf", "gamma")), options)


def parse_hloc_conf(conf: Mapping[str, Any]) -> MatcherConfig:
    preprocessing = conf.get("preprocessing", {})
    for section, known_keys in ((conf, _CONF_KEYS), (preprocessing, _PREPROCESSING_KEYS)):
        for key in section.keys() - set(known_keys):
            raise settings.make_unknown_name_error("option", key, known_keys)
    options = {"size": preprocessing.get("resize_max"), "max_error": conf.get("max_error")}
    return parse_model_conf({key: value for key, value in options.items() if value is not None} | dict(conf["model"]))


def _match_and_assign(
    conf: Mapping[str, Any],
    pairs_path: Path | str,
    image_dir: Path | str,
    match_path: Path | str,
    feature_path_q: Path | str,
    feature_paths_refs: list[Path] | None,
    max_kps: int | None,
    overwrite: bool,
) -> None:
    """The replacement for hloc's function of this name, with the same parameters."""
    from gamma_hloc.jobs.driver import run_job
    from gamma_hloc.jobs.job import Job
    from gamma_hloc.matching.matcher import Matcher
    from gamma_hloc.pairs.files import format_pairs, read_pairs, write_pairs
    from gamma_hloc.pairs.generation import get_image_names

    config, pairs_path = parse_hloc_conf(conf), Path(pairs_path)
    pairs = read_pairs(pairs_path, Path(image_dir))
    for name in (name for name in get_image_names(pairs) if len(name.split()) > 1):
        raise InputError(
            f"hloc's later stages cannot read the name {name!r}, which has a space; "
            "rename it, or use gamma-hloc reconstruct"
        )
    job = Job(
        images=Path(image_dir),
        pairs=pairs,
        features=Path(feature_path_q),
        matches=Path(match_path),
        references=[Path(path) for path in feature_paths_refs or ()],
        max_kps=max_kps,
        overwrite=overwrite,
        masks=Path(conf["masks"]) if conf.get("masks") else None,
        allow_missing_masks=conf.get("allow_missing_masks", False),
    )
    run_job(job, Matcher(config))
    normalized_lines = set(format_pairs(pairs + [pair[::-1] for pair in pairs]).splitlines())
    if not normalized_lines.issuperset(pairs_path.read_text("utf-8").splitlines()):
        write_pairs(normalized_path := job.matches.with_suffix(".pairs.txt"), pairs)
        logger.warning("hloc's later stages would misread %s. Give them this copy: %s", pairs_path, normalized_path)


def _bind_gamma_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The call's arguments by name, or None if its conf is for another matcher."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments if bound.arguments["conf"].get("model", {}).get("name") == MODEL_NAME else None


def patch_match_dense(namespace: dict[str, Any]) -> None:
    """Patch the globals of `hloc.match_dense`. Raises, with nothing changed, if hloc's interface differs."""
    confs, hloc_main, hloc_driver = namespace["confs"], namespace["main"], namespace["match_and_assign"]
    if list(inspect.signature(hloc_driver).parameters) != list(inspect.signature(_match_and_assign).parameters):
        raise TypeError("match_and_assign has unexpected parameters")
    is_command_line = namespace["__name__"] == "__main__"
    default_output = confs["loftr"]["output"]

    @functools.wraps(hloc_driver)
    def match_and_assign(*args: Any, **kwargs: Any) -> Any:
        arguments = _bind_gamma_arguments(hloc_driver, args, kwargs)
        return hloc_driver(*args, **kwargs) if arguments is None else _match_and_assign(**arguments)

    @functools.wraps(hloc_main)
    def main(*args: Any, **kwargs: Any) -> Any:
        if (arguments := _bind_gamma_arguments(hloc_main, args, kwargs)) is None:
            return hloc_main(*args, **kwargs)
        for name, value in arguments.items():  # hloc uses a `features` string as a file name prefix
            if isinstance(value, str) and (name != "features" or value.endswith(".h5")):
                arguments[name] = Path(value)
        has_default_matches = arguments["matches"] in (None, Path(default_output))
        if isinstance(arguments["features"], Path) and arguments["export_dir"] and has_default_matches:
            file_name = f"{arguments['conf']['output']}_{arguments['pairs'].stem}.h5"
            arguments["matches"] = arguments["export_dir"] / file_name
        if not is_command_line:
            return hloc_main(**arguments)
        from gamma_hloc.utils.process import run_command

        # hloc's command line defaults to LoFTR's file names for every conf.
        defaults = {"matches": Path(default_output), "features": f"feats_{default_output}"}
        arguments |= {name: None for name, default in defaults.items() if arguments[name] == default}
        raise SystemExit(run_command(lambda: hloc_main(**arguments)))

    confs.update({name: make_hloc_conf(name) for name in CONFS if name not in confs})
    namespace.update(main=main, match_and_assign=match_and_assign)
