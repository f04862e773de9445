"""The training loop: seeded, time-limited and resumable, in one process or several under torchrun."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from gamma_hloc.datasets.image_dataset import ImageDataset
from gamma_hloc.io.files import write_atomically
from gamma_hloc.network.config import NetworkConfig
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.network.weights import save_network
from gamma_hloc.training.batches import Batch, create_sources, sample_batch
from gamma_hloc.training.config import TrainConfig
from gamma_hloc.training.initialization import initialize_network
from gamma_hloc.training.monitor import Monitor
from gamma_hloc.training.objective import Objective
from gamma_hloc.training.optimizer import Optimizer
from gamma_hloc.utils.devices import choose_device, choose_dtype
from gamma_hloc.utils.settings import require

logger = logging.getLogger(__name__)
_LOG_INTERVAL_STEPS = 25
_SAVE_INTERVAL_SECONDS = 60
_VALIDATION_SEED = 2**32
_CHANGED_SINCE_VERSION_1 = {"merge_width", "consensus_width", "keep_fraction"}  # in the recipes of configs/


@contextmanager
def _join_process_group(device_name: str) -> Iterator[tuple[int, torch.device]]:
    """Yield this process's rank and device; under torchrun, inside the process group."""
    device = choose_device(device_name)
    if "WORLD_SIZE" not in os.environ:
        yield 0, device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield distributed.get_rank(), device
    finally:
        distributed.destroy_process_group()


def _get_architecture(config: TrainConfig) -> dict[str, Any]:
    return dataclasses.asdict(config.network) | {"optimizer": config.optimizer}


def _get_resume_config(config: TrainConfig, state: Mapping[str, Any], directory: Path) -> TrainConfig:
    """Return the recipe with the network that `state` was trained with, or raise InputError if they conflict.

    A field that was added to `NetworkConfig` after the run started takes its default, whatever the recipe says.
    """
    stored, requested = state["network_config"], _get_architecture(config)
    is_version1 = state["format_version"] == 1
    for name in sorted(stored.keys() - (_CHANGED_SINCE_VERSION_1 if is_version1 else set())):
        require(
            stored[name] == requested.get(name),
            f"{directory} holds a run with {name} = {stored[name]!r}, not {requested.get(name)!r}; "
            "choose another --output",
        )
    network = NetworkConfig(**{name: value for name, value in stored.items() if name != "optimizer"})
    # Version 1 has a single parameter group.
    return dataclasses.replace(config, network=network, joint_rate=1 if is_version1 else config.joint_rate)


class TrainingState:
    """The network, its optimizer and the progress counters, which `state.pt` stores."""

    def __init__(self, config: TrainConfig, directory: Path, device: torch.device) -> None:
        self.config, self.directory, self.step, self.seconds = config, directory, 0, 0.0
        path = directory / "state.pt"
        state = torch.load(path, map_location=device, weights_only=True) if path.exists() else None
        self.format_version = state["format_version"] if state else 2
        self.architecture = state["network_config"] if state else _get_architecture(config)
        if state:
            self.config = config = _get_resume_config(config, state, directory)
        self.network = GamMa(config.network) if state else initialize_network(config)
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = Optimizer(self.network, config)
        if state:
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step, self.seconds = state["step"], state["seconds"]
            logger.info("Resuming from step %d", self.step)

    @property
    def progress(self) -> float:
        return max(self.step / self.config.steps, self.seconds / (60 * self.config.minutes or math.inf))

    def save(self) -> None:
        state = {
            "format_version": self.format_version,
            "network_config": self.architecture,
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.step,
            "seconds": self.seconds,
        }
        with write_atomically(self.directory / "state.pt") as temporary:
            torch.save(state, temporary)
        save_network(self.network, self.directory / "weights.safetensors")


def _make_validation_batches(dataset: ImageDataset, config: TrainConfig, color: bool) -> dict[str, list[Batch]]:
    seeds = range(math.ceil(config.validation_pairs / config.batch))
    sources = create_sources(dataset, config.data, validation=True) if seeds else {}
    return {
        name: [
            sample_batch(
                np.random.default_rng([_VALIDATION_SEED, seed]), {name: source}, config.data, config.batch, color
            )
            for seed in seeds
        ]
        for name, source in sources.items()
    }


def _get_synchronized_elapsed(start_time: float, device: torch.device) -> float:
    """Return the seconds on rank 0's clock: all ranks must use one learning rate and stop at the same step."""
    seconds = time.monotonic() - start_time
    if not distributed.is_initialized():
        return seconds
    tensor = torch.tensor(seconds, device=device)
    distributed.broadcast(tensor, 0)
    return tensor.item()


def train(
    config: TrainConfig,
    data: Sequence[Path],
    output_directory: Path,
    *,
    minutes: float = math.inf,
    device: str = "auto",
) -> None:
    """Train for at most `minutes`. A later call with the same output directory resumes."""
    with _join_process_group(device) as (rank, torch_device):
        dataset = ImageDataset(data, torch_device)
        sources = create_sources(dataset, config.data, validation=False)
        state = TrainingState(config, output_directory, torch_device)
        network, color = state.network, state.network.trunk.color
        objective = Objective(network, config.loss, choose_dtype(config.precision, torch_device))
        model: nn.Module = objective
        if distributed.is_initialized():
            model = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        output_directory.mkdir(parents=True, exist_ok=True)
        monitor = Monitor(output_directory, state.step) if rank == 0 else None
        validation = _make_validation_batches(dataset, config, color) if monitor else {}
        results: list[dict[str, Tensor]] = []
        start_time, previous_seconds, last_save_seconds = time.monotonic(), state.seconds, 0.0
        stop = state.progress >= 1
        while not stop:
            rng = np.random.default_rng([config.seed, state.step, rank])
            batch = sample_batch(rng, sources, config.data, config.batch, color)
            result = model(batch, int(rng.integers(2**62)))
            result["loss"].backward()
            state.optimizer.step(state.step, state.progress)
            elapsed = _get_synchronized_elapsed(start_time, torch_device)
            state.step, state.seconds = state.step + 1, previous_seconds + elapsed
            stop = state.progress >= 1 or elapsed > 60 * minutes
            if not monitor:
                continue
            results.append({name: value.detach() for name, value in result.items()})
            should_validate = stop or state.step % config.validate_every == 0
            if should_validate or len(results) == _LOG_INTERVAL_STEPS:
                monitor.record(state.step, "train", results)
                results = []
            if should_validate:
                with torch.no_grad():
                    network.eval()
                    for name, batches in validation.items():
                        monitor.record(state.step, f"held-out {name}", (objective(x, 0) for x in batches))
                    monitor.draw(network, [batches[0] for batches in validation.values()] or [batch])
                    network.train()
            if should_validate or elapsed - last_save_seconds > _SAVE_INTERVAL_SECONDS:
                state.save()
                last_save_seconds = elapsed
