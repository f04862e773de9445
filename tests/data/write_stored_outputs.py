"""Write `stored_<commit>.zip`, the files that an earlier commit leaves on a user's disk.

This script calls the API of commits 6dfa983 and a62e36b, and does not run against later ones:

    mkdir /tmp/old && git archive 6dfa983 | tar -x -C /tmp/old
    PYTHONPATH=/tmp/old python tests/data/write_stored_outputs.py tests/data/stored_6dfa983.zip
"""

import json
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from gamma_hloc import Matcher
from gamma_hloc.coordinates import ImageSize
from gamma_hloc.jobs import driver
from gamma_hloc.jobs.job import Job
from gamma_hloc.synthetic.demo import demo_shots
from gamma_hloc.training.config import read_config
from gamma_hloc.training.trainer import Run, train

PAIRS = [("view0.png", "view1.png"), ("sub/view2.png", "view0.png"), ("view1.png", "sub/view2.png")]
RECIPE = """\
steps = 3
batch = 1
optimizer = "muon"
warmup_steps = 1
validation_pairs = 0
precision = "float32"

[network]
coarse_width = 32
fine_width = 16
mixer_layers = 1

[data]
size = 64
mix = { warps = 1.0 }
"""
PERIOD = 61


def write_images(directory):
    (directory / "sub").mkdir(parents=True)
    for name, view in zip(["view0.png", "view1.png", "sub/view2.png"], demo_shots(7, ImageSize(192, 144)), strict=False):
        Image.fromarray(view.pixels).convert("L").save(directory / name)


def write_jobs(root):
    """Write a completed job, and one that was interrupted before it wrote its h5 files."""
    matcher = Matcher(size=192, search=False, precision="float32")
    completed, interrupted = (
        Job(images=root / "images", pairs=PAIRS, features=path / "features.h5", matches=path / "matches.h5")
        for path in (root / "completed", root / "interrupted")
    )
    driver.run_job(completed, matcher)
    with mock.patch.object(driver, "_write", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        driver.run_job(interrupted, matcher)
    return matcher.digest


def write_training_state(root):
    """Train for one step, then make every tensor periodic so that the archive compresses to a few kilobytes."""
    (root / "recipe.toml").write_text(RECIPE)
    config = read_config(root / "recipe.toml")
    train(config, [root / "images"], root / "run", minutes=0, device="cpu")
    state = Run(config, root / "run", torch.device("cpu"))
    moments = [x for part in state.optimizer.parts for entry in part.state.values() for x in entry.values()]
    for tensor in [*state.network.state_dict().values(), *moments]:
        storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        storage.copy_(torch.from_numpy(np.resize(storage[:PERIOD].numpy(), len(storage))))
    state.save()
    return [name for name, _ in state.network.named_parameters()]


def main(archive_path):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_images(root / "images")
        manifest = {"pairs": PAIRS, "job_digest": write_jobs(root), "parameter_names": write_training_state(root)}
        manifest["matcher_digest"] = Matcher(weights=root / "run/weights.safetensors").digest
        (root / "manifest.json").write_text(json.dumps(manifest))
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_LZMA) as archive:
            for path in sorted(root.rglob("*")):
                if path.is_file() and path.suffix != ".lock" and path.name not in ("curves.png", "matches.png"):
                    archive.write(path, path.relative_to(root))


if __name__ == "__main__":
    main(sys.argv[1])
