"""Reconstructs with each matcher in a separate process, and collects the statistics."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pycolmap

from gamma_hloc.benchmarks.colmap_sift import run_colmap_sift
from gamma_hloc.benchmarks.comparison import baselines
from gamma_hloc.confs import CONFS
from gamma_hloc.evaluation.baselines import BASELINES
from gamma_hloc.io.files import register_outputs, write_json
from gamma_hloc.io.models import get_poses, read_model, save_model
from gamma_hloc.jobs.job import Job, inspect_images
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm.baseline import build_model, create_database, fill_database
from gamma_hloc.sfm.options import CameraMode, MapperKind
from gamma_hloc.sfm.statistics import compute_model_statistics, compute_pose_statistics
from gamma_hloc.utils import settings
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.isolated import run_isolated
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    images: Path
    pairs: Sequence[Pair]
    output: Path
    mapper: MapperKind
    cameras: CameraMode
    device: str
    overrides: Mapping[str, Any]  # of `MatcherConfig` fields

    def make_job(self, conf: str) -> Job:
        directory = self.output / conf
        return Job(
            images=self.images, pairs=self.pairs, features=directory / "features.h5", matches=directory / "matches.h5"
        )


def _reconstruct_with(options: ComparisonOptions, conf: str) -> dict[str, Any]:
    directory, names = options.output / conf, get_image_names(options.pairs)
    with create_database(directory / "database.db", options.images, names, options.cameras) as database:
        if conf == "sift":
            run_colmap_sift(database, options.images, options.pairs)
        elif conf == "orb":
            baselines.run_opencv_orb(database, options.images, options.pairs)
        elif conf == "loftr":
            baselines.run_kornia_loftr(database, options.images, options.pairs, options.device)
        else:
            from gamma_hloc.jobs.driver import run_job  # torch must not count towards the others' time and memory
            from gamma_hloc.matching.matcher import Matcher

            run_job(job := options.make_job(conf), Matcher(conf, device=options.device, **options.overrides))
            fill_database(database, job.features, job.matches, job.pairs)
    model = build_model(directory / "database.db", options.images, options.mapper)
    save_model(model, directory / "sparse")
    with pycolmap.Database.open(directory / "database.db") as connection:
        return compute_model_statistics(model, len(names)) | {
            "inlier_ratio": connection.num_inlier_matches() / max(connection.num_matches(), 1)
        }


def compare(
    options: ComparisonOptions, confs: Sequence[str], true_model_path: Path | None
) -> dict[str, dict[str, Any]]:
    """Write `comparison.json` and a directory per conf. The row of a conf that cannot run has only an `error`."""
    for conf in set(confs) - {*CONFS, *BASELINES}:
        raise settings.make_unknown_name_error("conf", conf, (*CONFS, *BASELINES))
    names = get_image_names(options.pairs)
    inspect_images(options.make_job(confs[0]), names)
    true_poses = (
        {name: pose for name, pose in get_poses(read_model(true_model_path)).items() if name in names}
        if true_model_path
        else {}
    )
    settings.require(
        true_model_path is None or len(true_poses) > 1,
        f"the model {true_model_path} has poses for fewer than two of the images",
    )
    register_outputs(options.output, [*confs, "comparison.json", "comparison.html"])
    rows: dict[str, dict[str, Any]] = {}
    for conf in dict.fromkeys(confs):
        logger.info("Reconstructing with %s", conf)
        for name in ("features.h5", "matches.h5"):  # reusing earlier matches would distort the time
            (options.output / conf / name).unlink(missing_ok=True)
        shutil.rmtree(options.make_job(conf).journal_directory, ignore_errors=True)
        try:
            row, seconds, peak_mb = run_isolated(_reconstruct_with, options, conf)
        except InputError as error:
            logger.warning("%s did not run: %s", conf, error)
            rows[conf] = {"error": str(error)}
            continue
        if true_model_path:
            row |= compute_pose_statistics(pycolmap.Reconstruction(options.output / conf / "sparse"), true_poses)
        rows[conf] = row | {"seconds": seconds, "peak_mb": peak_mb}
    write_json(options.output / "comparison.json", rows)
    settings.require(
        any("error" not in row for row in rows.values()), f"no conf could run: {rows[confs[0]].get('error')}"
    )
    return rows
