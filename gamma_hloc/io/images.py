"""Listing of image files, and decoding to 8-bit pixels."""

import logging
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.utils.errors import InputError

logger = logging.getLogger(__name__)
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm", ".jp2"),
    *(".heic", ".heif", ".hif", ".avif"),
}
VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".3gp", ".mpg", ".mpeg", ".wmv"),
    *(".flv", ".mxf", ".hevc", ".h265", ".h264"),
}
_UNSUPPORTED_SUFFIXES = {
    *(".gif", ".jxl", ".jxr", ".exr", ".hdr", ".pfm", ".pnm", ".pbm", ".pam", ".psd", ".xcf", ".tga", ".dds", ".qoi"),
    *(".j2k", ".jpx", ".jpf", ".pcx", ".dpx", ".fits", ".dcm", ".svg", ".insp", ".insv"),
    *(".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".x3f"),
    *(".3fr", ".iiq", ".gpr"),
}
_HIDDEN_PREFIXES = ".", "__MACOSX", "@eaDir"
_MAX_LOGGED_NAMES = 50
MAX_PIXELS = 170_000_000  # just below Pillow's decompression bomb limit
_UPRIGHT_TO_STORED = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # (H, W) or (H, W, 3) uint8, in the stored orientation
    size: ImageSize
    orientation: int  # the EXIF tag, 1 to 8
    alpha: np.ndarray | None = None  # (H, W) uint8, 0 where transparent; None if every pixel is opaque


def is_image_name(name: str) -> bool:
    """Whether the suffix is supported. Hidden files, and the metadata of archivers and file servers, are excluded."""
    path = PurePosixPath(name)
    return path.suffix.lower() in IMAGE_SUFFIXES and not any(part.startswith(_HIDDEN_PREFIXES) for part in path.parts)


def list_images(directory: Path) -> list[str]:
    """Sorted relative names of the images in `directory` and its subdirectories. Skipped images are logged."""
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "does not exist"
        raise InputError(f"image directory {directory} {cause}")
    names = sorted(path.relative_to(directory).as_posix() for path in _walk_files(directory))
    if skipped := tuple(name for name in names if not is_image_name(name) and _is_image_like(directory / name)):
        _log_skipped_files(directory.resolve(), skipped)
    return list(filter(is_image_name, names))


def _walk_files(root: Path) -> Iterator[Path]:
    """Visit each directory once, by a path without links if it has one. Links to an ancestor are not followed."""
    pending, visited = deque([root]), set(root.resolve().parents)
    while pending:
        directory = pending.popleft()
        target = directory.resolve()
        if target in visited or target in directory.parent.resolve().parents:
            continue
        visited.add(target)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            logger.warning("Skipped directory %s: %s", directory, error.strerror)
            continue
        for entry in (entry for entry in entries if not entry.name.startswith(_HIDDEN_PREFIXES)):
            if not os.path.isdir(entry):
                yield directory / entry.name
            elif entry.is_symlink():
                pending.append(directory / entry.name)
            else:
                pending.appendleft(directory / entry.name)


def _is_image_like(path: Path) -> bool:
    """By its suffix, or else by the signature of JPEG, PNG, TIFF, WebP or HEIF."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES or path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        header = file.read(12)
    return header.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")) or header[8:] in (b"WEBP", b"heic")


@lru_cache(maxsize=16)  # the stages of one command list the same directory
def _log_skipped_files(directory: Path, names: tuple[str, ...]) -> None:
    remainder = f" and {len(names) - _MAX_LOGGED_NAMES} more" if len(names) > _MAX_LOGGED_NAMES else ""
    listed_names = ", ".join(map(repr, names[:_MAX_LOGGED_NAMES]))
    logger.warning("Skipped in %s, as not a supported image type: %s%s", directory, listed_names, remainder)


@cache
def _register_heif_plugin() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


@contextmanager
def open_image(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    """Open an image lazily, by its content. Decoding errors, inside the block too, are raised as `InputError`."""
    _register_heif_plugin()
    name = file if isinstance(file, Path) else file.name
    size_error = InputError(f"image {name} is larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise size_error from error
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read image {name}: not an image file") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # the plugins differ
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"cannot read image {name}: {cause}") from error


def _get_orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return tag if tag in _UPRIGHT_TO_STORED else 1


def read_image_size(path: Path) -> ImageSize:
    """The stored size, from the header alone."""
    with open_image(path) as image:
        return ImageSize(*image.size[:: -1 if image.format == "TIFF" and _get_orientation(image) >= 5 else 1])


def read_image(file: Path | IO[bytes], *, color: bool) -> DecodedImage:
    with open_image(file) as image:
        image.draft("RGB" if color else "L", None)  # the JPEG decoder can then skip the chroma
        return decode_image(image, color=color)


def decode_image(image: Image.Image, *, color: bool) -> DecodedImage:
    # TIFF decoders apply the orientation, and Pillow then deletes the tag.
    applied_orientation = _get_orientation(image) if image.format == "TIFF" else 1
    converted = _convert_to_8_bits(image)
    if applied_orientation != 1:
        converted = converted.transpose(_UPRIGHT_TO_STORED[applied_orientation])
    alpha = None
    if converted.has_transparency_data:
        converted = converted.convert("RGBA")
        alpha = np.asarray(converted.getchannel("A"))
    return DecodedImage(
        np.asarray(converted.convert("RGB" if color else "L")),
        ImageSize(*converted.size),
        max(applied_orientation, _get_orientation(image)),
        None if alpha is None or alpha.min() == 255 else alpha,
    )


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Load the image. The intensities and the alpha channel of deeper data are scaled separately."""
    stream, is_16_bit = getattr(image, "fp", None), ";16" in str(getattr(image, "tile", ""))
    if stream and is_16_bit and image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF"):
        # Pillow keeps only the high byte of 16-bit color, which leaves 2 or 4 bits of 10 or 12-bit data.
        stream.seek(0)
        bgra = cv2.imdecode(np.frombuffer(stream.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if bgra is None:
            raise OSError("its data is damaged")
        channels = [bgra[..., 2::-1], bgra[..., 3:]] if image.has_transparency_data else [bgra[..., 2::-1]]
        return Image.fromarray(np.dstack([to_uint8(values) for values in channels]))
    image.load()
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    converted = Image.fromarray(to_uint8(values))
    if "transparency" in image.info:
        converted.putalpha(Image.fromarray(values != image.info["transparency"]))
    return converted


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale floats in [0, 1] by 255. Data above 255, such as 12 bits in a 16-bit file, is scaled by its maximum."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    max_value = max(float(values.max(initial=0)), 1.0)
    white_level = 255.0 if 1.5 < max_value <= 255 else max_value
    return (values * (255 / white_level)).round().clip(0, 255).astype(np.uint8)
