"""The match graph of a COLMAP database."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pycolmap

from gamma_hloc.utils.types import Pair


def read_inlier_counts(database_path: Path) -> dict[Pair, int]:
    """Return the number of inliers of each verified pair. Unlike `pycolmap.Database`, this never writes to the file."""
    with closing(sqlite3.connect(f"{database_path.resolve().as_uri()}?immutable=1", uri=True)) as database:
        names = dict(database.execute("SELECT image_id, name FROM images"))
        rows = database.execute("SELECT pair_id, rows FROM two_view_geometries WHERE rows > 0").fetchall()
    counts = {pycolmap.pair_id_to_image_pair(pair_id): count for pair_id, count in rows}
    return {(names[id0], names[id1]): count for (id0, id1), count in counts.items()}
