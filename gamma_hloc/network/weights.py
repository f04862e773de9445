"""Weights files: safetensors, with the format version and the network's configuration in the header."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gamma_hloc.confs import JAMMA_WEIGHTS
from gamma_hloc.io.files import write_atomically
from gamma_hloc.network import jamma
from gamma_hloc.network.config import JAMMA_CONFIG, NetworkConfig
from gamma_hloc.network.gamma import GamMa
from gamma_hloc.utils import settings
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.types import ScanBackend

DEFAULT_WEIGHTS_PATH = Path(__file__).parent.parent / "weights" / "gamma.safetensors"
FORMAT_VERSION = 1
_HEADER_KEY = "gamma_hloc"


def save_network(network: GamMa, path: Path) -> None:
    """Store matrices in float16, and biases, norms and Mamba's decay rates in float32."""
    tensors = {
        name: (x.half() if x.ndim > 1 and not name.endswith("A_log") else x).cpu().contiguous()
        for name, x in network.state_dict().items()
    }
    header = {"format_version": FORMAT_VERSION, "network": dataclasses.asdict(network.config)}
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def resolve_weights_path(weights: str, default_filename: str = DEFAULT_WEIGHTS_PATH.name) -> Path:
    """Resolve a `weights` option: empty for the default weights, a local path, or hf://owner/repository[/file]."""
    if weights.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        parts = weights.removeprefix("hf://").split("/", 2)
        try:
            return Path(hf_hub_download("/".join(parts[:2]), parts[2] if len(parts) > 2 else default_filename))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise InputError(f"cannot load weights {weights}: {str(error).strip().splitlines()[0]}") from error
    path = Path(weights).expanduser() if weights else DEFAULT_WEIGHTS_PATH
    if not path.is_file():
        advice = f"; download it from {jamma.CHECKPOINT_URL}" if path.name == JAMMA_WEIGHTS else ""
        raise InputError(f"cannot load weights {path}: no such file{advice}")
    return path


def read_weights(path: Path) -> tuple[NetworkConfig, dict[str, Tensor]]:
    """Read a `.ckpt` file as JamMa's checkpoint, and any other file as safetensors."""
    if path.suffix == ".ckpt":
        return JAMMA_CONFIG, jamma.read_checkpoint(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise InputError("a newer gamma-hloc wrote it")
            names = file.keys()
            return settings.update_config(NetworkConfig(), header["network"]), {n: file.get_tensor(n) for n in names}
    except (KeyError, TypeError) as error:
        raise InputError(f"cannot load weights {path}: not a gamma-hloc weights file") from error
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load weights {path}: {error}") from error


def load_network(path: Path, scan: ScanBackend = "auto", overrides: Mapping[str, Any] | None = None) -> GamMa:
    """Load every parameter or raise InputError. `overrides` changes the stored configuration, for ablations."""
    config, tensors = read_weights(path)
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's random generator
        network = GamMa(settings.update_config(config, overrides or {}), scan)
    if config.selection == "learned" and network.index is None:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("index.")}
    expected = {name: x.shape for name, x in network.state_dict().items()}
    actual = {name: x.shape for name, x in tensors.items()}
    if mismatched := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        raise InputError(
            f"cannot load weights {path}: {len(mismatched)} tensors differ from the network's, such as {mismatched[0]}"
        )
    if non_finite := [name for name, x in tensors.items() if not x.isfinite().all()]:
        raise InputError(f"cannot load weights {path}: {non_finite[0]} is not finite")
    network.load_state_dict(tensors)
    return network.eval()
