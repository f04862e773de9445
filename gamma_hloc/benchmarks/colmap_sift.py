"""COLMAP's own SIFT pipeline, with its default settings."""

from collections.abc import Sequence
from pathlib import Path

import pycolmap

from gamma_hloc.pairs.files import write_pairs
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.sfm.verification import make_verification_options
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.types import Pair


def run_colmap_sift(database_path: Path, image_directory: Path, pairs: Sequence[Pair]) -> None:
    """Extract, match and verify into a new or an existing database."""
    names, verification = get_image_names(pairs), make_verification_options()
    is_exhaustive = len(pairs) == len(names) * (len(names) - 1) // 2
    require(
        is_exhaustive or not any(" " in name for name in names),
        "COLMAP's SIFT cannot match a list of pairs whose names have spaces",
    )
    pycolmap.extract_features(database_path, image_directory, names)
    if is_exhaustive:
        pycolmap.match_exhaustive(database_path, verification_options=verification)
    else:
        write_pairs(pairs_path := database_path.with_name("pairs.txt"), pairs)
        pairing = pycolmap.ImportedPairingOptions(match_list_path=pairs_path)
        pycolmap.match_image_pairs(database_path, pairing_options=pairing, verification_options=verification)
