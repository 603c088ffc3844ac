"""Running the user's step once, on a throw-away copy of the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstab.measures.loss_capture import LossCall, LossCapture

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


class Needs(Flag):
    """What a step needs, beyond eval mode without gradients, to give a loss."""

    NOTHING = 0
    GRADIENTS = auto()
    """It takes gradients itself, as physics losses and adversarial training do."""
    TRAINING_OUTPUTS = auto()
    """It reads outputs that exist only in train mode: auxiliary heads, a detector's losses."""


@dataclass
class StepResult:
    """A step's loss, and what was seen of how it came about."""

    loss: Tensor
    calls: list[LossCall] = field(default_factory=list)
    divisor: Tensor | float | None = None
    is_plain: bool = False


def enable_training_outputs(model: nn.Module) -> None:
    """Put the modules that arrange others in train mode, and leave layers in eval mode."""
    for module in model.modules():
        is_layer = next(module.children(), None) is None or any(
            kind.__module__.startswith("torch.nn.modules") and kind not in _CONTAINERS
            for kind in type(module).__mro__
        )
        if module is model or not is_layer:
            module.training = True


def run_step(
    loss_of: Callable[[Any], Any], batch: Any, needs: Needs, capture: LossCapture | None
) -> StepResult | None:
    """The step's result on a prepared batch, or None if it skips the batch."""
    with (
        torch.set_grad_enabled(Needs.GRADIENTS in needs),
        _WithoutDropout() if Needs.TRAINING_OUTPUTS in needs else nullcontext(),
        capture or nullcontext(),
    ):
        output = loss_of(batch)
    if output is None:
        return None
    loss = loss_in(output)
    if capture is None:
        return StepResult(loss.detach())
    calls = capture.used(loss)
    return StepResult(loss.detach(), calls, capture.divisor, capture.is_plain)


def loss_in(output: Any) -> Tensor:
    """The loss in what a step returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise TypeError(f"it returned {type(output).__name__}, not a loss")
    return loss


class _WithoutDropout(TorchFunctionMode):
    """For code that hands `self.training` to a function, where eval mode has no layer to reach."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            kwargs = kwargs | {"training": False}
        elif func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
