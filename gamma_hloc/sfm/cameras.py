"""Initial cameras, and which images share one."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

import pycolmap

from gamma_hloc.sfm.exif import ImageMetadata
from gamma_hloc.sfm.options import MappingOptions
from gamma_hloc.sfm.view_graph import ViewGraph, copy_camera
from gamma_hloc.utils.settings import require

_DEFAULT_FOCAL_LENGTH = 1.2  # of the long side; COLMAP's
_DEFAULT_FISHEYE_CORNER_ANGLE = 1.5  # radians
_MIN_IMAGES_PER_SIZE = 8  # on average; internet collections have far more distinct sizes than that


def create_cameras(metadata: Mapping[str, ImageMetadata], options: MappingOptions) -> dict[str, pycolmap.Camera]:
    """Return each image's initial camera. Raises `InputError` if the images do not fit `options`."""
    cameras: dict[str, pycolmap.Camera] = {}
    first_names: dict[Hashable, str] = {}
    for name, image in metadata.items():
        first_name = first_names.setdefault(_get_sharing_key(name, image, options), name)
        reference_name = next(iter(metadata)) if options.camera_params else first_name
        reference_size = metadata[reference_name].size
        require(
            image.size == reference_size,
            f"{'--camera-params' if options.camera_params else f'--cameras {options.cameras}'} needs images of one "
            f"size, but {reference_name} is {reference_size.width} x {reference_size.height} "
            f"and {name} is {image.size.width} x {image.size.height}",
        )
        cameras[name] = cameras.get(first_name) or _create_camera(len(first_names), name, image, options)
    return cameras


def _get_sharing_key(name: str, image: ImageMetadata, options: MappingOptions) -> Hashable:
    if options.cameras == "per-folder":
        return PurePosixPath(name).parent
    if options.cameras == "shared" or (options.cameras == "auto" and options.camera_params):
        return None
    if options.cameras == "auto" and image.camera_name:
        return image.camera_name, image.size, image.is_equirectangular
    return name


def _create_camera(camera_id: int, name: str, image: ImageMetadata, options: MappingOptions) -> pycolmap.Camera:
    width, height = image.size
    is_tagged = image.is_equirectangular and not options.camera_params
    model_name = options.camera_model or ("EQUIRECTANGULAR" if is_tagged else "SIMPLE_RADIAL")
    focal_length = image.focal_length or _DEFAULT_FOCAL_LENGTH * max(image.size)
    camera = pycolmap.Camera.create_from_model_name(camera_id, model_name, focal_length, width, height)
    camera.has_prior_focal_length = bool(image.focal_length or options.camera_params)
    if camera.is_spherical():
        require(
            abs(width - 2 * height) <= 2,
            f"image {name} is {width} x {height}, but an equirectangular image must span 360 x 180 degrees and be "
            "twice as wide as high; pad a cropped panorama to its full size",
        )
        require(
            options.camera_params in ((), (width, height)),
            f"the parameters of EQUIRECTANGULAR are the image size, {width}, {height}; got {options.camera_params}",
        )
    elif options.camera_params:
        camera.params = options.camera_params
        require(
            0 < camera.principal_point_x < width and 0 < camera.principal_point_y < height,
            f"--camera-params puts the principal point ({camera.principal_point_x}, {camera.principal_point_y}) "
            f"outside image {name}, which is {width} x {height}; {model_name} takes {camera.params_info}",
        )
        require(
            camera.mean_focal_length() > 0.1 * max(image.size),
            f"--camera-params takes the focal length in pixels; got {camera.mean_focal_length()}",
        )
    elif camera.is_perspective_fisheye() and not image.focal_length:
        focal_length = math.hypot(width, height) / 2 / _DEFAULT_FISHEYE_CORNER_ANGLE
        camera = pycolmap.Camera.create_from_model_name(camera_id, model_name, focal_length, width, height)
        camera.has_prior_focal_length = True  # COLMAP verifies no fisheye pair without it
    return camera


def get_anonymous_images(metadata: Mapping[str, ImageMetadata], options: MappingOptions) -> set[str]:
    """Return the images for which neither EXIF nor `options` says whether they share a camera."""
    if options.cameras != "auto" or options.camera_params:
        return set()
    return {name for name, image in metadata.items() if not image.camera_name}


def share_cameras(graph: ViewGraph, anonymous_images: Collection[str]) -> ViewGraph:
    """Give one camera to the `anonymous_images` of one scene, directory and size. Mapping tests this hypothesis."""
    cameras = dict(graph.cameras)
    for component in graph.find_components():
        groups = defaultdict(list)
        for name in component:
            if name in anonymous_images:
                camera = cameras[name]
                key = camera.width, camera.height, camera.model_name, *camera.params
                groups[key, PurePosixPath(name).parent].append(name)
        size_count = len({frozenset(key[:2]) for key, _ in groups})
        if size_count <= max(2, sum(map(len, groups.values())) / _MIN_IMAGES_PER_SIZE):
            cameras |= {name: cameras[names[0]] for names in groups.values() for name in names}
    return replace(graph, cameras=cameras)


def find_shared_images(graph: ViewGraph) -> set[str]:
    """Return the graph's images that share their camera with another."""
    counts = Counter(graph.cameras[name].camera_id for name in graph.image_ids)
    return {name for name in graph.image_ids if counts[graph.cameras[name].camera_id] > 1}


def separate_cameras(graph: ViewGraph, names: Collection[str]) -> ViewGraph:
    """Give each named image a copy of its camera. The new ids are unique over all subgraphs."""
    first_id = len(graph.cameras)
    return graph.update_cameras({n: copy_camera(graph.cameras[n], first_id + graph.image_ids[n]) for n in names})
