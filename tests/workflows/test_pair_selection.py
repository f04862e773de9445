import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import IMAGE_SIZE, make_job

from gamma_hloc.datasets.synthetic.demo import render_demo_views
from gamma_hloc.jobs.driver import run_job
from gamma_hloc.pairs.generation import get_image_names
from gamma_hloc.workflows import indexing, pair_selection
from gamma_hloc.workflows.pair_selection import PairSelectionOptions, select_pairs


@pytest.fixture(scope="module")
def mixed_images(scene, tmp_path_factory):
    """Three views each of scenes `a` and `b`, in alternating name order. 4a.png is upside down."""
    directory = tmp_path_factory.mktemp("mixed")
    other_views = render_demo_views(5, IMAGE_SIZE, seed=5)
    for index in range(3):
        pixels = scene.views[f"view{index + 1}.png"].pixels
        Image.fromarray(np.rot90(pixels, 2 * (index == 2))).save(directory / f"{2 * index}a.png")
        Image.fromarray(other_views[index + 1].pixels).save(directory / f"{2 * index + 1}b.png")
    return directory


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def test_index_separates_scenes_and_is_cached(mixed_images, matcher, tmp_path, monkeypatch):
    images = shutil.copytree(mixed_images, tmp_path / "images")
    names = sorted(path.name for path in images.iterdir())
    index = indexing.index_images(images, names, matcher, tmp_path / "cache")
    for row, name in enumerate(names):
        assert {names[other][1] for other in np.argsort(-index.compute_scores(row))[:3]} == {name[1]}
    decoded = record_calls(monkeypatch, indexing, "load_image")
    Image.open(images / names[0]).rotate(5).save(images / names[0])
    (images / "damaged.png").write_bytes((images / names[1]).read_bytes()[:500])
    updated = indexing.index_images(images, [*names, "damaged.png"], matcher, tmp_path / "cache")
    assert sorted(path.name for path, _ in decoded) == [names[0], "damaged.png"]
    np.testing.assert_array_equal(updated.compute_scores(1)[1:], [*index.compute_scores(1)[1:], 0])


def test_two_rounds_match_each_pair_once_and_resume(mixed_images, matcher, tmp_path, monkeypatch):
    matched = record_calls(monkeypatch, matcher, "match")
    options = PairSelectionOptions(neighbor_count=2, max_exhaustive_images=5)
    pairs = select_pairs(make_job(mixed_images, (), tmp_path), matcher, options)
    assert {("1b.png", "3b.png"), ("1b.png", "5b.png"), ("3b.png", "5b.png"), ("0a.png", "2a.png")} <= set(pairs)
    assert len(get_image_names(pairs)) == 6
    assert 5 <= len(matched) < len(pairs) < 15
    run_job(make_job(mixed_images, pairs, tmp_path), matcher)
    assert select_pairs(make_job(mixed_images, (), tmp_path), matcher, options) == pairs
    assert len(matched) == len(pairs)


def test_small_set_gets_all_pairs_without_an_index(images, matcher):
    (images / "out").mkdir()
    shutil.copy(images / "view0.png", images / "out/figure.png")
    assert len(select_pairs(make_job(images, (), images / "out"), matcher, PairSelectionOptions())) == 10
    assert not (images / "out" / indexing.CACHE_DIRECTORY_NAME).exists()


def test_gps_tags_become_metric_positions(tmp_path):
    for name, seconds in (("a.jpg", 0.0), ("b.jpg", 1.0)):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (45.0, 0.0, seconds), 3: "E", 4: (7.0, 0.0, 0.0)})
        Image.new("L", (32, 32)).save(tmp_path / name, exif=exif)
    Image.new("L", (32, 32)).save(tmp_path / "c.jpg")
    positions = pair_selection._read_positions(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    assert np.linalg.norm(positions[0] - positions[1]) == pytest.approx(30.87, abs=0.01)
    assert np.isnan(positions[2]).all()
    assert pair_selection._read_positions(tmp_path, ["c.jpg"]) is None
