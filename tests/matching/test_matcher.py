import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import IMAGE_SIZE, SMALL_OPTIONS

from gamma_hloc import InputError, Matcher
from gamma_hloc.datasets.synthetic.demo import render_demo_views
from gamma_hloc.geometry import coordinates

PAIR = "view1.png", "view3.png"


@pytest.fixture(scope="module")
def searching():
    return Matcher(size=400)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "float32"}, {"coarse_rule": "reciprocal"}, {"search": True}, {"batch": 2}], ids=str
)
def test_matches_are_right_to_a_fraction_of_a_pixel(scene, options):
    matches = Matcher(**SMALL_OPTIONS | options)(*(scene.images / name for name in PAIR))
    errors = scene.compute_errors(PAIR, matches.xy0, matches.xy1)
    assert len(matches) > 400
    assert np.median(errors) < 0.2
    assert np.mean(errors[:200] < 1) > np.mean(errors[-200:] < 1)
    assert matches.xy0.dtype == matches.confidence.dtype == np.float32
    assert (np.diff(matches.confidence) <= 0).all()
    assert 0 <= matches.confidence[-1] <= matches.confidence[0] <= 1


def test_the_network_alone_is_good_to_a_pixel(scene):
    matches = Matcher(**SMALL_OPTIONS, verify=False, refine=False)(*(scene.images / name for name in PAIR))[:500]
    assert np.median(scene.compute_errors(PAIR, matches.xy0, matches.xy1)) < 0.8


def test_paths_arrays_and_tensors_give_one_result(scene, matcher):
    paths = [scene.images / name for name in PAIR]
    expected = matcher(*paths).to_table()
    arrays = [scene.views[name].pixels for name in PAIR]
    tensors = [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays]
    for inputs in (
        map(str, paths),
        arrays,
        tensors,
        [t[None] for t in tensors],
        [a / 255 for a in arrays],
        map(Image.open, paths),
    ):
        np.testing.assert_array_equal(matcher(*inputs).to_table(), expected)


@pytest.mark.parametrize("image", [np.zeros((2, 3, 40, 40)), np.zeros(9), np.zeros((0, 5)), np.zeros((9, 9, 9)), None])
def test_what_is_not_one_image_is_refused(matcher, image):
    with pytest.raises(InputError, match="expected one"):
        matcher.describe(image)


def test_an_images_points_do_not_depend_on_its_partner(scene, searching):
    own = searching.describe(scene.images / "view2.png")
    for partner in (scene.views["view0.png"].pixels, np.rot90(scene.views["view4.png"].pixels)):
        matches = searching.match(searching.describe(partner), own)
        assert len(matches) > 200
        assert np.linalg.norm(matches.xy1[:, None] - own.stored_points, axis=2).min(1).max() < 1e-2


@pytest.mark.parametrize(
    "change",
    [
        coordinates.make_rotation_matrix(np.pi / 2),
        coordinates.make_rotation_matrix(np.pi),
        coordinates.make_rotation_matrix(0.8),
        coordinates.make_scaling_matrix(0.35),
        coordinates.make_directional_scaling_matrix(0.35, 0),
    ],
)
def test_the_search_finds_rotations_scales_and_tilts(scene, searching, change):
    image = scene.views["view2.png"].pixels
    warp = coordinates.make_translation_matrix(200, 200) @ change @ coordinates.make_translation_matrix(-200, -152)
    other = cv2.warpPerspective(cv2.GaussianBlur(image, (0, 0), 0.8), warp, (400, 400))
    matches = searching(other, image)
    assert len(matches) > 200
    assert np.median(np.linalg.norm(coordinates.transform_points(warp, matches.xy1) - matches.xy0, axis=1)) < 0.25


def test_windows_add_matches_at_full_resolution(scene):
    paths = [scene.images / name for name in PAIR]
    whole, windowed = (Matcher(size=208, search=False, windows=windows)(*paths) for windows in (False, True))
    assert len(windowed) > 1.3 * len(whole)
    assert np.median(scene.compute_errors(PAIR, windowed.xy0, windowed.xy1)) < 0.3


def test_an_image_matches_itself_exactly(scene, searching):
    matches = searching(scene.images / "view0.png", scene.images / "view0.png")
    assert len(matches) > 0.29 * len(searching.describe(scene.images / "view0.png").stored_points) > 700
    assert np.median(abs(matches.xy0 - matches.xy1)) < 0.02


def test_unrelated_blank_and_tiny_images_have_no_matches(scene, searching):
    image = searching.describe(scene.images / "view0.png")
    noise = np.random.default_rng(0).integers(0, 256, (200, 300), np.uint8)
    for other in (
        render_demo_views(1, IMAGE_SIZE, seed=5)[0].pixels,
        noise,
        np.zeros((100, 100), np.uint8),
        noise[:5],
        noise[:1, :1],
        noise[:17, :16],
    ):
        other = searching.describe(other)
        assert searching.match(image, other).xy0.shape == searching.match(other, image).xy1.shape == (0, 2)


def test_unrelated_real_images_have_no_matches(real_data):
    matcher = Matcher()
    scenes = ("posed/sacre_coeur/images", "posed/lund_door/images", "posed/Herz-Jesus-P8/images", "homography/v_graf")
    images = [matcher.describe(min((real_data / "eval" / scene).glob("*.jpg"))) for scene in scenes]
    assert [len(matcher.match(images[i], images[i - 1])) for i in range(4)] == [0] * 4


def test_two_buildings_that_share_a_turret_have_no_matches(real_data):
    pair = (real_data / "eval/correspondences" / name for name in ("WLABS_kpi/2.jpg", "WGLBS_berlin/1.jpg"))
    assert len(Matcher()(*pair)) == 0


def test_a_misspelt_matcher_option_is_named():
    with pytest.raises(InputError, match=r"'serach'.*'search'"):
        Matcher(serach=False)
