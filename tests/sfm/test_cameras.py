import argparse

import pycolmap
import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from gamma_hloc import InputError
from gamma_hloc.cli.camera_options import add_camera_arguments, create_mapping_options
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.sfm.cameras import create_cameras
from gamma_hloc.sfm.exif import ImageMetadata, read_image_metadata
from gamma_hloc.sfm.options import MappingOptions

Tag, GpsTag = ExifTags.Base, ExifTags.GPS
SIZE = ImageSize(64, 48)
SOUTH_WEST = {
    GpsTag.GPSLatitudeRef: "S",
    GpsTag.GPSLatitude: (33.0, 30.0, 36.0),
    GpsTag.GPSLongitudeRef: "W",
    GpsTag.GPSLongitude: (70.0, 45.0, 0.0),
    GpsTag.GPSAltitudeRef: b"\x01",
    GpsTag.GPSAltitude: 12.5,
}


def save_image(path, tags, gps_tags=None):
    exif = Image.Exif()
    exif.update({Tag.Make: "Canon", Tag.Model: "Canon PowerShot G9"})
    exif.get_ifd(ExifTags.IFD.Exif).update(tags)
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps_tags or {})
    Image.new("RGB", SIZE).save(path, exif=exif.tobytes())
    return path


def parse_options(*words):
    add_camera_arguments(parser := argparse.ArgumentParser(exit_on_error=False), intrinsics=True)
    return create_mapping_options(parser.parse_args(words))


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png", "avif", "heic"])
@pytest.mark.parametrize(
    "tags",
    [
        {Tag.FocalLengthIn35mmFilm: 28},
        {
            Tag.FocalLength: IFDRational(74, 10),
            Tag.FocalPlaneXResolution: IFDRational(200),
            Tag.FocalPlaneResolutionUnit: 2,
        },
        {Tag.FocalLength: IFDRational(74, 10)},
    ],
    ids=["35mm", "focal plane", "sensor database"],
)
def test_exif_gives_colmaps_focal_length_in_every_format(tmp_path, suffix, tags):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    expected = pycolmap.infer_camera_from_image(save_image(tmp_path / "expected.jpg", tags))
    metadata = read_image_metadata(save_image(tmp_path / f"image.{suffix}", tags, SOUTH_WEST))
    assert expected.has_prior_focal_length
    assert metadata.focal_length == pytest.approx(expected.focal_length)
    assert metadata.gps == pytest.approx((-33.51, -70.75, -12.5))


def test_the_focal_length_follows_a_resized_image(tmp_path):
    tags = {Tag.FocalLength: 10.0, Tag.FocalPlaneXResolution: 640.0, Tag.FocalPlaneResolutionUnit: 3}
    path = save_image(tmp_path / "a.jpg", tags | {Tag.ExifImageWidth: 640, Tag.ExifImageHeight: 480})
    assert read_image_metadata(path).focal_length == pytest.approx(64)


def test_empty_tags_are_ignored(tmp_path):
    no_fix = {GpsTag.GPSLatitude: (0.0, 0.0, 0.0), GpsTag.GPSLongitude: (0.0, 0.0, 0.0)}
    assert read_image_metadata(save_image(tmp_path / "a.jpg", {Tag.FocalLength: 0.0}, no_fix)) == ImageMetadata(SIZE)


def test_a_photo_sphere_tag_selects_the_equirectangular_model(tmp_path):
    for name, height in (("full.jpg", 32), ("cropped.jpg", 20)):
        Image.new("RGB", (64, height)).save(tmp_path / name, xmp=b'<x GPano:ProjectionType="equirectangular"/>')
    assert create_cameras({"a": read_image_metadata(tmp_path / "full.jpg")}, MappingOptions())["a"].is_spherical()
    with pytest.raises(InputError, match="cropped panorama"):
        create_cameras({"a": read_image_metadata(tmp_path / "cropped.jpg")}, MappingOptions())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("auto", [1, 2, 1, 3]), ("shared", [1] * 4), ("separate", [1, 2, 3, 4]), ("per-folder", [1, 1, 2, 2])],
)
def test_camera_modes(mode, expected):
    tagged, anonymous = ImageMetadata(SIZE, 60, "phone"), ImageMetadata(SIZE)
    cameras = create_cameras(
        {"a/0": tagged, "a/1": anonymous, "b/0": tagged, "b/1": anonymous}, MappingOptions(cameras=mode)
    )
    assert [camera.camera_id for camera in cameras.values()] == expected


@pytest.mark.parametrize("text", ["60,61,32,24.5", "60, 61, 32, 24.5", "60 61 32 24.5", "[6e1; 61; 32; 24.5]"])
def test_camera_params_as_typed(text):
    options = parse_options("--camera-model", "pinhole", "--camera-params", text)
    camera = create_cameras({"a": ImageMetadata(SIZE)}, options)["a"]
    assert (camera.params.tolist(), camera.has_prior_focal_length) == ([60, 61, 32, 24.5], True)


def test_mapper_options_by_short_dotted_and_colmap_names():
    words = "init_min_tri_angle=4", "triangulation.min_angle=2.5", "Mapper.ba_refine_focal_length=0"
    options = parse_options(*(f"--mapper-set={word}" for word in words)).make_incremental_options()
    assert (options.mapper.init_min_tri_angle, options.triangulation.min_angle) == (4, 2.5)
    assert not options.ba_refine_focal_length


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--camera-model", "OPENCV_FISHEY"], "did you mean 'OPENCV_FISHEYE'"),
        (["--camera-model", "PINHOLE", "--camera-params", "60,32,24"], "fx, fy, cx, cy"),
        (["--camera-params", "60,5 32 24"], "decimal points"),
        (["--camera-params", "60,320,240,0"], "principal point"),
        (["--camera-params", "4.2,32,24,0"], "in pixels"),
        (["--camera-params", "nan,32,24,0"], "takes the parameters"),
        (["--camera-model", "EQUIRECTANGULAR"], "twice as wide"),
        (["--mapper-set", "init_min_tri_angel=4"], "did you mean 'init_min_tri_angle'"),
        (["--mapper-set", "min_num_matches=2.5"], "must be int"),
        (["--mapper-set", "min_num_matches=-1"], "out of range"),
        (["--mapper", "global", "--mapper-set", "init_min_tri_angle=4"], "unknown mapper option"),
    ],
)
def test_invalid_options_are_named(words, message):
    with pytest.raises((InputError, argparse.ArgumentError), match=message):
        create_cameras({"a": ImageMetadata(SIZE)}, parse_options(*words))
