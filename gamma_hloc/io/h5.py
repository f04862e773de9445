"""hloc's feature and match files. docs/files.md describes the datasets and attributes that gamma-hloc adds."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

FORMAT_VERSION = 1
_HEADER = "gamma_hloc"
_TRACK_DATASETS = "track_ids", "track_errors", "track_spacings", "track_aliases"


class Record(NamedTuple):
    """The attribute of a pair that gamma-hloc wrote, stored as a JSON list. Models' digests include its repr."""

    name0: str
    name1: str
    source: str  # digest of the settings, the weights and both images
    keypoints: str  # the digests of the two images' keypoints that `matches0` indexes, concatenated
    max_kps: int | None

    @property
    def pair(self) -> Pair:
        return self.name0, self.name1


def get_group_name(names: Sequence[str]) -> str:
    return "/".join(name.replace("/", "-") for name in names)


def _describe_open_error(path: Path, error: OSError) -> str:
    # The first is a file lock on POSIX; HDF5 has no error number for one on Windows, or for a SWMR writer.
    if isinstance(error, BlockingIOError) or any(text in str(error) for text in ("to lock file", "open for write")):
        return f"{path} is locked by another program that has it open for writing; close it there and run again"
    if isinstance(error, PermissionError):
        return f"cannot read {path}: permission denied"
    return f"cannot read {path} as an HDF5 file; move it away or choose another output ({error})"


@contextmanager
def open_for_reading(path: Path) -> Iterator[h5py.File]:
    """A file that does not exist reads as an empty one."""
    try:
        file = h5py.File(path, "r") if path.exists() else h5py.File.in_memory()
    except OSError as error:
        raise InputError(_describe_open_error(path, error)) from error
    with file:
        if (version := read_header(file).get("format_version", 0)) > FORMAT_VERSION:
            raise InputError(f"{path} has format_version {version}, so it was written by a newer gamma-hloc")
        yield file


@contextmanager
def open_for_writing(path: Path, metadata: Mapping[str, Any], *, copy_of: Path | None = None) -> Iterator[h5py.File]:
    """Create `path` with the header `metadata`, and with the content of the file `copy_of` if that exists."""
    is_copy = bool(copy_of and copy_of.exists() and shutil.copy(copy_of, path))
    # Through a Python file, a full disk is an ordinary OSError; HDF5's own driver can crash on closing.
    with path.open("rb+" if is_copy else "wb+") as stream, h5py.File(stream, "r+" if is_copy else "w") as file:
        file.attrs[_HEADER] = json.dumps({"format_version": FORMAT_VERSION, **metadata}, sort_keys=True)
        yield file


def read_header(file: h5py.File) -> dict[str, Any]:
    return json.loads(file.attrs.get(_HEADER, "{}"))


def _replace_group(file: h5py.File, name: str) -> h5py.Group:
    if name in file:
        del file[name]
    return file.create_group(name)


def read_keypoints(file: h5py.File, name: str) -> np.ndarray:
    """Return (K, 2) coordinates; K is 0 for an image that is not in the file."""
    dataset = file.get(f"{name}/keypoints")
    return np.asarray(dataset[:, :2] if dataset is not None and dataset.size else np.zeros((0, 2)), np.float32)


def read_tracks(file: h5py.File, name: str) -> list[np.ndarray] | None:
    """Return the `tracks` that `write_keypoints` stored, if any."""
    return [file[name][key][()] for key in _TRACK_DATASETS] if f"{name}/{_TRACK_DATASETS[0]}" in file else None


def read_image_digest(file: h5py.File, name: str) -> str | None:
    return file[name].attrs.get("source") if name in file else None


def list_own_images(group: h5py.Group) -> list[str]:
    """Return the names of the images whose keypoints gamma-hloc wrote."""
    children = [child for child in group.values() if isinstance(child, h5py.Group)]
    return [
        name for child in children for name in ([child.name[1:]] if "source" in child.attrs else list_own_images(child))
    ]


def write_keypoints(
    file: h5py.File,
    name: str,
    xy: np.ndarray,
    scores: np.ndarray,
    image_digest: str = "",
    tracks: Sequence[np.ndarray] = (),
) -> None:
    """`tracks` holds the keypoints' track IDs, errors, patch spacings and aliases, or nothing."""
    group = _replace_group(file, name)
    group["keypoints"], group["scores"] = xy.astype(np.float32), scores.astype(np.float32)
    group["score"] = group["scores"]  # hloc's dense path writes one name and reads the other
    group.attrs["source"] = image_digest
    for key, values in zip(_TRACK_DATASETS, tracks, strict=False):
        group[key] = values


def delete_group(file: h5py.File, name: str) -> None:
    """Delete the group if it exists, and the parent groups that this leaves empty."""
    file.pop(name, None)
    parent = name.rpartition("/")[0]
    if parent and parent in file and not len(file[parent]):
        delete_group(file, parent)


def read_records(file: h5py.File) -> tuple[dict[str, Record], bool]:
    """Return the records by group name, and whether the file holds anything else."""
    records, has_foreign_data = {}, False
    for first, children in file.items():
        for second, group in children.items() if isinstance(children, h5py.Group) else [("", children)]:
            if _HEADER in group.attrs:
                records[f"{first}/{second}"] = Record(*json.loads(group.attrs[_HEADER]))
            else:
                has_foreign_data = True
    return records, has_foreign_data


def serialize_matches(matches: Matches) -> list[np.ndarray]:
    """Return the stored form. Later stages read only this form, so that a resumed job equals an uninterrupted one."""
    return [matches.to_table()[:, :5].copy(), matches.affine.clip(-1e4, 1e4).astype(np.float16)]


def deserialize_matches(arrays: list[np.ndarray]) -> Matches:
    table, affine = arrays
    return Matches(table[:, :2], table[:, 2:4], table[:, 4], affine.astype(np.float32))


def orient_matches(pair: Pair, matches: Matches) -> Matches:
    """Convert between the direction of `pair` and that of dense matches, from the image whose name sorts first."""
    return matches if pair[0] < pair[1] else matches.swap_images()


def _get_dense_keys(pair: Pair) -> tuple[str, str]:
    """Return the names of the datasets that hold `xy0` and `xy1` of the pair's dense matches."""
    return ("keypoints0", "keypoints1") if pair[0] < pair[1] else ("keypoints1", "keypoints0")


def count_dense_matches(file: h5py.File, pair: Pair) -> int:
    return len(file[get_group_name(pair)]["scores"])


def read_match_counts(path: Path) -> dict[Pair, int]:
    """Return the number of dense matches of every pair that gamma-hloc wrote, in its stored direction."""
    with open_for_reading(path) as file:
        return {record.pair: count_dense_matches(file, record.pair) for record in read_records(file)[0].values()}


def read_dense_matches(file: h5py.File, pair: Pair) -> Matches:
    """Return the unquantized matches, from the image whose name sorts first."""
    group = file[get_group_name(pair)]
    table = np.column_stack([group[key][()] for key in (*_get_dense_keys(pair), "scores")])
    return deserialize_matches([table, group["affine"][()]])


def write_pair(file: h5py.File, record: Record, dense: Matches, matches0: np.ndarray, scores0: np.ndarray) -> None:
    """`dense` runs from the image whose name sorts first."""
    file.pop(get_group_name(record.pair[::-1]), None)
    group = _replace_group(file, get_group_name(record.pair))
    key0, key1 = _get_dense_keys(record.pair)
    group[key0], group[key1] = dense.xy0, dense.xy1
    group["scores"], group["affine"] = dense.confidence, dense.affine.astype(np.float16)
    _write_assignment(group, record, matches0, scores0)


def read_assignment(file: h5py.File, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    group = file[get_group_name(pair)]
    return group["matches0"][()], group["matching_scores0"][()]


def replace_assignment(file: h5py.File, record: Record, matches0: np.ndarray, scores0: np.ndarray) -> None:
    """Replace the record, `matches0` and `matching_scores0` of a stored pair."""
    group = file[get_group_name(record.pair)]
    del group["matches0"], group["matching_scores0"]
    _write_assignment(group, record, matches0, scores0)


def _write_assignment(group: h5py.Group, record: Record, matches0: np.ndarray, scores0: np.ndarray) -> None:
    is_sparse = np.count_nonzero(matches0 >= 0) * 8 < len(matches0)
    options = {"compression": 1, "chunks": matches0.shape} if is_sparse else {}
    for key, values in (("matches0", matches0), ("matching_scores0", scores0)):
        group.create_dataset(key, data=values, **options)
    group.attrs[_HEADER] = json.dumps(record)


def read_matches(file: h5py.File, pair: Pair) -> np.ndarray:
    """Return (M, 2) keypoint indices in the direction of `pair`, whichever direction the file holds."""
    if get_group_name(pair) not in file and get_group_name(pair[::-1]) in file:
        return read_matches(file, pair[::-1])[:, ::-1]
    matches0 = file[get_group_name(pair)]["matches0"][()]
    index = np.flatnonzero(matches0 >= 0)
    return np.column_stack([index, matches0[index]])
