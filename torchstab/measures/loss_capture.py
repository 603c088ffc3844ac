"""Reading each example's loss out of one batched training step.

Most steps end in one of torch's loss functions. Calling it again with `reduction="none"` gives
every example's loss for the price of one forward pass, where batches of one would need many.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_SYMMETRIC = (F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss)
_SIGNATURES: dict[Any, inspect.Signature] = {
    function: inspect.signature(function)
    for function in (
        *_BINARY,
        *_SYMMETRIC,
        F.cross_entropy,
        F.nll_loss,
        F.poisson_nll_loss,
        F.soft_margin_loss,
    )
}


@dataclass
class LossCall:
    """One call of a torch loss function."""

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    value: Tensor
    terms: Tensor

    @property
    def is_weighted(self) -> bool:
        """Whether class weights, which cancel in a batch of one, were given."""
        return self.arguments.get("weight") is not None

    @property
    def is_symmetric(self) -> bool:
        """Whether the loss is the same with predictions and targets in either order."""
        return self.function in _SYMMETRIC

    @property
    def has_target_first(self) -> bool:
        """Whether only the second argument comes from the model. Call it with gradients on."""
        return self.arguments["target"].requires_grad and not self.arguments["input"].requires_grad

    @property
    def predictions_and_targets(self) -> tuple[Tensor, Tensor]:
        """The call's first two arguments, as a metric takes them."""
        targets = self.arguments["target"]
        if self.function in _BINARY and torch.equal(targets, targets.round()):
            targets = targets.long()
        return self.arguments["input"], targets

    def per_example(self, returned: Tensor, size: int) -> tuple[Tensor, float] | None:
        """Each example's loss and their mean weight, if this call is all of the `returned` loss."""
        terms = self.terms
        if terms.ndim == 0 or len(terms) % size:
            return None
        terms = terms.reshape(size, -1).double()
        total, value = float(terms.sum()), float(returned)
        if self.value.ndim > 0:
            is_mean = abs(total / terms.numel() - value) <= 1e-5 * abs(value)
            return (terms.mean(1), 1.0) if is_mean else None
        if value != float(self.value):
            return None
        if self.arguments.get("reduction") == "sum":
            return terms.sum(1), 1.0
        weighs = value != 0 and (self.is_weighted or self.function in (F.cross_entropy, F.nll_loss))
        return terms.mean(1), total / value / terms.numel() if weighs else 1.0


class LossCapture(TorchFunctionMode):
    """Records the loss functions that are called inside it. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        if func in _SIGNATURES:
            arguments = dict(_SIGNATURES[func].bind(*args, **(kwargs or {})).arguments)
            terms = func(**{**arguments, "reduction": "none"})
            self.calls.append(LossCall(func, arguments, value.detach(), terms.detach()))
        return value
