"""Localization of single images against a map."""

import copy
import itertools
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pycolmap
from PIL import Image

from gamma_hloc.io.maps import find_map_paths
from gamma_hloc.io.models import read_model
from gamma_hloc.io.queries import has_valid_params
from gamma_hloc.jobs.job import find_mask
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.preprocessing import MIN_SIDE, ImageLike, PreprocessedImage, load_image
from gamma_hloc.retrieval.descriptors import QUERY_ROTATIONS, extract_local_descriptors
from gamma_hloc.sfm.absolute_pose import PoseEstimate, estimate_absolute_pose
from gamma_hloc.sfm.exif import read_image_metadata
from gamma_hloc.sfm.query_matching import ReferenceImage, transfer_keypoints
from gamma_hloc.sfm.query_views import QueryView, mirror_image, render_pinhole_views
from gamma_hloc.utils.cache import Cache
from gamma_hloc.utils.settings import require
from gamma_hloc.workflows.indexing import CACHE_DIRECTORY_NAME, index_images
from gamma_hloc.workflows.reconstruct import check_image_size

MIN_INLIERS = 30  # distinct 3-D points, as in COLMAP's mapper
# Uncertainties are standard deviations of the position, as fractions of the distance to the scene.
_MAX_UNCERTAINTY, _CERTAIN_UNCERTAINTY = 0.03, 0.002
_CERTAIN_INLIERS = 1000, 200  # from one map image, and from several: one alone may show a repeated structure
_SUFFICIENT_REFERENCES = 3, 5  # with inliers, for a good fit and for any other; more would not improve the pose
_UPRIGHT_REFERENCES = 3  # tried before the query is described in other rotations and projections
_MIRROR_SCORE_RATIO, _MIRROR_INLIER_RATIO, _MIRROR_REFERENCES = 0.7, 1.5, 2


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalizationResult:
    cam_from_world: pycolmap.Rigid3d | None = None  # None on failure
    reason: str | None = None  # why it failed; None on success
    camera: pycolmap.Camera | None = None  # the intrinsics that the pose belongs to
    num_inliers: int = 0  # distinct 3-D points
    points2D: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # of the inliers, in COLMAP's convention
    point3D_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    mean_error: float | None = None  # of the inliers' reprojection, in pixels
    references: Mapping[str, int] = field(default_factory=dict)  # the inlier count of each matched map image


class _Candidate(NamedTuple):
    score: float
    view: QueryView
    name: str  # of a map image


class _Intrinsics(NamedTuple):
    camera: pycolmap.Camera
    source: Literal["given", "metadata", "default"]


class _Correspondences(NamedTuple):
    names: np.ndarray  # (N,), of the map images
    points2D: np.ndarray
    point3D_ids: np.ndarray
    points3D: np.ndarray


class Localizer:
    """Estimates the poses of images in a map. It keeps nothing of a query, and may be called from several threads.

        result = Localizer("out").localize("query.jpg")

    `map_directory` is an output of `reconstruct`, or any COLMAP model with points if `image_directory` is given.
    A query is matched with at most `max_references` map images, whose features are cached in `cache_mb` of memory.
    """

    def __init__(
        self,
        map_directory: str | os.PathLike[str],
        *,
        image_directory: str | os.PathLike[str] | None = None,
        matcher: Matcher | str = "gamma",
        max_references: int = 20,
        cache_mb: int = 1000,
    ) -> None:
        require(max_references > 0, f"max_references must be positive, got {max_references}")
        require(cache_mb > 0, f"cache_mb must be positive, got {cache_mb}")
        self.model = read_model(Path(map_directory))
        paths = find_map_paths(Path(map_directory))
        image_directory = image_directory or (paths.image_directory if paths else "")
        require(bool(image_directory), f"{map_directory} does not record where its images are; give image_directory")
        self.image_directory = Path(image_directory).resolve()
        self._mask_directory = paths.mask_directory if paths else None
        images = sorted((image for image in self.model.images.values() if image.num_points3D), key=lambda x: x.name)
        require(
            bool(images),
            f"the model {map_directory} has no 3-D points; triangulate them with `gamma-hloc reconstruct --poses`",
        )
        for image in images:
            check_image_size(self.image_directory / image.name, image.camera)
        self._image_ids = {image.name: image.image_id for image in images}
        self._names = list(self._image_ids)
        self.matcher = Matcher(matcher) if isinstance(matcher, str) else matcher
        self._max_references = max_references
        self._get_reference = Cache(self._load_reference, cache_mb * 2**20)
        with tempfile.TemporaryDirectory() as scratch_directory:
            cache_directory = (paths.root if paths else Path(map_directory)) / CACHE_DIRECTORY_NAME
            if not os.access(cache_directory if cache_directory.exists() else cache_directory.parent, os.W_OK):
                for path in cache_directory.glob("retrieval-*/*.sqlite"):  # a read-only map
                    (directory := Path(scratch_directory, path.parent.name)).mkdir(exist_ok=True)
                    shutil.copyfile(path, directory / path.name)
                cache_directory = Path(scratch_directory)
            self._index = index_images(
                self.image_directory,
                self._names,
                self.matcher,
                cache_directory,
                mask_directory=self._mask_directory,
                with_rotations=False,
            ).inverted_index

    def localize(
        self,
        image: ImageLike,
        camera: pycolmap.Camera | None = None,
        *,
        mask: ImageLike | None = None,
        references: Collection[str] | None = None,
    ) -> LocalizationResult:
        """Estimate the pose of `image`, which is a path, an array, a tensor or a Pillow image.

        Without `camera`, the intrinsics come from EXIF or are estimated. Intrinsics that contradict the matches are
        estimated again. `references` restricts the map images that are considered.
        """
        query = load_image(image, mask, color=self.matcher.needs_color)
        if np.linalg.det(query.to_stored) < 0:  # the pose is that of the stored pixels, which EXIF may mirror
            query = mirror_image(query)
        intrinsics = _resolve_intrinsics(image, query, camera)
        if min(query.size) < MIN_SIDE:
            return LocalizationResult(reason=f"the image is smaller than {MIN_SIDE} pixels")
        candidates = self._propose_candidates(query, intrinsics, references)
        if (first := next(candidates, None)) is None:
            return LocalizationResult(reason="none of its references is a map image with 3-D points")
        limit = self._max_references if references is None else max(self._max_references, len(references))
        result = self._search(itertools.islice(itertools.chain([first], candidates), limit), intrinsics)
        # A mirrored image of a symmetric structure has a pose too, but with fewer inliers than its mirror image.
        mirrored = replace(mirror_image(query), to_stored=np.eye(3))
        mirrored_candidates = self._rank_references([QueryView(mirrored)], (0,), references)[:_MIRROR_REFERENCES]
        score_ratio = 1 if result.num_inliers >= _CERTAIN_INLIERS[0] else _MIRROR_SCORE_RATIO
        if mirrored_candidates[0].score >= score_ratio * first.score:
            rival = self._search(mirrored_candidates, _Intrinsics(_make_default_camera(*mirrored.size), "default"))
            # The searches may have matched different numbers of map images, so the best one of each counts.
            count, rival_count = (max(each.references.values()) for each in (result, rival))
            if rival_count >= max(MIN_INLIERS, _MIRROR_INLIER_RATIO * count):
                reason = f"the image is mirrored: a map image gives {count} inliers, and {rival_count} when flipped"
                return replace(result, cam_from_world=None, reason=reason)
        return result

    def _load_reference(self, name: str) -> ReferenceImage:
        features = self.matcher.describe(self.image_directory / name, find_mask(self._mask_directory, name))
        return ReferenceImage.from_model(self.model, self._image_ids[name], features)

    def _rank_references(
        self, views: list[QueryView], rotations: Iterable[int], references: Collection[str] | None
    ) -> list[_Candidate]:
        """Return the map images by decreasing retrieval score, each with the view that resembles it most."""
        encode, rotations = self._index.vocabulary.encode, list(rotations)
        signatures = ([encode(extract_local_descriptors(self.matcher, v.image, r)) for r in rotations] for v in views)
        scores = np.array([self._index.compute_scores(view_signatures) for view_signatures in signatures])
        best_scores, best_views = scores.max(0), scores.argmax(0)
        return [
            _Candidate(best_scores[index], views[best_views[index]], self._names[index])
            for index in np.argsort(-best_scores, kind="stable").tolist()
            if references is None or self._names[index] in references
        ]

    def _propose_candidates(
        self, query: PreprocessedImage, intrinsics: _Intrinsics, references: Collection[str] | None
    ) -> Iterator[_Candidate]:
        """Yield the likeliest candidates first, so that most queries never pay for the rest."""
        views, camera = [QueryView(query)], intrinsics.camera
        if not camera.is_perspective_pinhole():
            views += render_pinhole_views(query, camera)
        upright = self._rank_references(views, (0,), references)[:_UPRIGHT_REFERENCES]
        yield from upright
        if intrinsics.source == "default" and camera.width == 2 * camera.height:
            views += render_pinhole_views(query, _make_default_camera(camera.width, camera.height, "EQUIRECTANGULAR"))
        tried = {(candidate.view, candidate.name) for candidate in upright}
        for candidate in self._rank_references(views, QUERY_ROTATIONS, references):
            if (candidate.view, candidate.name) not in tried:
                yield candidate

    def _search(self, candidates: Iterable[_Candidate], intrinsics: _Intrinsics) -> LocalizationResult:
        """Add the correspondences of one map image at a time, until the pose is certain."""
        get_features = cache(lambda view: self.matcher.extract_features(view.image))
        result, parts, names = LocalizationResult(reason="no map image matches it"), [], []
        for _, view, name in candidates:
            names.append(name)
            reference = self._get_reference(name)
            indices, xy = transfer_keypoints(self.matcher, reference, get_features(view))
            if not len(indices):
                continue
            ids, points3D = reference.point3D_ids[indices], reference.points3D[indices]
            parts.append(_Correspondences(np.full(len(indices), name), view.to_query_pixels(xy), ids, points3D))
            merged = _Correspondences(*map(np.concatenate, zip(*parts, strict=True)))
            estimate = estimate_absolute_pose(
                merged.points2D,
                merged.points3D,
                intrinsics.camera,
                has_prior=intrinsics.source != "default",
                map_camera=None if intrinsics.source == "given" else self.model.image(self._image_ids[name]).camera,
            )
            result = _make_result(merged, estimate)
            if estimate and result.cam_from_world is not None and _is_final(result, estimate):
                break
        return replace(result, references=dict.fromkeys(names, 0) | dict(result.references))


def _make_default_camera(width: int, height: int, model: str = "SIMPLE_RADIAL") -> pycolmap.Camera:
    return pycolmap.Camera.create_from_model_name(0, model, 1.2 * max(width, height), width, height)


def _resolve_intrinsics(image: ImageLike, query: PreprocessedImage, camera: pycolmap.Camera | None) -> _Intrinsics:
    width, height = abs(query.to_stored[:2, :2] @ query.size).round().astype(int).tolist()
    if camera is not None:
        require(isinstance(camera, pycolmap.Camera), f"camera must be a pycolmap.Camera, got {type(camera).__name__}")
        require(
            (camera.width, camera.height) == (width, height),
            f"the image is {width} x {height}, but its camera is {camera.width} x {camera.height}",
        )
        require(has_valid_params(camera), f"camera has invalid parameters: {camera}")
        return _Intrinsics(copy.copy(camera), "given")
    camera = _make_default_camera(width, height)
    if not isinstance(image, str | os.PathLike | Image.Image):
        return _Intrinsics(camera, "default")
    metadata = read_image_metadata(image if isinstance(image, Image.Image) else Path(image))
    if metadata.is_equirectangular and width == 2 * height:
        return _Intrinsics(_make_default_camera(width, height, "EQUIRECTANGULAR"), "metadata")
    camera.focal_length = metadata.focal_length or camera.focal_length
    return _Intrinsics(camera, "metadata" if metadata.focal_length else "default")


def _make_result(correspondences: _Correspondences, estimate: PoseEstimate | None) -> LocalizationResult:
    if estimate is None:
        return LocalizationResult(reason=f"no pose fits its {len(correspondences.names)} matches to 3-D points")
    names, points2D, point3D_ids, _ = (values[estimate.inlier_mask] for values in correspondences)
    point3D_ids, indices = np.unique(point3D_ids, return_index=True)
    reason = None
    if len(indices) < MIN_INLIERS:
        reason = f"only {len(indices)} inliers; a pose needs {MIN_INLIERS}"
    elif not estimate.position_uncertainty <= _MAX_UNCERTAINTY:
        reason = (
            "the inliers do not determine both the position and the focal length; give the intrinsics"
            if estimate.focal_uncertainty > _MAX_UNCERTAINTY / 2
            else "the inliers cover too little of the image to determine the position"
        )
    return LocalizationResult(
        cam_from_world=None if reason else estimate.cam_from_world,
        reason=reason,
        camera=estimate.camera,
        num_inliers=len(indices),
        points2D=points2D[indices],
        point3D_ids=point3D_ids,
        mean_error=estimate.mean_error,
        references={str(name): int(count) for name, count in zip(*np.unique(names, return_counts=True), strict=True)},
    )


def _is_final(result: LocalizationResult, estimate: PoseEstimate) -> bool:
    reference_count = sum(count >= MIN_INLIERS for count in result.references.values())
    is_precise = estimate.is_good_fit and estimate.position_uncertainty <= _CERTAIN_UNCERTAINTY
    is_certain = is_precise and result.num_inliers >= _CERTAIN_INLIERS[reference_count > 1]
    is_supported = estimate.is_good_fit and result.num_inliers >= _CERTAIN_INLIERS[1]
    return is_certain or reference_count >= _SUFFICIENT_REFERENCES[not is_supported]
