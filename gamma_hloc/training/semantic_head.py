"""Training the semantic head on cached DINOv2 tokens, which takes minutes on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from gamma_hloc.geometry.projective import sample_image
from gamma_hloc.network.layers import to_tokens
from gamma_hloc.network.semantic import SemanticHead
from gamma_hloc.training.losses import bilinear_targets

_TEMPERATURE = 0.05
_SAMPLE_COUNT = 192  # correspondences per pair and step
_PAIRS_PER_STEP = 4
_LEARNING_RATE = 2e-3


class TokenPair(NamedTuple):
    tokens0: Tensor  # (C, H, W)
    tokens1: Tensor
    xy0: Tensor  # (M, 2) correspondences, in token coordinates
    xy1: Tensor


def compute_pair_loss(head: SemanticHead, pair: TokenPair, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return the InfoNCE loss over both directions, and the fraction of points that are matched within one token."""
    sample = rng.permutation(len(pair.xy0))[:_SAMPLE_COUNT]
    ends = [
        (head(tokens[None].float()), xy[sample]) for tokens, xy in ((pair.tokens0, pair.xy0), (pair.tokens1, pair.xy1))
    ]
    losses, accuracies = [], []
    for (source, source_xy), (target, target_xy) in (ends, ends[::-1]):
        queries = F.normalize(to_tokens(sample_image(source, source_xy[None, None]))[0], dim=-1)
        logits = queries @ F.normalize(to_tokens(target)[0], dim=-1).T / _TEMPERATURE
        height, width = target.shape[2:]
        cells, weights = bilinear_targets(target_xy, width=width, height=height)
        losses.append(-(logits.log_softmax(-1).gather(1, cells) * weights).sum(-1).mean())
        best = logits.argmax(-1)
        accuracies.append(
            ((torch.stack([best % width, best // width], -1) - target_xy).norm(dim=-1) < 1).float().mean()
        )
    return torch.stack(losses).mean(), torch.stack(accuracies).mean()


def train_semantic_head(
    pairs: Sequence[TokenPair], steps: int, weights: np.ndarray | None = None, seed: int = 0
) -> SemanticHead:
    """`weights` are the pairs' sampling probabilities; by default they are equal."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    head = SemanticHead().to(pairs[0].tokens0.device)
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps, pct_start=0.1)
    for _ in trange(steps, desc="Training the semantic head", unit="step", mininterval=5):
        for index in rng.choice(len(pairs), _PAIRS_PER_STEP, p=weights):
            compute_pair_loss(head, pairs[index], rng)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return head.eval()
