"""Jobs whose images share static content."""

import itertools

import numpy as np
import pytest
from PIL import Image
from static_scenes import (
    add_noise,
    add_overlay,
    count_static_matches,
    render_turntable,
    render_unrelated_image,
    shift_image,
)
from support import assert_same_files, make_job, read_matched_points

from gamma_hloc.jobs.driver import run_job
from gamma_hloc.jobs.images import create_image_loader
from gamma_hloc.jobs.job import inspect_images
from gamma_hloc.jobs.journal import Journal


@pytest.fixture(scope="module")
def unrelated():
    return render_unrelated_image()


@pytest.fixture
def views(scene):
    return [view.pixels for view in scene.views.values()]


def save_job(directory, images):
    (directory / "images").mkdir()
    names = [f"view{index}.png" for index in range(len(images))]
    for name, pixels in zip(names, images, strict=True):
        Image.fromarray(pixels).save(directory / "images" / name, compress_level=1)
    return make_job(directory / "images", list(itertools.combinations(names, 2)), directory / "out"), names


def load_masks(directory, images, matcher):
    job, names = save_job(directory, images)
    with Journal(job.journal_directory) as journal:
        loader = create_image_loader(inspect_images(job, names), names, matcher, journal)
    return [loader.load(name).mask for name in names]


def test_overlay_is_masked_only_in_images_that_have_it(views, matcher, tmp_path):
    *masks, clean_mask = load_masks(tmp_path, [*map(add_overlay, views, range(5)), views[0][::-1]], matcher)
    assert clean_mask is None
    for mask in masks:
        assert not mask[20:30, 20:200].any()
        assert mask[70:230].all()


def test_bonnet_is_masked(views, unrelated, matcher, tmp_path):
    images = [add_noise(np.vstack([view[:230], unrelated[230:]]), seed) for seed, view in enumerate(views)]
    for mask in load_masks(tmp_path, images, matcher):
        assert mask[235:].mean() < 0.03
        assert mask[:200].mean() > 0.97


@pytest.mark.parametrize(
    "kind", ["moving camera", "fixed camera", "slow video", "still, then moving", "passing object"]
)
def test_scene_is_not_masked(views, unrelated, matcher, tmp_path, kind):
    noisy = [add_noise(views[0], seed, gain=1 - seed / 8) for seed in range(5)]
    if kind == "passing object":
        for index, pixels in enumerate(noisy):
            pixels[100:210, 100 + 20 * index : 230 + 20 * index] = unrelated[100:210, 100:230]
    images = {
        "moving camera": views,
        "slow video": [shift_image(views[0], 0, scale=1 + 0.004 * index) for index in range(5)],
        "still, then moving": noisy[:3] + views[1:3],
    }.get(kind, noisy)
    assert all(mask is None for mask in load_masks(tmp_path, images, matcher))


def test_turntable_backdrop_is_ignored_in_any_order(views, unrelated, matcher, tmp_path):
    """The last view shares nothing but the backdrop with the first: a single pair would look like a fixed camera."""
    images = [render_turntable(unrelated, views[1], degrees)[0] for degrees in (0, 12, 24)]
    job, names = save_job(tmp_path, [*images, render_turntable(unrelated, views[1][::-1], 0)[0]])
    run_job(job, matcher)
    for pair in job.pairs:
        xy0, xy1 = read_matched_points(job.features, job.matches, pair)
        assert count_static_matches(xy0, xy1) == 0
        assert len(xy0) == 0 if names[-1] in pair else len(xy0) > 100
    run_job(reordered := make_job(job.images, job.pairs[::-1], tmp_path / "reordered", cache_mb=1), matcher)
    assert_same_files(reordered, job)
