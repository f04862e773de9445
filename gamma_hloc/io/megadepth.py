"""LoFTR's MegaDepth scene index files."""

import pickle
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from gamma_hloc.utils.errors import InputError


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in ("ndarray", "dtype", "_reconstruct", "scalar", "_frombuffer"):
            raise pickle.UnpicklingError(f"it references {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


@lru_cache(maxsize=512)
def read_scene_info(path: Path) -> dict[str, Any]:
    """Read a pickle, or an npz archive with pickled arrays. Only NumPy arrays and plain data are unpickled."""
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as stream:
                return _ArrayUnpickler(stream).load()
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as file:
                    np.lib.format.read_magic(file)
                    is_pickled = np.lib.format.read_array_header_1_0(file)[2].hasobject
                    arrays[name.removesuffix(".npy")] = (
                        _ArrayUnpickler(file).load() if is_pickled else np.load(archive.open(name))
                    )
        return arrays
    except (pickle.UnpicklingError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the scene index {path}: {error}") from error
