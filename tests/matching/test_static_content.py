"""Single pairs with content that is fixed to the image, and pairs whose whole scene is."""

import numpy as np
import pytest
from static_scenes import (
    add_noise,
    add_overlay,
    count_static_matches,
    render_turntable,
    render_unrelated_image,
    shift_image,
)
from support import SMALL_OPTIONS

from gamma_hloc import Matcher, Matches
from gamma_hloc.matching import static_content
from gamma_hloc.matching.preprocessing import load_image

PAIR = "view1.png", "view2.png"


@pytest.fixture(scope="module")
def unrelated():
    return render_unrelated_image()


@pytest.fixture(scope="module")
def plain_matcher():
    return Matcher(**SMALL_OPTIONS, ignore_static_content=False)


@pytest.fixture
def view(scene):
    return scene.views[PAIR[0]].pixels


@pytest.mark.parametrize("opacity", [1.0, 0.8])
def test_overlay_does_not_match_unrelated_images(matcher, plain_matcher, view, unrelated, opacity):
    images = add_overlay(view, 0, opacity), add_overlay(unrelated, 1, opacity)
    assert len(plain_matcher(*images)) > 50
    assert len(matcher(*images)) == 0


def test_overlays_are_masked_at_each_anchor_in_images_of_different_sizes(view, unrelated):
    timestamp, watermark = (
        np.mgrid[x : x + 220 : 10, y : y + 11 : 10].reshape(2, -1).T for x, y in ((15, 18), (135, 274))
    )
    anchored = [(timestamp, (0, 0)), (watermark, (-48, -32))]

    def match_images(image0, image1):
        """Like the search, return the matches of one displacement only."""
        for xy, shift in anchored:
            if len(xy := xy[image0.is_valid(xy) & image1.is_valid(xy + shift)]):
                return Matches.from_points(xy, xy + shift, np.ones(len(xy)))
        return Matches.empty()

    images = load_image(add_overlay(view)), load_image(add_overlay(unrelated[:272, :352]))
    assert len(match_images(*images)) == len(timestamp)
    assert len(static_content.remove_static_matches(match_images(*images), images, match_images)) == 0


def test_overlay_does_not_displace_scene_matches(scene, matcher):
    images = [scene.views[name].pixels for name in PAIR]
    matches = matcher(*map(add_overlay, images))
    assert count_static_matches(matches.xy0, matches.xy1) < 8
    assert len(matches) > 0.6 * len(matcher(*images))
    assert np.median(scene.compute_errors(PAIR, matches.xy0, matches.xy1)) < 0.25


def test_turntable_pair_matches_the_object(matcher, view, unrelated):
    (image0, mask), (image1, _) = (render_turntable(unrelated, view, degrees) for degrees in (0, 12))
    matches = matcher(image0, image1)
    x, y = matches.xy1.round().astype(int).T
    assert len(matches) > 100
    assert mask[y, x].mean() > 0.97


def add_passing_object(pixels, texture, x):
    result = pixels.copy()
    result[100:210, x : x + 130] = texture[100:210, 100:230]
    return result


FIXED_CAMERA_PAIRS = {
    "noise": lambda view, _: (add_noise(view, 0), add_noise(view, 1)),
    "darker with overlay": lambda view, _: (add_overlay(view), add_overlay(add_noise(view, 1, gain=0.15), 1)),
    "passing object": lambda view, other: (add_passing_object(view, other, 120), add_passing_object(view, other, 150)),
    "occluder": lambda view, other: (view, add_passing_object(view, other, 135)),
    "subpixel pan": lambda view, _: (view, shift_image(view, 0.4)),
    "slow pan with overlay": lambda view, _: (add_overlay(view), add_overlay(shift_image(view, 1.2))),
    "slow zoom": lambda view, _: (view, shift_image(view, 0, scale=1.006)),
    "crop": lambda view, _: (view, view[:272, :352]),
}


@pytest.mark.parametrize("kind", FIXED_CAMERA_PAIRS)
def test_fixed_or_slow_camera_keeps_its_matches(matcher, plain_matcher, view, unrelated, kind):
    images = FIXED_CAMERA_PAIRS[kind](view, unrelated)
    expected = plain_matcher(*images)
    assert len(expected) > 300
    np.testing.assert_array_equal(matcher(*images).to_table(), expected.to_table())


def test_clean_pair_is_not_compared_photometrically(scene, matcher, monkeypatch):
    monkeypatch.delattr(static_content, "compute_gradients")
    assert len(matcher(*(scene.images / name for name in PAIR))) > 500
