"""Train the two small models beside the network, on a CPU: the semantic head, then the acceptance classifier.

    python pipelines/train_heads.py semantic configs/shipped.toml --data data/train data/labelled --output FILE
    python pipelines/train_heads.py acceptance configs/shipped.toml --data data/train data/labelled --output FILE

The recipe gives the pair sources and the held-out scenes. The outputs replace `semantic_head.safetensors` and
`acceptance.json` in gamma_hloc/weights/.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from tqdm import trange

from gamma_hloc import Matcher
from gamma_hloc.datasets.image_dataset import ImageDataset, select_split
from gamma_hloc.datasets.sources.multiview import MultiviewSource
from gamma_hloc.geometry.coordinates import UNIT_SIZE, ImageSize, make_resize_matrix, transform_points
from gamma_hloc.io.files import write_atomically, write_json
from gamma_hloc.network.config import FINE_STRIDE
from gamma_hloc.network.layers import make_grid
from gamma_hloc.network.semantic import PATCH_SIZE, extract_tokens, load_backbone, resolve_semantic_model
from gamma_hloc.training.acceptance import collect_examples, fit_logistic_model
from gamma_hloc.training.batches import create_sources, sample_batch
from gamma_hloc.training.config import DataConfig, read_config
from gamma_hloc.training.semantic_head import TokenPair, train_semantic_head
from gamma_hloc.utils.process import run_command
from gamma_hloc.utils.settings import require

_SIZE_MULTIPLE = 56  # of both the patch size and the coarse stride
_FLOW_STEP = 4  # between the cached correspondences, in cells of the flow


def sample_token_pairs(dataset: ImageDataset, config: DataConfig, pair_count: int) -> Iterator[TokenPair]:
    config = replace(config, size=-(-config.size // _SIZE_MULTIPLE) * _SIZE_MULTIPLE)
    sources, rng = create_sources(dataset, config, validation=False), np.random.default_rng(0)
    backbone = load_backbone(resolve_semantic_model(), dataset.device)
    to_tokens = make_resize_matrix(ImageSize(PATCH_SIZE, PATCH_SIZE), UNIT_SIZE)
    for _ in trange(pair_count, desc="Caching tokens", unit="pair"):
        batch = sample_batch(rng, sources, config, 1, color=False)
        flow = batch.flow[0, ::_FLOW_STEP, ::_FLOW_STEP]
        ends = _FLOW_STEP * FINE_STRIDE * make_grid(len(flow), len(flow)), flow.flatten(0, 1)
        if (visible := ends[1][:, 0].isfinite()).any():
            tokens0, tokens1 = extract_tokens(backbone, batch.images).half()
            xy0, xy1 = (torch.from_numpy(transform_points(to_tokens, xy[visible].numpy())) for xy in ends)
            yield TokenPair(tokens0, tokens1, xy0, xy1)


def fit_acceptance(dataset: ImageDataset, config: DataConfig, pair_count: int) -> dict[str, dict[str, float]]:
    """Every other pair is labelled; the rest combine images of two different scenes."""
    label_names = select_split(dataset.label_names, config.held_out, validation=False)
    require(len(label_names) >= 2, f"training data {dataset.root} has {len(label_names)} labelled scenes; expected two")
    scenes = MultiviewSource(dataset, label_names, config.size).scenes
    matcher, rng, examples = Matcher(), np.random.default_rng(0), defaultdict(list)
    for index in trange(pair_count, desc="Collecting examples", unit="pair"):
        (names, matches), (others, _) = (
            scenes[i][rng.integers(len(scenes[i]))] for i in rng.permutation(len(scenes))[:2]
        )
        features = [matcher.describe(dataset.get_image(x)) for x in (names[0], (names, others)[index % 2][1])]
        ends = [
            transform_points(make_resize_matrix(UNIT_SIZE, x.image.size), matches[:, i]) for i, x in enumerate(features)
        ]
        for example in collect_examples(matcher, features[0], features[1], None if index % 2 else np.hstack(ends)):
            examples[example.model].append(example)
    return {model: fit_logistic_model(model_examples) for model, model_examples in sorted(examples.items())}


def run(arguments: argparse.Namespace) -> None:
    dataset, config = ImageDataset(arguments.data, torch.device("cpu")), read_config(arguments.config).data
    if arguments.model == "acceptance":
        write_json(arguments.output, fit_acceptance(dataset, config, arguments.pairs))
        return
    head = train_semantic_head(list(sample_token_pairs(dataset, config, arguments.pairs)), arguments.steps)
    with write_atomically(arguments.output) as temporary:
        safetensors.torch.save_file(head.half().state_dict(), temporary)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["semantic", "acceptance"])
    parser.add_argument("config", type=Path, metavar="CONFIG")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--pairs", type=int, default=1000, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=1500, metavar="N", help="of the head (default: %(default)s)")
    arguments = parser.parse_args()
    return run_command(lambda: run(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
