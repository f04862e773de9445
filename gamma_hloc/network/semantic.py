"""DINOv2-small, a frozen vision transformer whose patch tokens give the matcher semantic context."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gamma_hloc.kernels.int8_linear import quantize_linear_layers
from gamma_hloc.network.layers import to_feature_map, to_tokens
from gamma_hloc.network.trunks import IMAGENET_MEAN, IMAGENET_STD
from gamma_hloc.utils.digests import compute_file_digest
from gamma_hloc.utils.errors import InputError

PATCH_SIZE = 14
TOKEN_WIDTH = 384
HEAD_PATH = Path(__file__).parent.parent / "weights" / "semantic_head.safetensors"
MODEL_VARIABLE = "GAMMA_HLOC_SEMANTIC_MODEL"
_REPOSITORY, _FILENAME = "facebook/dinov2-small", "model.safetensors"
_FILE_DIGEST = "ae1e99fcefd534ed978cdeb8326f0803"
_REMEDY = (
    f"run `hf download {_REPOSITORY} --local-dir DIR` on a connected machine and set {MODEL_VARIABLE}=DIR, "
    "or do without it by the option semantic=false or the conf gamma_fast"
)
# Substrings of the tensor names in the hub's checkpoint, and their counterparts in the original implementation.
_RENAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def resolve_semantic_model(directory: str = "") -> Path:
    """Return the checkpoint in `directory`, else in that of `MODEL_VARIABLE`, else from the hub or its cache."""
    if directory := directory or os.environ.get(MODEL_VARIABLE, ""):
        path = Path(directory).expanduser() / _FILENAME
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(_REPOSITORY, _FILENAME)
            path = Path(cached if isinstance(cached, str) else hf_hub_download(_REPOSITORY, _FILENAME))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise InputError(f"cannot download {_REPOSITORY}, and it is not cached: {_REMEDY}") from error
    if not path.is_file() or compute_file_digest(path) != _FILE_DIGEST:
        raise InputError(f"{path} is {'not' if path.is_file() else 'missing; it must be'} {_REPOSITORY}: {_REMEDY}")
    return path


def _convert_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in tensors.items():
        if ".key." in name or ".value." in name:
            continue
        if ".query." in name:
            tensor = torch.cat([tensors[name.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
        converted[name] = tensor
    return converted


class SemanticHead(nn.Module):
    """Projects DINOv2's tokens to descriptors for matching. It is independent of the GamMa network's weights."""

    def __init__(self, width: int = 128, hidden_width: int = 512) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(TOKEN_WIDTH)
        self.linear = nn.Linear(TOKEN_WIDTH, width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(TOKEN_WIDTH, hidden_width), nn.GELU(), nn.Dropout(0.2), nn.Linear(hidden_width, width)
        )

    def forward(self, tokens_bchw: Tensor) -> Tensor:
        tokens = self.norm(to_tokens(tokens_bchw))
        return to_feature_map(self.linear(tokens) + self.mlp(tokens), tokens_bchw)


def load_backbone(path: Path, device: torch.device, int8: bool = False) -> nn.Module:
    from kornia.feature.dedode.transformer.dinov2 import vit_small

    with torch.device("meta"):  # skips the random initialization
        backbone = vit_small(PATCH_SIZE, img_size=518, init_values=1.0, block_chunks=0, drop_path_uniform=True)
    backbone.load_state_dict(_convert_tensors(safetensors.torch.load_file(path)), assign=True)
    if int8 and device.type == "cpu":
        quantize_linear_layers(backbone)
    return backbone.eval().to(device)


@torch.no_grad()
def extract_tokens(backbone: Any, image_b1hw: Tensor) -> Tensor:
    """Return the (B, C, H/14, W/14) last-layer tokens of grayscale images in [0, 1], with sides divisible by 14."""
    pixels = torch.cat([(image_b1hw - mean) / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)], 1)
    tokens = backbone.forward_features(pixels)["x_norm_patchtokens"]
    return tokens.unflatten(1, [side // PATCH_SIZE for side in pixels.shape[2:]]).permute(0, 3, 1, 2)


class SemanticEncoder:
    """The backbone and the head. They are loaded at the first call, since a job of easy pairs never needs them."""

    def __init__(self, path: Path, int8: bool = False) -> None:
        self._path, self._int8 = path, int8
        self._modules: dict[torch.device, tuple[nn.Module, SemanticHead]] = {}
        self._lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, image_b1hw: Tensor) -> Tensor:
        """Return float32 (B, C, H/14, W/14) descriptors, which are not normalized."""
        device = image_b1hw.device
        with self._lock:
            if device not in self._modules:
                with torch.device("meta"):
                    head = SemanticHead()
                head.load_state_dict(safetensors.torch.load_file(HEAD_PATH), assign=True)
                self._modules[device] = load_backbone(self._path, device, self._int8), head.eval().float().to(device)
        backbone, head = self._modules[device]
        return head(extract_tokens(backbone, image_b1hw)).float()
