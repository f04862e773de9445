"""Label files: the verified matches of one scene, as `names`, `pairs`, `counts` and `matches` in an npz archive."""

from typing import IO, NamedTuple

import numpy as np

from gamma_hloc.geometry import coordinates

LABEL_UNITS = 2**16  # coordinates are stored as uint16 fractions of the image size


class SceneLabels(NamedTuple):
    names: np.ndarray  # (I,) image names
    pairs: np.ndarray  # (P, 2) indices into `names`
    matches: list[np.ndarray]  # for each pair, uint16 (M, 4): x0, y0, x1, y1


def encode_coordinates(unit_xy: np.ndarray) -> np.ndarray:
    """Quantize coordinates in an image of `UNIT_SIZE`."""
    return (coordinates.to_colmap(unit_xy) * LABEL_UNITS).round().clip(0, LABEL_UNITS - 1).astype(np.uint16)


def decode_coordinates(stored_xy: np.ndarray) -> np.ndarray:
    return coordinates.from_colmap(stored_xy / np.float32(LABEL_UNITS))


def read_labels(file: IO[bytes]) -> SceneLabels:
    arrays = np.load(file)
    return SceneLabels(arrays["names"], arrays["pairs"], np.split(arrays["matches"], arrays["counts"].cumsum()[:-1]))


def write_labels(file: IO[bytes], labels: SceneLabels) -> None:
    counts, matches = [len(table) for table in labels.matches], np.concatenate(labels.matches)
    np.savez_compressed(file, names=labels.names, pairs=labels.pairs, counts=counts, matches=matches)
