"""Reading and writing COLMAP databases."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pycolmap

from gamma_hloc.io.files import write_atomically
from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.view_graph import ViewGraph
from gamma_hloc.utils.types import Pair


@contextmanager
def open_new_database(path: Path) -> Iterator[pycolmap.Database]:
    """Yield an empty database that replaces `path` when the block ends. A failed write raises `OSError`."""
    with replace_database(path) as temporary, pycolmap.Database.open(temporary) as database:
        yield database


@contextmanager
def replace_database(path: Path) -> Iterator[Path]:
    """Yield the temporary path of a database, which must be closed when the block ends."""
    with write_atomically(path) as temporary:
        _remove_write_ahead_log(temporary)
        try:
            yield temporary
            # SQLite keeps the log if closing could not merge it into the database, and reports no error.
            if temporary.with_name(f"{temporary.name}-wal").exists():
                raise OSError(f"cannot write {path}: the disk may be full")
        except RuntimeError as error:
            if "SQLite" not in str(error) and "database factory" not in str(error):
                raise
            raise OSError(f"cannot write {path}: the disk may be full ({str(error).strip()})") from error
        finally:
            _remove_write_ahead_log(temporary)
        _remove_write_ahead_log(path)


def _remove_write_ahead_log(path: Path) -> None:
    for suffix in ("-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def write_images(database: pycolmap.Database, graph: ViewGraph) -> None:
    """Write each camera with a trivial rig of the same id, and each image with a trivial frame of the same id."""
    for name, image_id in graph.image_ids.items():
        camera = graph.cameras[name]
        if not database.exists_camera(camera.camera_id):
            rig = pycolmap.Rig(rig_id=camera.camera_id)
            rig.add_ref_sensor(camera.sensor_id)
            database.write_camera(camera, use_camera_id=True)
            database.write_rig(rig, use_rig_id=True)
        image = pycolmap.Image(name=name, camera_id=camera.camera_id, image_id=image_id)
        frame = pycolmap.Frame(frame_id=image_id, rig_id=camera.camera_id)
        frame.add_data_id(image.data_id)
        database.write_frame(frame, use_frame_id=True)
        image.frame_id = image_id
        database.write_image(image, use_image_id=True)


def _write_pose_priors(database: pycolmap.Database, metadata: Mapping[str, ImageMetadata]) -> None:
    for image in database.read_all_images():
        if (gps := metadata[image.name].gps) and gps.altitude is not None:
            system = pycolmap.PosePriorCoordinateSystem.WGS84
            prior = pycolmap.PosePrior(corr_data_id=image.data_id, position=np.array(gps), coordinate_system=system)
            database.write_pose_prior(prior)


def _write_graph(database: pycolmap.Database, graph: ViewGraph) -> None:
    write_images(database, graph)
    for name, image_id in graph.image_ids.items():
        database.write_keypoints(image_id, graph.keypoints[name].astype(np.float32))
    for (name0, name1), matches in graph.inliers.items():
        geometry = copy.copy(graph.geometries[name0, name1])
        geometry.inlier_matches = matches
        database.write_two_view_geometry(graph.image_ids[name0], graph.image_ids[name1], geometry)


def write_view_graph(
    path: Path,
    graph: ViewGraph,
    matches: Iterable[tuple[Pair, np.ndarray]] = (),
    metadata: Mapping[str, ImageMetadata] | None = None,
) -> None:
    """Write a database of `graph`, with the unverified `matches` and the GPS positions in `metadata`."""
    with open_new_database(path) as database:
        _write_graph(database, graph)
        for (name0, name1), indices in matches:
            database.write_matches(graph.image_ids[name0], graph.image_ids[name1], indices.astype(np.uint32))
        if metadata:
            _write_pose_priors(database, metadata)


def read_view_graph(path: Path) -> ViewGraph:
    """Read a database. In each pair, the image with the lower id comes first."""
    with pycolmap.Database.open(path) as database:
        images = database.read_all_images()
        names = {image.image_id: image.name for image in images}
        geometries, inliers = {}, {}
        for pair_id, geometry in zip(*database.read_two_view_geometries(), strict=True):
            image_id0, image_id1 = pycolmap.pair_id_to_image_pair(pair_id)
            pair = names[image_id0], names[image_id1]
            geometries[pair], inliers[pair] = geometry, geometry.inlier_matches
            geometry.inlier_matches = np.zeros((0, 2), np.uint32)
        return ViewGraph(
            image_ids={image.name: image.image_id for image in images},
            cameras={image.name: database.read_camera(image.camera_id) for image in images},
            keypoints={image.name: database.read_keypoints(image.image_id).reshape(-1, 2) for image in images},
            geometries=geometries,
            inliers=inliers,
        )


def create_database_cache(graph: ViewGraph) -> pycolmap.DatabaseCache:
    """Return the mapper's input for `graph`, without a file."""
    with pycolmap.Database.open(":memory:") as database:
        _write_graph(database, graph)
        return pycolmap.DatabaseCache.create(database, pycolmap.DatabaseCacheOptions(load_all_images=True))
