"""Frame extraction from encoded clips whose camera motion is known."""

import itertools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorTrc
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gamma_hloc import InputError
from gamma_hloc.io.frame_selection import MotionTracker, select_frames
from gamma_hloc.io.video import extract_frames, is_video
from gamma_hloc.io.video_decoding import VideoDecoder, tone_map

WIDTH, HEIGHT = 256, 192
CODEC_OPTIONS = {
    "libx264": {"crf": "18", "preset": "veryfast", "g": "12"},
    "libx265": {"x265-params": "crf=18:keyint=12:open-gop=1:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx": {"b": "2M", "g": "12", "deadline": "realtime"},
}


def make_texture(seed, width=1400):
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.normal(size=(240 // cell, width // cell, 3)), (width, 240), interpolation=cv2.INTER_CUBIC)
        for cell in (3, 8, 24)
    ]
    return (128 + 25 * (layers[0][..., :1] + layers[1][..., :1] + layers[2])).clip(0, 255).astype(np.uint8)


TEXTURE = make_texture(0)


def render_pan(offsets, texture=TEXTURE):
    return [texture[20 : 20 + HEIGHT, int(offset) : int(offset) + WIDTH] for offset in offsets]


def write_video(
    path, frames, codec="libx264", *, times=None, rotation=None, transfer=None, audio=False, aspect=1, options=None
):
    with av.open(str(path.absolute()), "w", options=options) as container:
        audio_stream = container.add_stream("aac", rate=8000) if audio else None
        stream = container.add_stream(codec, rate=30, options=CODEC_OPTIONS[codec])
        context = stream.codec_context
        context.width, context.height = WIDTH, HEIGHT
        context.pix_fmt = "yuv420p10le" if transfer else "yuv420p"
        context.time_base, context.sample_aspect_ratio = Fraction(1, 30), Fraction(aspect)
        context.colorspace = 9 if transfer else 1  # BT.2020 or BT.709
        if transfer:
            context.color_trc, context.color_primaries = transfer, 9
        if rotation:
            stream.set_display_rotation(*rotation)
        for time, pixels in zip(times or itertools.count(), frames, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb48le" if transfer else "rgb24")
            frame = frame.reformat(format=context.pix_fmt, dst_colorspace=context.colorspace, dst_color_range="MPEG")
            frame.pts, frame.time_base = time, context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode())
    return path


def get_indices(names):
    return [int(name.removeprefix("frame_").removesuffix(".jpg")) for name in names]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.jpg")}


def assert_frames_equal(directory, names, expected_frames, tolerance=4):
    for name, index in zip(names, get_indices(names), strict=True):
        pixels = np.asarray(Image.open(directory / name), float)
        assert pixels.shape == expected_frames[index].shape
        assert abs(cv2.blur(pixels - expected_frames[index], (2, 2))).mean() < tolerance


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    frames = render_pan(range(0, 900, 9))
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", frames, options={"movflags": "faststart"})


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("12:30 é.MP4", "libx264", {"audio": True}),
        ("clip.mov", "libx265", {}),
        ("clip.mkv", "libx264", {"times": [index + index**2 // 20 for index in range(40)]}),
        ("clip.webm", "libvpx", {}),
        ("clip.mts", "libx264", {}),
        ("clip.avi", "libx264", {}),
        ("clip.hevc", "libx265", {}),
    ],
)
def test_containers_and_codecs(tmp_path, monkeypatch, caplog, name, codec, options):
    frames = render_pan(range(0, 360, 9))
    assert is_video(write_video(tmp_path / name, frames, codec, **options))
    monkeypatch.chdir(tmp_path)
    names = extract_frames(name, "frames")
    assert names == sorted(read_files(tmp_path / "frames"))
    assert 10 <= len(names) <= 25
    assert_frames_equal(tmp_path / "frames", names, frames)
    assert not caplog.records


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    """FFmpeg's angle is counterclockwise, and the flip follows the rotation."""
    frames = render_pan(range(0, 45, 9))
    names = extract_frames(write_video(tmp_path / "a.mp4", frames, rotation=(degrees, mirrored)), tmp_path)
    expected = [np.rot90(frame, degrees // 90)[:, :: -1 if mirrored else 1] for frame in frames]
    assert_frames_equal(tmp_path, names, expected)


def test_anamorphic_frames_get_square_pixels(tmp_path):
    names = extract_frames(write_video(tmp_path / "a.mp4", render_pan(range(0, 45, 9)), aspect=1.5), tmp_path)
    assert Image.open(tmp_path / names[0]).size == (1.5 * WIDTH, HEIGHT)


def encode_hdr(srgb, transfer):
    """The inverse EOTFs of ITU-R BT.2100, with sRGB white at 203 nits."""
    signal = srgb / 255
    linear = np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    nits = 203 * linear @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]).T
    if transfer == ColorTrc.SMPTE2084:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        scene = (nits / 1000) ** (1 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return (65535 * signal).round().astype(np.uint16)


@pytest.mark.parametrize("transfer", [ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67])
def test_ten_bit_hdr_is_tone_mapped(tmp_path, transfer):
    frames = render_pan(range(0, 90, 9))
    hdr_frames = [encode_hdr(frame, transfer) for frame in frames]
    names = extract_frames(write_video(tmp_path / "a.mov", hdr_frames, "libx265", transfer=transfer), tmp_path)
    assert_frames_equal(tmp_path, names, frames, tolerance=7)
    midtones = frames[0].clip(0, 180)
    np.testing.assert_allclose(tone_map(encode_hdr(midtones, transfer), transfer), midtones, atol=1)
    ramp = tone_map(np.linspace(0, 65535, 300).astype(np.uint16).reshape(1, 100, 3)[..., [0, 0, 0]], transfer)
    assert (np.diff(ramp[0, :, 0].astype(int)) >= 0).all()
    assert ramp[0, 90, 0] > ramp[0, 75, 0]


def select_from_pixels(frames):
    tracker = MotionTracker()
    motion, sharpness, _ = np.array([tracker.update(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)) for frame in frames]).T
    return select_frames(motion, sharpness)


def test_spacing_is_even_through_slow_pans_pauses_and_exposure_changes():
    pause = 200 + np.random.default_rng(0).integers(-3, 4, 150)
    offsets = np.concatenate([np.arange(0, 200), pause, np.arange(200, 1000, 8)])
    gains = 0.75 + 0.25 * np.cos(np.arange(len(offsets)) / 9)
    frames = [(frame * gain).astype(np.uint8) for frame, gain in zip(render_pan(offsets), gains, strict=True)]
    steps = np.diff(offsets[select_from_pixels(frames)]) / WIDTH
    assert 0.06 < steps.min() < steps.max() < 0.2


def test_blurred_and_blank_frames_are_not_selected():
    frames = render_pan(range(0, 900, 5))
    is_unusable = [index % 3 > 0 or 90 <= index < 102 for index in range(len(frames))]
    frames = [cv2.blur(frame, (9, 3)) if blur else frame for frame, blur in zip(frames, is_unusable, strict=True)]
    noise = list(np.random.default_rng(0).normal(12, 2, (8, HEIGHT, WIDTH, 3)).astype(np.uint8))
    indices = np.array(select_from_pixels(noise + frames + noise)) - len(noise)
    assert 0 <= indices[0] < 10
    assert len(frames) - 10 < indices[-1] < len(frames)
    assert not np.take(is_unusable, indices).any()


def test_parallax_selects_frames_where_most_of_the_image_is_static():
    frames = [TEXTURE[:HEIGHT, :WIDTH].copy() for _ in range(200)]
    for frame, foreground in zip(frames, render_pan(range(500, 700)), strict=True):
        frame[30:160, 60:190] = foreground[30:160, 60:190]
    assert 12 <= len(select_from_pixels(frames)) <= 35


def test_every_frame_is_selected_when_frames_are_too_far_apart_to_track():
    assert select_from_pixels(render_pan(range(0, 1100, 150))) == list(range(8))


def test_blurred_start_of_a_short_clip_is_skipped():
    assert select_frames(np.arange(20) / 10, np.where(np.arange(20) < 3, 0.5, 1))[0] == 3


@given(st.lists(st.tuples(st.floats(0, 1.5), st.floats(0, 9)), min_size=1, max_size=300), st.integers(2, 400))
def test_selection_is_ordered_usable_and_bounded(measurements, max_frames):
    steps, sharpness = np.array(measurements).T
    indices = select_frames(steps.cumsum(), sharpness, max_frames)
    assert indices == sorted(set(indices))
    assert sharpness.any() <= len(indices) <= max_frames
    assert sharpness[indices].all()


@pytest.mark.parametrize(
    ("codec", "method", "call_count"), [("libx264", "to_gray", 1), ("libx265", "to_gray", 30), ("libx265", "to_rgb", 9)]
)
def test_interrupted_extraction_resumes(tmp_path, monkeypatch, codec, method, call_count):
    path = write_video(tmp_path / "a.mp4", render_pan(range(0, 360, 9)), codec)
    expected_names = extract_frames(path, tmp_path / "expected")
    original, calls = getattr(VideoDecoder, method), []

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == call_count:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(VideoDecoder, method, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        extract_frames(path, tmp_path / "resumed")
    assert extract_frames(path, tmp_path / "resumed") == expected_names
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "expected")
    assert len(calls) <= (40 if method == "to_gray" else len(expected_names)) + 6


def test_rerun_decodes_nothing(clip, tmp_path, monkeypatch):
    names = extract_frames(clip, tmp_path)
    monkeypatch.delattr(VideoDecoder, "decode")
    assert extract_frames(clip, tmp_path) == names


def test_damaged_checkpoint_is_named(clip, tmp_path):
    (tmp_path / ".frames.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"\.frames\.npz is damaged"):
        extract_frames(clip, tmp_path)


def test_max_frames_covers_the_whole_clip_and_replaces_the_selection(clip, tmp_path):
    extract_frames(clip, tmp_path)
    names = extract_frames(clip, tmp_path, max_frames=8)
    assert names == sorted(read_files(tmp_path))
    assert 6 <= len(names) <= 8
    assert get_indices(names)[-1] > 80


def test_other_videos_and_users_files_are_not_overwritten(clip, tmp_path):
    frames, output = render_pan(range(0, 90, 9), make_texture(1)), tmp_path / "out"
    other = write_video(tmp_path / "other.mp4", frames)
    first_name = extract_frames(clip, output)[0]
    (output / "frame_999999.jpg").write_text("user")
    before = read_files(output)
    with pytest.raises(InputError, match=r"another video.*--overwrite"):
        extract_frames(other, output)
    assert read_files(output) == before
    names = extract_frames(other, output, overwrite=True)
    assert sorted(read_files(output)) == [*names, "frame_999999.jpg"]
    assert_frames_equal(output, names, frames)
    (tmp_path / first_name).write_text("user")
    with pytest.raises(InputError, match="not written by gamma-hloc"):
        extract_frames(clip, tmp_path, overwrite=True)
    assert (tmp_path / first_name).read_text() == "user"


def test_truncated_video_gives_its_complete_frames_and_a_warning(clip, tmp_path, caplog):
    (path := tmp_path / "truncated.mp4").write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    names = extract_frames(path, tmp_path)
    assert "truncated.mp4 is truncated" in caplog.text
    assert 35 < get_indices(names)[-1] < 60
    assert_frames_equal(tmp_path, names, render_pan(range(0, 900, 9)))


def test_damaged_data_does_not_end_the_video(clip, tmp_path, caplog):
    data = bytearray(clip.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    (tmp_path / "a.mp4").write_bytes(data)
    names = extract_frames(tmp_path / "a.mp4", tmp_path)
    assert "a.mp4 is damaged" in caplog.text
    texture = cv2.cvtColor(TEXTURE[20 : 20 + HEIGHT], cv2.COLOR_RGB2GRAY)
    images = [cv2.imread(str(tmp_path / name), cv2.IMREAD_GRAYSCALE) for name in names]
    correlations = np.array([cv2.matchTemplate(texture, image, cv2.TM_CCOEFF_NORMED)[0] for image in images])
    assert correlations.max(1).min() > 0.98
    assert correlations[-1].argmax() > 850


def test_unusable_videos_are_named_with_the_cause(tmp_path):
    write_video(tmp_path / "static.mp4", render_pan([0, 1, 0, 1] * 5))
    write_video(tmp_path / "black.mp4", [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * 5)
    write_video(tmp_path / "audio.mp4", [], audio=True)
    (tmp_path / "no-index.mp4").write_bytes((tmp_path / "static.mp4").read_bytes()[:5000])
    (tmp_path / "empty.mp4").touch()
    causes = {
        "static": "does not move",
        "black": "blank",
        "audio": "no video stream",
        "no-index": "truncated",
        "empty": "not a video",
        "missing": "No such file",
    }
    for stem, cause in causes.items():
        with pytest.raises(InputError, match=cause) as error:
            extract_frames(tmp_path / f"{stem}.mp4", tmp_path / "out")
        assert f"{stem}.mp4" in str(error.value)
