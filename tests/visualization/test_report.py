import html
import json
import os
import re
import shutil
import subprocess

import cv2
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image

from gamma_hloc.visualization.html import encode_scene
from gamma_hloc.visualization.report import ImageRow, write_report
from gamma_hloc.visualization.thumbnails import make_thumbnail
from gamma_hloc.workflows.report import format_failures, report_localization, report_reconstruction

HOSTILE_NAME = "<img src=x onerror=alert(1)>'\"&{{7}}.png"
# Collects script errors, runs `actions` after the page's own script, and stores their result in the document.
PROBE = """<script>onload = async () => {
  const $ = selector => document.querySelector(selector), result = {};
  const getRows = () => [...$("#images tbody").rows].map(row => [...row.cells].slice(1).map(cell => cell.textContent));
  const countPixels = (canvas, color) => new Uint32Array(
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer
  ).filter(pixel => color ? pixel === color : pixel).length;
  const setValue = (selector, value, type) => Object.assign($(selector), {value}).dispatchEvent(new Event(type));
  try { ACTIONS } catch (error) { errors.push(String(error)); }
  const requests = performance.getEntriesByType("resource");
  document.body.innerText = "RESULT" + JSON.stringify({...result, errors, requests});
}</script>"""


@pytest.fixture
def run_in_chromium(tmp_path):
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")

    def run(page_path, actions):
        listener = "<script>const errors = []; addEventListener('error', e => errors.push(e.message), true)</script>"
        page = page_path.read_text("utf-8").replace("<title>", f"{listener}<title>", 1)
        (path := tmp_path / "probe.html").write_text(page + PROBE.replace("ACTIONS", actions), "utf-8")
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
        flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        command = [executable, *flags, "--window-size=1300,1000", "--dump-dom", path.as_uri()]
        output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
        result = json.loads(html.unescape(re.search("<body>RESULT(.*)</body>", output)[1]))
        assert (result.pop("errors"), result.pop("requests")) == ([], [])
        return result

    return run


def synthesize_model(image_count, database=None):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=image_count, num_points3D=100)
    return pycolmap.synthesize_dataset(options, database)


@pytest.fixture(scope="module")
def reported_output(scene, tmp_path_factory):
    """Five images in the main model and two in another, one blurred image and one with a hostile name."""
    output = tmp_path_factory.mktemp("report")
    with pycolmap.Database.open(output / "database.db") as database:
        main = synthesize_model(7, database)
    other, names = pycolmap.Reconstruction(main), [image.name for _, image in sorted(main.images.items())]
    for image in list(main.images.values()):
        (main if image.name in names[5:] else other).deregister_frame(image.frame_id)
    pixels = scene.views["view0.png"].pixels
    for name in [*names, HOSTILE_NAME]:
        Image.fromarray(pixels).save(output / name)
    Image.fromarray(cv2.GaussianBlur(pixels, None, 4)).save(output / "blurred.png")
    unregistered = dict.fromkeys(names[5:], "in another model")
    unregistered |= dict.fromkeys(["blurred.png", HOSTILE_NAME], "no verified pair")
    metrics = {"images": 9, "registered": 5, "unregistered": unregistered}
    return output, names, report_reconstruction(output, output, {"sparse": main, "sparse-1": other}, metrics)


def test_facts_name_each_failure_and_its_reason(reported_output):
    _, names, facts = reported_output
    records = json.loads(json.dumps(facts))["image_status"]
    assert facts["failed"] == sorted([*names[5:], "blurred.png", HOSTILE_NAME])
    assert records["blurred.png"]["reason"] == "blurred; no verified pair"
    assert records[HOSTILE_NAME]["reason"] == "no verified pair"
    assert (records[names[6]]["status"], records[names[6]]["model"]) == ("in another model", "sparse-1")
    assert (records[names[0]]["reason"], records[names[0]]["verified_pairs"]) == (None, 6)


def test_page_draws_filters_and_selects(reported_output, run_in_chromium):
    output, names, _ = reported_output
    result = run_in_chromium(
        output / "report.html",
        """
        result.rows = getRows();
        result.thumbnailCount = document.querySelectorAll("#images img[src^='data:image/webp']").length;
        result.pixels = [countPixels($("#viewer")), countPixels($("#graph"))];
        setValue("#search", "BLURRED;", "input");
        result.found = getRows();
        setValue("#search", "", "input");
        setValue("#status", "in another model", "change");
        $("#images tbody tr").click();
        result.model = $("#model").value;
        result.selectedPixels = countPixels($("#viewer"), 0xff4de1ff);
        """,
    )
    assert [row[0] for row in result["rows"]] == [*names[5:], HOSTILE_NAME, "blurred.png", *names[:5]]
    assert result["thumbnailCount"] == 9
    assert min(result["pixels"]) > 1000
    assert [row[:3] for row in result["found"]] == [["blurred.png", "not registered", "blurred; no verified pair"]]
    assert result["model"] == "sparse-1 (2)"
    assert result["selectedPixels"] > 50


def test_page_without_a_model_shows_the_error(reported_output, tmp_path, run_in_chromium):
    images, names, _ = reported_output
    shutil.copy(images / "database.db", tmp_path)
    facts = report_reconstruction(images, tmp_path, {}, {"unregistered": dict.fromkeys(names, "rotation")}, "<b>none")
    assert facts["failed"] == names
    assert (tmp_path / "database.db").read_bytes() == (images / "database.db").read_bytes()
    actions = '$("#images tbody tr").click(); result.error = $(".error").textContent; result.count = getRows().length;'
    assert run_in_chromium(tmp_path / "report.html", actions) == {"error": "<b>none", "count": 7}


def test_localization_page_separates_a_query_from_its_namesake(reported_output, tmp_path, run_in_chromium):
    images, names, _ = reported_output
    model = synthesize_model(7)
    records = {
        names[0]: {"reason": None, "inliers": 90, "references": {names[0]: 90}},
        "blurred.png": {"reason": "no map image matches it", "inliers": 0, "references": {names[1]: 0}},
    }
    report_localization(images, tmp_path, model, {names[0]: model.image(2).cam_from_world()}, {"queries": records})
    actions = "Object.assign(result, {rows: getRows(), count: viewer.cameras.size, pixels: countPixels($('#graph'))});"
    result = run_in_chromium(tmp_path / "localization.html", actions)
    assert [row[:3] for row in result["rows"]] == [
        ["blurred.png", "failed", "blurred; no map image matches it"],
        [names[0], "localised", ""],
    ]
    assert result["count"] == 8
    assert result["pixels"] == pytest.approx(720**2 * (1 / 2 + 1 / 14), rel=0.01)  # one failed row, and one cell


def test_page_of_5000_images_shows_one_page_of_rows(scene, tmp_path, run_in_chromium):
    names = [f"</script>{index}" for index in range(5000)]
    webp = make_thumbnail(scene.images / "view0.png").webp
    poses = {name: pycolmap.Rigid3d(pycolmap.Rotation3d(), np.array([i / 1000, 0, 0])) for i, name in enumerate(names)}
    write_report(
        tmp_path / "report.html",
        title="large",
        summary={},
        rows=[ImageRow(name=n, status="ok", reason=None, values={"n": i}, thumbnail=webp) for i, n in enumerate(names)],
        scenes=[encode_scene("sparse", synthesize_model(2), 1000, poses)],
        inlier_counts={(name, names[index - step]): 100 for index, name in enumerate(names) for step in range(1, 13)},
    )
    assert (tmp_path / "report.html").stat().st_size < 20e6
    result = run_in_chromium(
        tmp_path / "report.html",
        """
        $("#images th:last-child button").click();
        $("#images th:last-child button").click();
        $("#next").click();
        Object.assign(result, {rows: getRows(), range: $("#range").textContent});
        """,
    )
    assert (len(result["rows"]), result["rows"][0][0], result["range"]) == (50, names[4949], "51 to 100 of 5000")


def test_scene_in_utm_equals_the_scene_at_the_origin():
    model = synthesize_model(3)
    expected = encode_scene("", model, 1000)["cameras"]
    model.transform(pycolmap.Sim3d(1, pycolmap.Rotation3d(), np.array([5e5, 5e6, 0])))
    actual = encode_scene("", model, 1000)["cameras"]
    np.testing.assert_allclose(*([camera["center"] for camera in cameras] for cameras in (actual, expected)), atol=1e-4)


def test_thumbnail_is_upright_and_measures_motion_blur(scene, tmp_path):
    pixels, exif = scene.views["view0.png"].pixels, Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(cv2.blur(pixels, (21, 1))).save(tmp_path / "moved.jpg", exif=exif, quality=95)
    thumbnail = make_thumbnail(tmp_path / "moved.jpg")
    assert cv2.imdecode(np.frombuffer(thumbnail.webp, np.uint8), cv2.IMREAD_COLOR).shape == (64, 49, 3)
    assert thumbnail.edge_width > 1.5 * make_thumbnail(scene.images / "view0.png").edge_width


def test_terminal_lines_are_escaped_and_bounded():
    assert format_failures("failed", {"é\x1b[2J\n.jpg": "blurred"}) == "failed: é\\x1b[2J\\n.jpg (blurred)\n"
    assert format_failures("failed", {}) == ""
    assert format_failures("failed", dict.fromkeys(range(5000), "x")).endswith("4800 more, listed in the report\n")
