"""Conversion of JamMa's published checkpoint to this package's tensor names."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gamma_hloc.utils.errors import InputError

CHECKPOINT_URL = "https://github.com/leoluxxx/JamMa/releases/download/v0.1/jamma.ckpt"
_NAME_PATTERNS = {
    r"^backbone\.cnn\.": "trunk.",
    r"^backbone\.lin_4": "trunk.to_quarter",
    r"^backbone\.lin_8": "trunk.to_coarse",
    r"^matcher\.kenc\.encoder\.(\d+)(\.ln)?": r"position.\1",
    r"^matcher\.joint_mamba\.layers": "joint.blocks",
    r"^matcher\.joint_mamba\.aggregator\.W\.": "joint.merge.gate.",
    r"^matcher\.joint_mamba\.aggregator\.V\.": "joint.merge.value.",
    r"^matcher\.joint_mamba\.aggregator\.W2\.": "joint.merge.out.",
    r"^matcher\.coarse_matching\.final_proj": "project",
    r"^matcher\.up2": "decoder.to_quarter",
    r"^matcher\.up3": "decoder.to_half",
    r"\.lin\.": ".smooth.",
    r"\.transconv\.": ".sharp.",
    r"\.cbr\.": ".blend.",
    r"^matcher\.conv7a": "decoder.at_quarter.0",
    r"^matcher\.conv7b": "decoder.at_quarter.2",
    r"^matcher\.conv8a": "decoder.at_half.0",
    r"^matcher\.conv8b": "decoder.at_half.2",
    r"^matcher\.fine_enc\.(\d+)\.mlp1": r"fine.mixer.\1.across_tokens",
    r"^matcher\.fine_enc\.(\d+)\.mlp2": r"fine.mixer.\1.across_channels",
    r"^matcher\.fine_matching\.fine_proj": "fine.project",
    r"^matcher\.fine_matching\.subpixel_mlp": "fine.subpixel",
}


class _InertStub(dict[Any, Any]):
    """Replaces every class that a checkpoint references, such as Lightning's callbacks, and executes nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def convert_tensor_name(name: str) -> str:
    for pattern, replacement in _NAME_PATTERNS.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_InertStub, name) for name in global_names]):
            tensors = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
        # The position encoder's 1-D convolutions of length 1 are linear layers here.
        return {
            convert_tensor_name(name): x[..., 0] if ".kenc." in name and x.ndim == 3 else x.clone()
            for name, x in tensors.items()
        }
    except (
        pickle.UnpicklingError,
        OSError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
    ) as error:
        raise InputError(f"cannot load weights {path}: not a JamMa checkpoint of plain tensors") from error
