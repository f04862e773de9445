"""A job's dense matches, points and images, from the journal, the old match file and the image files."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import h5py
import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.io import h5
from gamma_hloc.jobs.images import ImageLoader
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.jobs.plan import Plan
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import PreprocessedImage, compute_working_size
from gamma_hloc.matching.refinement import AlignedMatches, align_matches
from gamma_hloc.matching.views import compute_input_size
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.types import Pair

# A patch has more samples in a larger image. In a small one it would straddle depth edges, and bias the poses.
_PIXEL_SCALES, _PATCH_SIDES = (1.25, 1.9), (12, 24)


class ImagePrefetcher:
    """An LRU cache of a job's images, which decodes them in background threads. One thread may use it."""

    def __init__(self, loader: ImageLoader, cache_bytes: int, thread_count: int) -> None:
        self._loader, self._cache_bytes, self._thread_count = loader, cache_bytes, thread_count
        self._executor = ThreadPoolExecutor(thread_count)
        self._images: OrderedDict[str, Future[PreprocessedImage]] = OrderedDict()
        self._cached_bytes = 0
        self._image_bytes = {  # the pyramid, and the mask if any
            name: int(np.prod(compute_working_size(file.size)) * (4 / 3 + bool(file.mask or name in loader.templates)))
            for name, file in loader.files.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def get_image(self, name: str) -> PreprocessedImage:
        return self._request_image(name).result()

    def prefetch(self, names: Sequence[str]) -> None:
        """Start to load the first of `names` that fit in half of the cache. A single core gains nothing from it."""
        total_bytes = 0
        for name in dict.fromkeys(names) if self._thread_count > 1 else ():
            total_bytes += self._image_bytes[name]
            if total_bytes > self._cache_bytes / 2:
                return
            self._request_image(name)

    def _request_image(self, name: str) -> Future[PreprocessedImage]:
        if name not in self._images:
            self._images[name] = self._executor.submit(self._loader.load, name)
            self._cached_bytes += self._image_bytes[name]
        self._images.move_to_end(name)
        while self._cached_bytes > self._cache_bytes and len(self._images) > 2:
            self._cached_bytes -= self._image_bytes[self._images.popitem(last=False)[0]]
        return self._images[name]


class JobMatchProvider:
    def __init__(
        self,
        matcher: Matcher,
        plan: Plan,
        loader: ImageLoader,
        journal: Journal,
        old_matches: h5py.File,
        images: ImagePrefetcher,
    ) -> None:
        self.loader, self.images, self.journal = loader, images, journal
        self._matcher, self._plan, self._old_matches = matcher, plan, old_matches
        self._pixel_scales = {
            name: file.size.width / compute_input_size(file.size, matcher.config.size).width
            for name, file in plan.files.items()
        }

    def close_old_matches(self) -> None:
        self._old_matches.close()

    def make_pair_key(self, pair: Pair) -> str:
        return self.loader.make_key(self._plan.input_digests[pair], pair)

    def _make_points_key(self, name: str) -> str:
        return self.loader.make_key(
            compute_digest("points", self._matcher.digest, self._plan.files[name].input_digest), [name]
        )

    def save_matches(self, pair: Pair, serialized_matches: list[np.ndarray]) -> None:
        self.journal.put(self.make_pair_key(pair), serialized_matches)

    def save_points(self, name: str, points: np.ndarray) -> None:
        self.journal.get_or_compute(self._make_points_key(name), lambda: [points])

    def count_matches(self, pair: Pair) -> int | None:
        """Return the number of dense matches, or None for a pair that has not been matched."""
        if pair in self._plan.stored:
            return h5.count_dense_matches(self._old_matches, self._plan.stored[pair])
        return self.journal.get_length(self.make_pair_key(pair))

    def get_dense_matches(self, pair: Pair) -> Matches:
        """Return the matches from the image whose name sorts first."""
        pair = pair if pair in self._plan.input_digests or pair in self._plan.stored else pair[::-1]
        if pair in self._plan.stored:
            return h5.read_dense_matches(self._old_matches, self._plan.stored[pair])
        return h5.deserialize_matches(self.journal.get(self.make_pair_key(pair)) or [])

    def get_matches(self, name0: str, name1: str) -> Matches:
        return h5.orient_matches((name0, name1), self.get_dense_matches((name0, name1)))

    def get_points(self, name: str) -> np.ndarray:
        def compute_points() -> list[np.ndarray]:
            return [
                self._matcher.extract_features(self.loader.load(name, color=self._matcher.needs_color)).stored_points
            ]

        return self.journal.get_or_compute(self._make_points_key(name), compute_points)[0]

    def get_pixel_scale(self, name: str) -> float:
        return self._pixel_scales[name]

    def align(self, name0: str, name1: str, initial: Matches, spacing: np.ndarray) -> AlignedMatches:
        image0, image1 = self.images.get_image(name0), self.images.get_image(name1)
        side = 4 * round(float(np.interp(self.get_pixel_scale(name0), _PIXEL_SCALES, _PATCH_SIDES)) / 4)
        if np.array_equal(image0.to_stored, np.eye(3)) and np.array_equal(image1.to_stored, np.eye(3)):
            return align_matches(initial, image0, image1, spacing, side)
        initial = initial.transform(np.linalg.inv(image0.to_stored), np.linalg.inv(image1.to_stored))
        aligned = align_matches(initial, image0, image1, spacing / np.sqrt(abs(np.linalg.det(image0.to_stored))), side)
        return aligned._replace(matches=aligned.matches.transform(image0.to_stored, image1.to_stored))
