import pickle
from pathlib import PurePosixPath

import numpy as np
import pytest

from gamma_hloc import InputError
from gamma_hloc.io.megadepth import read_scene_info


def write_pickle(path, **arrays):
    path.write_bytes(pickle.dumps(arrays))


@pytest.mark.parametrize("write", [np.savez, write_pickle])
def test_arrays_are_read_and_other_classes_are_rejected(tmp_path, write):
    write(tmp_path / "plain.npz", names=np.array(["a", None], object), poses=np.eye(4))
    np.testing.assert_equal(read_scene_info(tmp_path / "plain.npz"), {"names": ["a", None], "poses": np.eye(4)})
    write(tmp_path / "class.npz", names=np.array([PurePosixPath("a")], object))
    with pytest.raises(InputError, match=r"class\.npz.*PurePosixPath"):
        read_scene_info(tmp_path / "class.npz")
