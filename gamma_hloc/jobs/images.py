"""Loading a job's images with their masks, including the static content that a camera's images share."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import cv2
import numpy as np

from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import open_image
from gamma_hloc.jobs.job import ImageFile
from gamma_hloc.jobs.journal import Journal
from gamma_hloc.matching import static_content
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import MIN_SIDE, PreprocessedImage, load_image
from gamma_hloc.utils.digests import compute_digest
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import Pair

logger = logging.getLogger(__name__)
_MIN_GROUP_SIZE = 3
_SCREENING_SAMPLE_SIZE, _SAMPLE_SIZE = 4, 16
_MIN_STATIC_AREA = 0.001  # of the image
_PROBES_PER_KIND, _MIN_MOVING_PROBES = 3, 2


@dataclass(frozen=True)
class Template:
    gradients: np.ndarray  # see `static_content.make_template`
    digest: str  # of the images that it was computed from


@dataclass(frozen=True)
class ImageLoader:
    files: Mapping[str, ImageFile]
    templates: Mapping[str, Template]  # by image name, for the images of cameras with static content

    def load(self, name: str, *, color: bool = False) -> PreprocessedImage:
        image = load_image(self.files[name].path, self.files[name].mask, color=color)
        return static_content.mask_template(image, self.templates[name].gradients) if name in self.templates else image

    def make_key(self, digest: str, names: Iterable[str]) -> str:
        """Return the journal key of a result that depends on `digest` and on the templates of the images `names`."""
        templates = [self.templates[name].digest for name in sorted(names) if name in self.templates]
        return compute_digest(digest, templates) if templates else digest


def create_image_loader(
    files: Mapping[str, ImageFile], names: Iterable[str], matcher: Matcher, journal: Journal
) -> ImageLoader:
    """Detect static content for the cameras of `names`. Images of one size in one directory count as one camera."""
    groups, required = defaultdict(list), set(names)
    templates: dict[str, Template] = {}
    if matcher.ignores_static_content:
        for name in sorted(files):
            groups[PurePosixPath(name).parent, files[name].size].append(name)
    for (_, size), group in groups.items():
        if len(group) < _MIN_GROUP_SIZE or min(size) < MIN_SIDE or required.isdisjoint(group):
            continue
        digest = compute_digest("static content", matcher.digest, [files[name].input_digest for name in group])
        (gradients,) = journal.get_or_compute(digest, partial(_find_template, files, group, matcher))
        if gradients.size:
            logger.info("Ignoring content that is fixed to the image in %d images, such as %s", len(group), group[0])
            templates |= dict.fromkeys(group, Template(gradients, digest))
    return ImageLoader(files, templates)


def _sample_evenly(names: Sequence[str], count: int) -> list[str]:
    return [names[index] for index in np.unique(np.linspace(0, len(names) - 1, count).round().astype(int))]


def _read_gradients(files: Mapping[str, ImageFile], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the thumbnail gradients of the decodable images that have the majority's upright size."""
    by_size: dict[ImageSize, dict[str, np.ndarray]] = defaultdict(dict)
    for name in names:
        with suppress(InputError), open_image(files[name].path) as file:
            file.draft("L", static_content.get_thumbnail_size(files[name].size))
            image = load_image(file)
            size = static_content.get_thumbnail_size(image.size)
            by_size[size][name] = static_content.compute_gradients(image, size)
    return max(by_size.values(), key=len, default={})


def _find_template(files: Mapping[str, ImageFile], group: Sequence[str], matcher: Matcher) -> list[np.ndarray]:
    """Return the group's template, or an empty array if it has no static content or its scene does not move."""
    for sample_size in (_SCREENING_SAMPLE_SIZE, _SAMPLE_SIZE):
        gradients = _read_gradients(files, _sample_evenly(group, sample_size))
        if len(gradients) < _MIN_GROUP_SIZE:
            return [np.zeros(0)]
        static_map = static_content.compare_gradients(list(gradients.values()))
        if static_map.static.mean() < _MIN_STATIC_AREA:
            return [np.zeros(0)]
    mask = static_map.compute_mask()
    if (statistics := static_map.compute_statistics(mask)).is_fixed_camera:
        return [np.zeros(0)]
    template = static_content.make_template(list(gradients.values()), static_map)
    if statistics.is_overlay_on_changing_scene:
        return [template]
    loader = ImageLoader(files, dict.fromkeys(group, Template(template, "")))
    probes = dict.fromkeys(tuple(sorted(pair)) for pair in _propose_probes(group, gradients, mask))
    moving = (pair for pair in probes if _has_scene_motion(loader, pair, matcher, statistics))
    is_moving = len(list(itertools.islice(moving, _MIN_MOVING_PROBES))) == _MIN_MOVING_PROBES
    return [template if is_moving else np.zeros(0)]


def _propose_probes(group: Sequence[str], gradients: Mapping[str, np.ndarray], mask: np.ndarray) -> Iterator[Pair]:
    """Yield pairs that are likely to overlap, whether the group is a slow video, a sparse sequence or unordered."""
    sample = list(gradients)
    for names in (sample, group):
        for name in _sample_evenly(names[:-1], _PROBES_PER_KIND):
            yield name, names[names.index(name) + 1]
    textures = {name: cv2.blur(np.abs(each).sum(0), (31, 31))[~mask] for name, each in gradients.items()}
    for name in _sample_evenly(sample, _PROBES_PER_KIND):
        distances = {other: np.abs(textures[other] - textures[name]).sum() for other in sample if other != name}
        yield name, min(distances, key=distances.__getitem__)


def _has_scene_motion(
    loader: ImageLoader, pair: Sequence[str], matcher: Matcher, statistics: static_content.MaskStatistics
) -> bool:
    try:
        images = [loader.load(name, color=matcher.needs_color) for name in pair]
    except InputError:  # the job reports the image when it matches its pairs
        return False
    size = static_content.get_thumbnail_size(images[0].size)
    matches = matcher.match(*map(matcher.extract_features, images)).transform(
        *(coordinates.make_resize_matrix(image.size, size) @ np.linalg.inv(image.to_stored) for image in images)
    )
    return static_content.has_scene_motion(matches, size, statistics)
