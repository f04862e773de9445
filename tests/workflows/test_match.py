import av
from PIL import Image
from support import IMAGE_SIZE, SMALL_FLAGS, run_cli

from gamma_hloc.io import h5


def test_video_frames_are_matched(scene, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=IMAGE_SIZE.width, height=IMAGE_SIZE.height, bit_rate=10**7)
        for name in scene.names[:4]:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(scene.images / name).convert("RGB"))))
        container.mux(stream.encode())
    assert run_cli("match", tmp_path / "clip.mp4", "--output", tmp_path / "out", "--max-frames", 2, *SMALL_FLAGS) == 0
    ((pair, match_count),) = h5.read_match_counts(tmp_path / "out/matches.h5").items()
    assert all((tmp_path / "out/images" / name).is_file() for name in pair)
    assert match_count > 200


def test_file_that_is_not_a_video_is_refused(scene, tmp_path, capsys):
    assert run_cli("match", scene.images / scene.names[0], "--output", tmp_path) == 1
    assert "neither a directory of images nor a video" in capsys.readouterr().err


def test_database_export_is_checked_before_pair_selection(images, tmp_path, capsys):
    Image.open(images / "view0.png").resize((200, 152)).save(images / "view0.png")
    options = "--database", "--cameras", "shared", "--pairing", "retrieval"
    assert run_cli("match", images, "--output", tmp_path / "out", *options, *SMALL_FLAGS) == 1
    assert "200" in capsys.readouterr().err
    assert not (tmp_path / "out/matches.h5.unfinished").exists()
