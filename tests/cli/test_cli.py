import pytest
from support import SMALL_FLAGS, run_cli, run_python, write_pairs

from gamma_hloc import InputError
from gamma_hloc.cli import execute
from gamma_hloc.retrieval import descriptors


def test_errors_are_one_line_that_names_the_cause(scene, tmp_path, capsys):
    (tmp_path / "bad.safetensors").write_text("no")
    pairs = write_pairs(tmp_path / "pairs.txt", [("view0.png", "gone.png")])
    cases = {
        "gone.png": ["--pairs", pairs],
        "gama": ["--conf", "gama"],
        "bad.safetensors": ["--weights", tmp_path / "bad.safetensors"],
        "absent.safetensors": ["--weights", "absent.safetensors"],
        "sise": ["--set", "sise=400"],
        "cuda:99": ["--device", "cuda:99"],
        "covisible-in": ["--pairing", "covisibility"],
    }
    for named, flags in cases.items():
        assert run_cli("match", scene.images, "--output", tmp_path / "out", *flags) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert named in line
    with pytest.raises(SystemExit):
        run_cli("match", scene.images, "--output", tmp_path / "out", "--overwite")
    assert "--overwite" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_large_directory_never_starts_a_quadratic_job_by_default(scene, tmp_path, monkeypatch):
    for index in range(201):
        (tmp_path / f"{index}.png").symlink_to(scene.images / scene.names[0])

    def stop_at_retrieval(*arguments, **options):
        raise InputError("pairs are selected by retrieval")

    monkeypatch.setattr(descriptors, "extract_coarse_view", stop_at_retrieval)
    with pytest.raises(InputError, match="selected by retrieval"):
        execute(["reconstruct", str(tmp_path), "--output", str(tmp_path / "out"), *SMALL_FLAGS])


def test_start_up_and_help_import_nothing_heavy():
    code = "import sys, gamma_hloc.cli as c; c.build_parser(); print({'torch', 'numpy', 'numba'} & set(sys.modules))"
    assert run_python("-c", code).stdout.strip() == "set()"
    at_start = run_python(
        "-c", "import sys; print(sorted(name for name in sys.modules if 'gamma_hloc' in name))"
    ).stdout
    assert at_start.strip() == "['gamma_hloc', 'gamma_hloc.hook']"
