import re

import pytest
from support import ROOT

from gamma_hloc import InputError
from gamma_hloc.training.config import read_config


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid_and_differs_from_the_others(path):
    others = [
        read_config(other) for other in ROOT.glob("configs/**/*.toml") if other != path and other.stem != "keep_1_in_2"
    ]
    assert (read_config(path) in others) == (path.stem == "keep_1_in_2")  # that ablation is the baseline


def test_a_config_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes("\ufeffsteps = 7\r\n[data]\r\nsize = 64\r\n".encode())
    config = read_config(tmp_path / "a.toml", ("data.mix.warps=1",))
    assert (config.steps, config.data.size, config.data.mix.warps) == (7, 64, 1)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[network]\nkeep_fracton = 1", "network.keep_fracton"),
        ("steps = 'x'", "steps"),
        ("steps = ", "line 1"),
        ("network.keep_fraction = 2", "keep_fraction"),
    ],
)
def test_a_bad_config_names_the_option(tmp_path, text, named):
    (tmp_path / "a.toml").write_text(text + "\n")
    with pytest.raises(InputError, match=re.escape(named)):
        read_config(tmp_path / "a.toml")
