import os

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from gamma_hloc import InputError
from gamma_hloc.io.images import decode_image, list_images, open_image, read_image, read_image_size

PIXELS = cv2.resize(np.random.default_rng(0).integers(40, 250, (3, 4, 3), np.uint8), (96, 64))
ALPHA = np.where(np.add.outer(np.arange(64), 2 * np.arange(96)) < 90, 0, 255).astype(np.uint8)
RGBA = np.dstack([PIXELS, ALPHA])


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_hidden_files_and_other_file_types_are_ignored_silently(tmp_path, caplog):
    create_files(tmp_path, ".DS_Store", "._x.jpg", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg", ".cache/a.gif", "f.h5")
    create_files(tmp_path, "x.JPG", "sub/é.png", "directory.jpg/a.HEIC")
    os.mkfifo(tmp_path / "pipe")
    assert list_images(tmp_path) == ["directory.jpg/a.HEIC", "sub/é.png", "x.JPG"]
    assert not caplog.records


def test_unsupported_images_are_named_once(tmp_path, caplog):
    skipped_names = "a.gif", "raw/b.CR3", "c.jxl", "live.MOV", "download", "d.jpg_large"
    create_files(tmp_path, "a.jpg", *skipped_names)
    for name in skipped_names[-2:]:
        Image.fromarray(PIXELS).save(tmp_path / name, "JPEG")
    assert list_images(tmp_path) == list_images(tmp_path) == ["a.jpg"]
    assert len(caplog.records) == 1
    assert all(name in caplog.text for name in skipped_names)


def test_directory_links_list_each_image_once(tmp_path):
    create_files(tmp_path, "images/a.jpg", "images/sub/deep/b.jpg", "other/c.jpg", "other/linked/d.jpg", "e.jpg")
    links = {
        "images/self": ".",
        "images/parent": "..",
        "images/alias": "sub/deep",
        "images/sub/root": "..",
        "images/external": "../other/linked",
        "images/external_again": "../other/linked",
        "images/loop": "loop",
        "other/linked/back": "../../images",
        "other/linked/parent": "..",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert list_images(tmp_path / "images") == ["a.jpg", "external/d.jpg", "sub/deep/b.jpg"]


@pytest.mark.parametrize("side", [13_200, 60_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(InputError, match=r"huge\.pgm.*limit"):
        read_image_size(tmp_path / "huge.pgm")


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("name", "file_format"),
    [("a.HEIC", "HEIF"), ("heic.jpg", "HEIF"), ("a.avif", "AVIF"), ("a.jfif", "JPEG"), ("a.mpo", "MPO")],
)
def test_phone_formats(tmp_path, name, file_format, orientation):
    pillow_heif.register_heif_opener()
    path, exif = tmp_path / name, make_exif(orientation)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 26
    options = {"save_all": True, "append_images": [Image.new("RGB", (16, 16))]} if file_format == "MPO" else {}
    Image.fromarray(PIXELS).save(path, file_format, quality=95, exif=exif.tobytes(), **options)
    assert list_images(tmp_path) == [name]
    decoded = read_image(path, color=True)
    assert decoded.size == read_image_size(path) == read_image(path, color=False).size
    image = Image.fromarray(decoded.pixels)
    image.info["exif"] = make_exif(decoded.orientation).tobytes()
    expected = np.rot90(PIXELS, -1) if orientation == 6 else PIXELS
    assert abs(np.asarray(ImageOps.exif_transpose(image), int) - expected).mean() < 3
    with open_image(path) as image:
        assert image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] == 26


@pytest.mark.parametrize("suffix", ["heic", "avif"])
@pytest.mark.parametrize("kept_fraction", [0.02, 0.9])
def test_truncated_phone_image_is_named_in_one_line(tmp_path, suffix, kept_fraction):
    pillow_heif.register_heif_opener()
    Image.fromarray(PIXELS).save(path := tmp_path / f"a.{suffix}", quality=95)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"^cannot read image .*a\.{suffix}: .*\Z"):
        read_image(path, color=False)


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "webp"), ("RGBA", "tif"), ("LA", "tif")]
)
def test_alpha_channel(tmp_path, mode, suffix, color):
    image = Image.fromarray(RGBA).convert(mode)
    image.save(path := tmp_path / f"a.{suffix}", lossless=True, exact=True, exif=make_exif(6))
    decoded = read_image(path, color=color)
    assert decoded.orientation == 6
    np.testing.assert_array_equal(decoded.alpha, ALPHA)
    np.testing.assert_array_equal(decoded.pixels, image.convert("RGB" if color else "L"))
    np.testing.assert_array_equal(decode_image(image, color=color).alpha, ALPHA)


@pytest.mark.parametrize(
    ("mode", "transparency"), [("P", 0), ("P", b"\0\xff"), ("L", 0), ("RGB", (0, 0, 0)), ("I;16", 0)]
)
def test_palette_and_color_key_transparency(tmp_path, mode, transparency):
    image = Image.fromarray(PIXELS[..., 0] * (ALPHA > 0)).convert(mode)
    image.save(tmp_path / "a.png", transparency=transparency)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", color=False).alpha, ALPHA)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("alpha_gain", [1, 257])
def test_twelve_bit_color_is_scaled_independently_of_its_alpha(tmp_path, suffix, alpha_gain):
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), RGBA[..., [2, 1, 0, 3]] * np.uint16([16, 16, 16, alpha_gain]))
    decoded = read_image(path, color=True)
    np.testing.assert_array_equal(decoded.alpha, ALPHA)
    np.testing.assert_allclose(decoded.pixels, PIXELS * (255 / PIXELS.max()), atol=1)


@pytest.mark.parametrize("mode", ["RGBA", "RGB", "P", "I;16"])
def test_opaque_image_has_no_alpha(tmp_path, mode):
    Image.fromarray(PIXELS[..., 0]).convert(mode).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", color=False).alpha is None
