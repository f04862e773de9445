"""The camera metadata of an image, in every format that the decoder supports."""

import math
import re
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pycolmap
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import open_image, read_image_size

_Tag, _GpsTag = ExifTags.Base, ExifTags.GPS
_EQUIRECTANGULAR_XMP = re.compile(rb"GPano:ProjectionType\W+equirectangular", re.IGNORECASE)


class GpsPosition(NamedTuple):
    latitude: float  # degrees
    longitude: float
    altitude: float | None  # metres


class ImageMetadata(NamedTuple):
    size: ImageSize  # as stored
    focal_length: float | None = None  # pixels
    camera_name: str | None = None  # make, model and focal length; equal for images that share intrinsics
    gps: GpsPosition | None = None
    orientation: int = 1  # the EXIF tag, 1 to 8
    is_equirectangular: bool = False  # declared by a Photo Sphere XMP tag


def read_image_metadata(source: Path | Image.Image) -> ImageMetadata:
    """Read the header of an image. Missing and malformed tags give the defaults."""
    if isinstance(source, Image.Image):
        return _parse_metadata(source, ImageSize(*source.size))
    size = read_image_size(source)
    with open_image(source) as image:
        return _parse_metadata(image, size)


def _parse_metadata(image: Image.Image, size: ImageSize) -> ImageMetadata:
    exif = image.getexif()
    tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    make, model = (str(tags.get(tag, "")).strip("\0 ") for tag in (_Tag.Make, _Tag.Model))
    focal_mm, focal_35mm, resolution, unit, width, height = (
        max(_to_float(tags.get(tag)) or 0.0, 0.0)
        for tag in (
            _Tag.FocalLength,
            _Tag.FocalLengthIn35mmFilm,
            _Tag.FocalPlaneXResolution,
            _Tag.FocalPlaneResolutionUnit,
            _Tag.ExifImageWidth,
            _Tag.ExifImageHeight,
        )
    )
    if width and height and math.isclose(max(size) / max(width, height), min(size) / min(width, height), rel_tol=0.01):
        resolution *= max(size) / max(width, height)  # editors keep the sensor's resolution when they resize
    has_focal_length = bool(focal_mm or focal_35mm)
    xmp = image.info.get("xmp") or b""
    return ImageMetadata(
        size,
        _infer_focal_length(size, make, model, focal_mm, focal_35mm, resolution, unit) if has_focal_length else None,
        f"{make} {model} {focal_mm} {focal_35mm}" if make and model and has_focal_length else None,
        _parse_gps(exif.get_ifd(ExifTags.IFD.GPSInfo)),
        tags[_Tag.Orientation] if tags.get(_Tag.Orientation) in range(1, 9) else 1,
        bool(_EQUIRECTANGULAR_XMP.search(xmp if isinstance(xmp, bytes) else xmp.encode())),
    )


def _to_float(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ZeroDivisionError):
        return None


def _to_rational(value: float) -> IFDRational:
    """Pillow would write a float as a DOUBLE, which COLMAP's reader ignores."""
    return IFDRational(round(min(value, 4e6) * 1000), 1000)


@lru_cache(maxsize=1024)
def _infer_focal_length(
    size: ImageSize, make: str, model: str, focal_mm: float, focal_35mm: float, resolution: float, unit: float
) -> float | None:
    """Apply COLMAP's rules and sensor database. They are exposed only for files, so the tags go into a blank JPEG."""
    exif = Image.Exif()
    exif.update({_Tag.Make: make, _Tag.Model: model})
    tags = {
        _Tag.FocalLength: _to_rational(focal_mm),
        _Tag.FocalLengthIn35mmFilm: min(round(focal_35mm), 2**16 - 1),
        _Tag.FocalPlaneXResolution: _to_rational(resolution),
        _Tag.FocalPlaneResolutionUnit: min(int(unit), 2**16 - 1),
    }
    exif.get_ifd(ExifTags.IFD.Exif).update({tag: value for tag, value in tags.items() if value})
    with tempfile.TemporaryDirectory() as directory:
        Image.new("L", size).save(path := Path(directory, "blank.jpg"), exif=exif)
        camera = pycolmap.infer_camera_from_image(path)
    is_plausible = camera.has_prior_focal_length and 0.1 < camera.focal_length / max(size) < 100
    return camera.focal_length if is_plausible else None


def _parse_gps(tags: Mapping[int, Any]) -> GpsPosition | None:
    angles = []
    for tag, reference_tag, negative_reference, limit in (
        (_GpsTag.GPSLatitude, _GpsTag.GPSLatitudeRef, "S", 90),
        (_GpsTag.GPSLongitude, _GpsTag.GPSLongitudeRef, "W", 180),
    ):
        parts = tags.get(tag)
        if not isinstance(parts, tuple) or _to_float(parts[0]) is None:
            return None
        degrees = sum((_to_float(part) or 0) / 60**index for index, part in enumerate(parts))
        if abs(degrees) > limit:
            return None
        angles.append(-degrees if str(tags.get(reference_tag)).upper().startswith(negative_reference) else degrees)
    altitude = _to_float(tags.get(_GpsTag.GPSAltitude))
    if altitude and tags.get(_GpsTag.GPSAltitudeRef) in (1, b"\x01"):  # below sea level
        altitude = -altitude
    # Receivers without a fix write zeros.
    return GpsPosition(angles[0], angles[1], altitude) if any(angles) else None
