"""The retrieval index of a set of image files, cached on disk."""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from gamma_hloc.jobs.job import find_mask
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.jobs.progress import ProgressBar
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import load_image
from gamma_hloc.retrieval.asmk import InvertedIndex, Signature, Vocabulary
from gamma_hloc.retrieval.descriptors import QUERY_ROTATIONS, extract_local_descriptors
from gamma_hloc.utils.digests import compute_digest, compute_file_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require
from gamma_hloc.utils.workers import map_in_threads

CACHE_DIRECTORY_NAME = ".gamma-hloc-cache"  # in an output directory; everything in it can be recomputed
_ALGORITHM_VERSION = 1  # increment it whenever the descriptors or their encoding change
_VOCABULARY_IMAGES, _VOCABULARY_DESCRIPTORS = 200, 41_000


@dataclass(frozen=True, eq=False)
class ImageIndex:
    inverted_index: InvertedIndex
    signatures: Sequence[Sequence[Signature]]  # of each image: upright, then rotated if that was requested

    def compute_scores(self, index: int) -> np.ndarray:
        return self.inverted_index.compute_scores(self.signatures[index])


def index_images(
    image_directory: Path,
    names: Sequence[str],
    matcher: Matcher,
    cache_directory: Path,
    *,
    mask_directory: Path | None = None,
    with_rotations: bool = True,
) -> ImageIndex:
    """Fit a vocabulary to the images and encode them, or load what `cache_directory` has of both.

    The vocabulary is kept while at least half of the images belong to the set that it was fitted to. An image that
    cannot be decoded resembles no other; matching reports its error.
    """
    files = [(image_directory / name, find_mask(mask_directory, name)) for name in names]
    digests = [
        compute_digest([compute_file_digest(path) for path in paths if path])
        for paths in tqdm(files, desc="Reading images", unit="image", delay=2)
    ]

    def extract(index: int, rotations: Sequence[int]) -> list[np.ndarray]:
        try:
            image = load_image(*files[index], color=matcher.needs_color)
        except InputError:
            return []
        return [extract_local_descriptors(matcher, image, rotation) for rotation in rotations]

    def fit_vocabulary() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        indices = rng.permutation(len(files))[:_VOCABULARY_IMAGES].tolist()
        results = map_in_threads(partial(extract, rotations=[0]), indices)
        with ProgressBar(results, "Fitting vocabulary", len(indices), unit="image", delay=2) as progress:
            samples = [
                rng.permutation(descriptors)[: _VOCABULARY_DESCRIPTORS // len(indices)].copy()
                for _, views in progress
                for descriptors in views
            ]
        require(any(map(len, samples)), f"no image in {image_directory} can be decoded and has unmasked pixels")
        return [np.array(digests), *Vocabulary.fit(np.concatenate(samples))]

    def encode(vocabulary: Vocabulary, index: int) -> list[np.ndarray]:
        return [array for descriptors in extract(index, rotations) for array in vocabulary.encode(descriptors)]

    rotations = QUERY_ROTATIONS if with_rotations else QUERY_ROTATIONS[:1]
    with _open_cache(cache_directory, matcher, digests) as journal:
        vocabulary = Vocabulary(*journal.get_or_compute("vocabulary", fit_vocabulary)[1:])
        entries = [journal.get(digest) or [] for digest in digests]  # the words and codes of each rotation in turn
        missing = [index for index, entry in enumerate(entries) if len(entry) < 2 * len(rotations)]
        results = map_in_threads(partial(encode, vocabulary), missing)
        cached_count = len(files) - len(missing)
        with ProgressBar(results, "Indexing", len(files), initial=cached_count, unit="image", delay=2) as progress:
            for index, entry in progress:
                entries[index] = entry or list(Signature.empty())
                if entry:
                    journal.put(digests[index], entry)
    signatures = [list(map(Signature, entry[::2], entry[1::2]))[: len(rotations)] for entry in entries]
    return ImageIndex(InvertedIndex(vocabulary, [views[0] for views in signatures]), signatures)


@contextmanager
def _open_cache(cache_directory: Path, matcher: Matcher, digests: Sequence[str]) -> Iterator[Journal]:
    """Lock the cache for the matcher's weights, and clear it if its vocabulary is mostly of other images."""
    directory = cache_directory / f"retrieval-{compute_digest(_ALGORITHM_VERSION, matcher.weights_digest)[:12]}"
    cache_directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(cache_directory / "retrieval.lock"):
            with Journal(directory) as journal:
                stored = journal.get("vocabulary")
            if stored and np.isin(digests, stored[0]).mean() < 0.5:
                shutil.rmtree(directory)
            with Journal(directory) as journal:
                yield journal
    except sqlite3.Error as error:
        raise OSError(f"cannot use the cache {directory}, which is safe to delete: {error}") from error
