"""AdamW, or Muon for the hidden matrices and AdamW for the other parameters, with one learning rate schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gamma_hloc.training.config import TrainConfig
from gamma_hloc.utils.devices import choose_dtype


def _view_as_matrix(x: Tensor) -> Tensor:
    """Return a 2-D view of a linear or channels-last convolution weight; Muon accepts only matrices."""
    return x.movedim(1, -1).view(len(x), -1)


class _NativePrecision(TorchFunctionMode):
    """Muon always multiplies in bfloat16. This uses float32 instead where bfloat16 is emulated, and slower."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.bfloat16:
            return args[0].to(choose_dtype("auto", args[0].device), copy=True)
        return func(*args, **(kwargs or {}))


class Optimizer:
    def __init__(self, network: nn.Module, config: TrainConfig) -> None:
        self.network, self.config = network, config
        self.parameters = list(network.parameters())
        self.matrices = [
            (x, _view_as_matrix(x.detach()))
            for name, x in network.named_parameters()
            if config.optimizer == "muon" and x.ndim in (2, 4) and min(x.shape[:2]) >= 32 and "A_log" not in name
        ]
        muon_ids = {id(x) for x, _ in self.matrices}
        adamw_parameters = [(x, x) for x in self.parameters if id(x) not in muon_ids]
        joint_ids = {
            id(x) for name, x in network.named_parameters() if name.startswith("joint.") and config.joint_rate != 1
        }

        def make_parameter_groups(tensors: Sequence[tuple[Tensor, Tensor]]) -> list[dict[str, Any]]:
            groups = ([view for x, view in tensors if (id(x) in joint_ids) == is_joint] for is_joint in (False, True))
            return [{"params": views} for views in groups if views]

        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                make_parameter_groups(adamw_parameters),
                weight_decay=0 if self.matrices else config.weight_decay,
                fused=True,
            )
        ]
        if self.matrices:
            self.optimizers.append(
                torch.optim.Muon(
                    make_parameter_groups(self.matrices),
                    weight_decay=config.weight_decay,
                    adjust_lr_fn="match_rms_adamw",
                )
            )

    def step(self, step: int, progress: float) -> None:
        """Apply the gradients and clear them. `progress` runs from 0 to 1."""
        config = self.config
        learning_rate = config.learning_rate * min(
            1, (step + 1) / config.warmup_steps, (1.01 - progress) / config.decay_share
        )
        nn.utils.clip_grad_norm_(self.parameters, 2.0)
        for x in self.parameters:  # after an overflow, clipping leaves only zeros and NaNs
            if x.grad is not None:
                x.grad.nan_to_num_(0)
        for x, view in self.matrices:
            view.grad = None if x.grad is None else x.grad.movedim(1, -1).reshape(view.shape)
        for optimizer in self.optimizers:
            for group, factor in zip(optimizer.param_groups, (1, config.joint_rate), strict=False):
                group["lr"] = learning_rate * factor
            with _NativePrecision():
                optimizer.step()
        self.network.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
