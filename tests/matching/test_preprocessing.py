"""Orientations, color modes, sizes, masks and value ranges of input images."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import IMAGE_SIZE

from gamma_hloc import InputError
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.images import read_image_size
from gamma_hloc.matching.preprocessing import load_image

PAIR = "view1.png", "view2.png"
# The stored pixels of an upright image, by EXIF orientation.
TO_STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def assert_accurate(scene, matches, xy0=None, min_count=500, max_error=0.25):
    assert len(matches) > min_count
    assert np.median(scene.compute_errors(PAIR, matches.xy0 if xy0 is None else xy0, matches.xy1)) < max_error


@pytest.mark.parametrize(
    ("tag", "suffix"), [*((tag, "jpg") for tag in TO_STORED), (6, "png"), (6, "tif"), (3, "tif"), (7, "tif")]
)
def test_tagged_images_match_upright_and_report_stored_pixels(scene, matcher, tmp_path, tag, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = tag
    stored = TO_STORED[tag](scene.views[PAIR[0]].pixels)
    Image.fromarray(stored).save(path, exif=exif, **({"quality": 95} if suffix == "jpg" else {}))
    assert ImageOps.exif_transpose(Image.open(path)).size == IMAGE_SIZE
    assert read_image_size(path) == ImageSize.from_array(stored)
    matches = matcher(path, scene.images / PAIR[1])
    upright = TO_STORED[tag](
        np.mgrid[: IMAGE_SIZE.height, : IMAGE_SIZE.width][::-1].transpose(1, 2, 0)
    )  # of each stored pixel
    origin, right, down = upright[0, 0], upright[0, 1] - upright[0, 0], upright[1, 0] - upright[0, 0]
    assert_accurate(scene, matches, origin + matches.xy0[:, :1] * right + matches.xy0[:, 1:] * down)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.JPG"), ("RGBA", "a.png"), ("LA", "a.png"), ("CMYK", "a.jpg"), ("P", "a.png"), ("RGB", "é 写真.webp")],
)
def test_color_modes(scene, matcher, tmp_path, mode, name):
    image = Image.open(scene.images / PAIR[0])
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=95)
    assert_accurate(scene, matcher(tmp_path / name, scene.images / PAIR[1]))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("gain", [1, 4, 16, 257])
def test_sixteen_bit_files_with_any_range(scene, matcher, tmp_path, gain, channels, suffix):
    import cv2

    cv2.imwrite(str(tmp_path / f"a.{suffix}"), scene.views[PAIR[0]].pixels[..., :channels].astype(np.uint16) * gain)
    assert_accurate(scene, matcher(tmp_path / f"a.{suffix}", scene.images / PAIR[1]), min_count=400)


@pytest.mark.parametrize("scale", [0.4, 20.3])
def test_a_thumbnail_and_fifty_megapixels(scene, matcher, tmp_path, scale):
    size = IMAGE_SIZE.scaled(scale)
    Image.open(scene.images / PAIR[0]).convert("L").resize(size).save(tmp_path / "a.jpg", quality=90)
    matches = matcher(tmp_path / "a.jpg", scene.images / PAIR[1])
    assert_accurate(
        scene,
        matches,
        coordinates.transform_points(coordinates.make_resize_matrix(size, IMAGE_SIZE), matches.xy0),
        300,
        0.5,
    )


def test_a_panorama(scene):
    from gamma_hloc import Matcher

    panorama = np.pad(scene.views[PAIR[0]].pixels, ((0, 0), (1500, 900), (0, 0)))
    matches = Matcher()(panorama, scene.images / PAIR[1])
    assert_accurate(scene, matches, matches.xy0 - (1500, 0))


def test_masked_pixels_have_no_matches(scene, matcher):
    mask = np.full(IMAGE_SIZE[::-1], 255, np.uint8)
    mask[:, :200] = 0
    matches = matcher.match(*(matcher.describe(scene.images / name, mask) for name in PAIR))
    assert_accurate(scene, matches, min_count=200)
    assert min(matches.xy0[:, 0].min(), matches.xy1[:, 0].min()) >= 199.5
    with pytest.raises(InputError, match="mask"):
        matcher.describe(scene.images / PAIR[0], mask[1:])


def make_rgba(color, left_alpha, right_alpha):
    pixels = np.full((32, 64, 4), color, np.uint8)
    pixels[:, :32, 3], pixels[:, 32:, 3] = left_alpha, right_alpha
    return pixels


@pytest.mark.parametrize(
    ("image", "mask", "expected"),
    [
        (make_rgba(90, 0, 255), None, [False, True]),
        (make_rgba(90, 20, 100), None, [False, True]),
        (make_rgba(90, 0, 0), None, [True, True]),
        (make_rgba(90, 250, 255), None, [True, True]),
        (make_rgba(90, 255, 255), make_rgba(255, 0, 255), [False, True]),
        (make_rgba(90, 255, 255), make_rgba(0, 0, 255), [False, True]),
        (make_rgba(90, 255, 255), make_rgba(255, 0, 0), [False, False]),
        (make_rgba(90, 0, 255), make_rgba(255, 255, 0), [False, False]),
    ],
)
def test_transparent_pixels_are_masked(image, mask, expected):
    assert load_image(image, mask).is_valid(np.array([[10, 10], [50, 10]])).tolist() == expected


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: (x - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
        lambda x: (0.5 + x / 2 - 0.45) / 0.225,
        lambda x: 2 * x - 1,
        lambda x: 255 * x - 116,
    ],
    ids=["ImageNet", "bright ImageNet", "signed", "mean-subtracted"],
)
def test_standardized_floats_keep_their_contrast(scene, normalize):
    pixels = scene.views[PAIR[0]].pixels
    actual, expected = (load_image(each).pyramid.get_level(0) for each in (normalize(pixels / 255), pixels))
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999
    assert actual.std() > 0.85 * expected.std()
