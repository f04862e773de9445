"""The initial weights of a training run."""

import logging
import pickle
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.weights import read_weights, resolve_weights_path
from gamma_hloc.training.config import TrainConfig
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require

logger = logging.getLogger(__name__)
PRETRAINED_TRUNKS = {
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "convnextv2_nano": "hf://timm/convnextv2_nano.fcmae_ft_in1k",
}


def _load_pretrained_trunk(network: GamMa, weights: str) -> None:
    """Read safetensors or a PyTorch checkpoint, whose tensors may be nested under `model`. No code is executed."""
    path = resolve_weights_path(weights, default_filename="model.safetensors")
    try:
        if path.suffix == ".safetensors":
            checkpoint: Any = safetensors.torch.load_file(path)
        else:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        network.trunk.load_pretrained(checkpoint.get("model", checkpoint))
    except KeyError as error:
        raise InputError(f"{weights} is not a {network.config.trunk} checkpoint: it has no tensor {error}") from error
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {weights} as a {network.config.trunk} checkpoint: {reason}") from error


def _adapt_merge_weights(tensors: Mapping[str, Tensor], initial: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Transfer the coarse merge between `context` and `joint.merge`, and between hidden widths.

    A narrower merge takes the channels with the largest norms; a wider one keeps randomly initialized channels.
    """
    source, target = ("context" if "context.out.weight" in state else "joint.merge" for state in (tensors, initial))
    layers = [
        (f"{target}.{layer}.weight", tensors[f"{source}.{layer}.weight"].float(), dim)
        for layer, dim in (("gate", 0), ("value", 0), ("out", 1))
    ]
    channel_norms = torch.stack([x.movedim(dim, 0).flatten(1).norm(dim=1) for _, x, dim in layers]).prod(0)
    kept = channel_norms.argsort(descending=True)[: len(initial[layers[0][0]])].sort().values
    return {
        name: torch.cat([x.index_select(dim, kept), initial[name].tensor_split([len(kept)], dim)[1]], dim)
        for name, x, dim in layers
    }


def initialize_network(config: TrainConfig) -> GamMa:
    """Parameters that `start_from` lacks, such as the index network in JamMa's checkpoint, stay random."""
    require(config.start_from == "imagenet" or not config.trunk_weights, 'trunk_weights needs start_from = "imagenet"')
    torch.manual_seed(config.seed)
    network = GamMa(config.network)
    if config.start_from == "imagenet":
        _load_pretrained_trunk(network, config.trunk_weights or PRETRAINED_TRUNKS[config.network.trunk])
    elif config.start_from:
        tensors = read_weights(resolve_weights_path("" if config.start_from == "shipped" else config.start_from))[1]
        initial = network.state_dict()
        if tensors["project.weight"].shape == initial["project.weight"].shape:
            tensors |= _adapt_merge_weights(tensors, initial)
        if mismatched := [name for name, x in tensors.items() if name in initial and x.shape != initial[name].shape]:
            raise InputError(
                f"start_from: {config.start_from} has other tensor shapes than this network, such as {mismatched[0]}"
            )
        missing = network.load_state_dict(tensors, strict=False).missing_keys
        if missing:
            logger.info("Randomly initialized: %s", ", ".join(sorted({name.rsplit(".", 2)[0] for name in missing})))
    else:
        logger.info("Starting from random weights, since start_from is empty")
    return network
