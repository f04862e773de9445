"""The documented examples: Python blocks run, and every command line parses."""

import re
import shlex
import shutil
from importlib.util import find_spec

import pytest
from support import ROOT, SMALL_FLAGS, run_cli, write_pairs

from gamma_hloc.cli.parser import build_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


@pytest.mark.parametrize("code", find_code_blocks("python"))
def test_python_examples_run(code, scene, tmp_path, monkeypatch, request):
    for package in ("hloc", "vismatch"):
        if re.search(rf"\b{package}\b", code) and not find_spec(package):
            pytest.skip(f"{package} is not installed")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scene.images, "gamma-demo/images")
    write_pairs(tmp_path / "gamma-demo/matches.pairs.txt", scene.pairs)
    if "Localizer" in code:
        shutil.copytree(request.getfixturevalue("completed_job").matches.parent, "map")
        assert run_cli("reconstruct", scene.images, "--poses", scene.model, "--output", "map", *SMALL_FLAGS) == 0
        shutil.copy(scene.images / "view1.png", "query.png")
    names = {}
    exec(code, names)
    assert {"matches", "model"} & set(names) or names["result"].cam_from_world is not None


@pytest.mark.parametrize("code", find_code_blocks("sh"))
def test_commands_parse(code):
    for line in re.findall(r"(?:^|&& |bin/)gamma-hloc (.*)", code.replace("\\\n", " "), re.MULTILINE):
        assert build_parser().parse_args(shlex.split(line, comments=True)).command == line.split()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
