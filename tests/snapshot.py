"""The regression snapshot: matches and losses on synthetic images, in float32 on the CPU.

After an intended change of the weights, the search or a loss, regenerate it with `python tests/snapshot.py`.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from gamma_hloc import Matcher
from gamma_hloc.datasets.image_dataset import ImageDataset
from gamma_hloc.datasets.synthetic.demo import render_demo_views
from gamma_hloc.geometry import coordinates
from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.network.config import JAMMA_CONFIG, NetworkConfig
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.weights import DEFAULT_WEIGHTS_PATH, load_network, save_network
from gamma_hloc.training.batches import create_sources, sample_batch
from gamma_hloc.training.config import DataConfig, LossConfig, Mix
from gamma_hloc.training.objective import Objective

SNAPSHOT_PATH = Path(__file__).parent / "data" / "snapshot.npz"
STORED_MATCH_COUNT = 200  # the most confident matches of each case
RANDOM_NETWORKS = {
    "paper": NetworkConfig(coarse_width=64, fine_width=32),
    "jamma": replace(JAMMA_CONFIG, coarse_width=64, fine_width=32, coarse_temperature=1e-3, fine_temperature=1e-4),
}


def render_images():
    return [view.pixels for view in render_demo_views(5, ImageSize(400, 304))]


def make_random_network(config):
    """Return a seeded network in which no residual branch is zero."""
    torch.manual_seed(0)
    network = GamMa(config).eval()
    for parameter in network.parameters():
        parameter.detach().add_(0.02 * torch.randn(parameter.shape))
    return network


def warp_image(image, matrix):
    homography = (
        coordinates.make_translation_matrix(200, 200) @ matrix @ coordinates.make_translation_matrix(-200, -152)
    )
    return cv2.warpPerspective(cv2.GaussianBlur(image, (0, 0), 0.8), homography, (400, 400))


def compute_matches(precision="float32"):
    """Return the (M, 5) rows of xy0, xy1 and confidence for each case."""
    images = render_images()
    pair, center = (images[1], images[3]), images[2]
    unverified = {"search": False, "verify": False, "refine": False}
    cases = {
        "search": ({}, pair),
        "rotation": ({}, (warp_image(center, coordinates.make_rotation_matrix(0.8)), center)),
        "scale": ({}, (warp_image(center, coordinates.make_scaling_matrix(0.35)), center)),
        "tilt": ({}, (warp_image(center, coordinates.make_directional_scaling_matrix(0.35, 0)), center)),
        "single_pass": ({"search": False}, pair),
        "reciprocal": ({"search": False, "coarse_rule": "reciprocal"}, pair),
        "windows": ({"search": False, "size": 208, "windows": True}, pair),
        "unverified": (unverified, pair),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, config in RANDOM_NETWORKS.items():
            save_network(make_random_network(config), path := Path(directory, f"{name}.safetensors"))
            options = {"weights": path, "size": 192, "coarse_rule": "union" if name == "jamma" else "mutual"}
            cases[name] = unverified | options, pair
        return {
            name: Matcher(device="cpu", precision=precision, **{"size": 400} | options)(*inputs).to_table()[:, :5]
            for name, (options, inputs) in cases.items()
        }


def compute_losses():
    """Return every term of the objective, and the norm of its gradient, for each network."""
    networks = {name: make_random_network(config) for name, config in RANDOM_NETWORKS.items()}
    config, losses = DataConfig(size=128, mix=Mix(warps=1, rooms=1, aligned=1)), {}
    with tempfile.TemporaryDirectory() as directory:
        (scene := Path(directory, "aligned", "scene")).mkdir(parents=True)
        for divisor in (1, 2):
            Image.fromarray(render_images()[0] // divisor).save(scene / f"{divisor}.png")
        sources = create_sources(ImageDataset([Path(directory)], torch.device("cpu")), config, validation=False)
        for name, network in (networks | {"shipped": load_network(DEFAULT_WEIGHTS_PATH)}).items():
            batch = sample_batch(np.random.default_rng(0), sources, config, 6, network.trunk.color)
            terms = Objective(network, LossConfig(), torch.float32)(batch, 0)
            terms["loss"].backward()
            gradients = [x.grad.flatten() for x in network.parameters() if x.grad is not None]
            terms["gradient_norm"] = torch.cat(gradients).norm()
            losses |= {f"{name}/{term}": value.item() for term, value in terms.items()}
    return losses


def write_snapshot():
    arrays = {f"losses/{name}": value for name, value in compute_losses().items()}
    for name, rows in compute_matches().items():
        arrays |= {f"matches/{name}": rows[:STORED_MATCH_COUNT], f"counts/{name}": len(rows)}
    np.savez_compressed(SNAPSHOT_PATH, **arrays)


if __name__ == "__main__":
    write_snapshot()
