"""Exporting a reconstruction: to a COLMAP database, and to the trainers of radiance fields."""

from functools import partial
from pathlib import Path

import numpy as np

from gamma_hloc.io.export import ExportFormat, export_model
from gamma_hloc.io.files import register_outputs
from gamma_hloc.io.images import read_image_size
from gamma_hloc.io.models import read_model
from gamma_hloc.io.outputs import OutputDirectory, compute_content_digest
from gamma_hloc.jobs.job import Job, find_mask
from gamma_hloc.matching.preprocessing import read_masked_pixels
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm.cameras import create_cameras
from gamma_hloc.sfm.cycles import find_inconsistent_pairs
from gamma_hloc.sfm.database import write_view_graph
from gamma_hloc.sfm.exif import read_image_metadata
from gamma_hloc.sfm.graph_builder import build_view_graph, read_keypoints, read_matches
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.utils.digests import compute_digest


def check_database_export(job: Job, options: MappingOptions) -> None:
    """Raise `InputError` for all that would stop `export_database` after the matching."""
    create_cameras({name: read_image_metadata(job.images / name) for name in get_image_names(job.pairs)}, options)
    register_outputs(job.matches.parent, ["database.db"])


def export_database(job: Job, options: MappingOptions) -> None:
    """Write a finished job's verified matches to `database.db`, beside its files, for COLMAP's own tools."""
    names = get_image_names(job.pairs)
    metadata = {name: read_image_metadata(job.images / name) for name in names}
    with OutputDirectory.lock(job.matches.parent) as outputs, outputs.stage("database", "") as scratch_directory:
        matches = dict(read_matches(job.matches, job.pairs))
        graph = build_view_graph(metadata, read_keypoints(job.features, names), matches, options)
        graph = graph.remove_pairs(find_inconsistent_pairs(graph, job.pairs, scratch_directory))
        write_view_graph(scratch_directory / "database.db", graph, matches.items(), metadata)
        outputs.publish("database.db", scratch_directory / "database.db", "")


def export_reconstruction(job: Job, output_directory: Path, export_format: ExportFormat) -> Path:
    """Export the model `sparse` in `output_directory` to the subdirectory that is named like the format."""
    with OutputDirectory.lock(output_directory) as outputs:
        register_outputs(output_directory, [export_format])
        digest = compute_digest(compute_content_digest(output_directory / "sparse"), outputs.get_input_digest("sparse"))
        if outputs.get_input_digest(export_format) != digest:
            with outputs.stage(export_format, digest) as scratch_directory:
                model, staged_path = read_model(output_directory / "sparse"), scratch_directory / export_format
                export_model(model, job.images, staged_path, export_format, partial(_read_mask, job))
                outputs.publish(export_format, staged_path, digest)
    return output_directory / export_format


def _read_mask(job: Job, name: str) -> np.ndarray | None:
    path = find_mask(job.masks, name)
    return None if path is None else ~read_masked_pixels(path, read_image_size(path))
