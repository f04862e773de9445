import json

import numpy as np
import pycolmap
import pytest
from PIL import Image
from sfm_support import make_pose

from gamma_hloc.io.export import export_model

NAMES = "day 1/é.webp", "day_1/ü.png"
OFFSET = np.array([5e5, 5e6, 0])
CAMERAS = [
    pycolmap.Camera(
        camera_id=1, model="OPENCV", width=160, height=120, params=[130, 135, 86, 55, -0.1, 0.01, 0.002, 0]
    ),
    pycolmap.Camera.create_from_model_name(1, "OPENCV_FISHEYE", 55, 160, 120),
    pycolmap.Camera.create_from_model_name(1, "EQUIRECTANGULAR", 0, 240, 120),
]


def compute_colors(camera, pose):
    """Return an image in which each pixel's colour encodes the world direction of its ray."""
    xy = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height))).reshape(-1, 2) + 0.5
    directions = camera.cam_ray_from_img(xy) @ pose.rotation.matrix()
    return (127.5 + 127.5 * directions).reshape(camera.height, camera.width, 3)


def make_model(camera, image_directory):
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(camera)
    points = np.random.default_rng(0).uniform((-1, -1, 5), (1, 1, 8), (20, 3)) + OFFSET
    for index, name in enumerate(NAMES):
        pose = make_pose(OFFSET + index, -10 * index, 5)
        image = pycolmap.Image(name=name, keypoints=camera.img_from_cam(pose * points), camera_id=1, image_id=index + 1)
        model.add_image_with_trivial_frame(image, pose)
        (image_directory / name).parent.mkdir(parents=True)
        Image.fromarray(compute_colors(camera, pose).round().astype(np.uint8)).save(
            image_directory / name, lossless=True
        )
    for index, xyz in enumerate(points):
        model.add_point3D(xyz, pycolmap.Track([pycolmap.TrackElement(image_id, index) for image_id in (1, 2)]))
    return model


def assert_image_fits_camera(path, camera, pose):
    errors = np.asarray(Image.open(path))[..., :3] - compute_colors(camera, pose)
    assert np.sqrt((errors**2).mean()) < 1.2
    assert abs(errors.mean((0, 1))).max() < 0.25  # half a pixel would give at least 0.45


@pytest.mark.parametrize("camera", CAMERAS, ids=lambda camera: camera.model_name)
def test_the_splat_export_has_centred_pinhole_cameras_and_flat_ascii_names(tmp_path, camera):
    export_model(make_model(camera, tmp_path / "in"), tmp_path / "in", tmp_path / "out", "splat")
    model = pycolmap.Reconstruction(tmp_path / "out/sparse/0")
    assert (model.num_reg_images(), model.num_points3D()) == (12 if camera.is_spherical() else 2, 20)
    assert sorted(image.name for image in model.images.values()) == sorted(
        p.name for p in tmp_path.glob("out/images/*")
    )
    assert model.compute_mean_reprojection_error() < 1e-4
    offset = json.loads((tmp_path / "out/offset.json").read_text())["model_from_export"]
    np.testing.assert_allclose(model.image(1).projection_center() + offset, OFFSET, rtol=0, atol=1e-6)
    for image in model.images.values():
        assert image.name.isascii()
        assert image.camera.model_name == "PINHOLE"
        assert image.camera.params[2:].tolist() == [image.camera.width / 2, image.camera.height / 2]
        assert_image_fits_camera(tmp_path / "out/images" / image.name, image.camera, image.cam_from_world())


def test_the_nerfstudio_export_has_opengl_camera_to_world_poses(tmp_path):
    mask = np.arange(160) < np.full((120, 1), 86)
    export_model(
        make_model(CAMERAS[0], tmp_path / "in"), tmp_path / "in", tmp_path / "out", "nerfstudio", lambda _: mask
    )
    transforms = json.loads((tmp_path / "out/transforms.json").read_text())
    points = pycolmap.Reconstruction()
    points.import_PLY(tmp_path / "out" / transforms["ply_file_path"])
    assert (len(transforms["frames"]), points.num_points3D()) == (2, 20)
    for frame in transforms["frames"]:
        params = [frame[key] for key in ("fl_x", "fl_y", "cx", "cy")]
        camera = pycolmap.Camera(model="PINHOLE", width=frame["w"], height=frame["h"], params=params)
        pose = pycolmap.Rigid3d((np.array(frame["transform_matrix"]) @ np.diag([1, -1, -1, 1]))[:3]).inverse()
        assert_image_fits_camera(tmp_path / "out" / frame["file_path"], camera, pose)
        assert (np.asarray(Image.open(tmp_path / "out" / frame["file_path"]))[..., 3] > 127).mean() == pytest.approx(
            0.5, abs=0.02
        )
        assert all(3 < (pose * point.xyz)[2] < 9 for point in points.points3D.values())
