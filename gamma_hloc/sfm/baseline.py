"""COLMAP's verification and mapping with its default settings, for comparing matchers on equal terms."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap

from gamma_hloc.geometry import coordinates
from gamma_hloc.io import h5
from gamma_hloc.sfm.cameras import create_cameras
from gamma_hloc.sfm.database import replace_database, write_images
from gamma_hloc.sfm.exif import read_image_metadata
from gamma_hloc.sfm.options import CameraMode, MapperKind, MappingOptions
from gamma_hloc.sfm.verification import make_verification_options
from gamma_hloc.sfm.view_graph import ViewGraph
from gamma_hloc.utils.types import Pair


@contextmanager
def create_database(path: Path, image_directory: Path, names: Sequence[str], cameras: CameraMode) -> Iterator[Path]:
    """Yield a temporary database of the images and their cameras, which replaces `path` when the block ends."""
    metadata = {name: read_image_metadata(image_directory / name) for name in names}
    graph = ViewGraph(
        image_ids={name: image_id for image_id, name in enumerate(names, 1)},
        cameras=create_cameras(metadata, MappingOptions(cameras=cameras)),
        keypoints={},
    )
    with replace_database(path) as temporary:
        with pycolmap.Database.open(temporary) as database:
            write_images(database, graph)
        yield temporary


def fill_database(path: Path, features_path: Path, matches_path: Path, pairs: Sequence[Pair]) -> None:
    with h5.open_for_reading(features_path) as features, h5.open_for_reading(matches_path) as matches:
        add_matches(path, partial(h5.read_keypoints, features), ((p, h5.read_matches(matches, p)) for p in pairs))


def add_matches(
    path: Path, read_keypoints: Callable[[str], np.ndarray], matches: Iterable[tuple[Pair, np.ndarray]]
) -> None:
    """Write the keypoints and matches, and verify them."""
    with pycolmap.Database.open(path) as database:
        image_ids = {image.name: image.image_id for image in database.read_all_images()}
        for name, image_id in image_ids.items():
            database.write_keypoints(image_id, coordinates.to_colmap(read_keypoints(name)).astype(np.float32))
        for (name0, name1), indices in matches:
            database.write_matches(image_ids[name0], image_ids[name1], indices.astype(np.uint32))
    pycolmap.geometric_verification(path, two_view_geometry_options=make_verification_options())


def build_model(database_path: Path, image_directory: Path, mapper: MapperKind) -> pycolmap.Reconstruction:
    """Return the largest model, which is empty if none could be built."""
    with tempfile.TemporaryDirectory() as directory:
        if mapper == "global":
            pycolmap.calibrate_view_graph(database_path)
            options = pycolmap.GlobalPipelineOptions(random_seed=0)
            models = pycolmap.global_mapping(database_path, image_directory, directory, options)
        else:
            options = pycolmap.IncrementalPipelineOptions(random_seed=0)
            with pycolmap.Database.open(database_path) as database:
                options.triangulation.ignore_two_view_tracks = database.num_images() > 2
            models = pycolmap.incremental_mapping(database_path, image_directory, directory, options)
    return max(models.values(), key=lambda model: model.num_reg_images(), default=pycolmap.Reconstruction())
