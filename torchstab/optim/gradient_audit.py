"""Checking that a closure leaves the gradient of the loss that it returns, and nothing else."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstab.isolation.torch_internals import after_backward, version_of
from torchstab.optim.base import Closure, dense_gradient


class GradientAudit:
    """Watches one call of a closure for accumulation and clipping, in any training loop.

    With either, the gradient no longer belongs to the loss, and the inner solver would certify
    a wrong point.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._carried = {id(parameter) for parameter in parameters if parameter.grad is not None}
        self._accumulated = False
        self._in_backward = False
        self._after_backward: list[tuple[Tensor, int, Tensor]] = []

    def call(self, closure: Closure) -> Any:
        """Return the closure's loss, or raise if its gradients cannot be trusted."""
        with ExitStack() as hooks, torch.enable_grad():
            for parameter in self._parameters:
                hook = parameter.register_hook(partial(self._before_accumulation, parameter))
                hooks.callback(hook.remove)
            loss = closure()
        if self._accumulated:
            raise ValueError(
                "ProximalPoint cannot use gradient accumulation: the closure added to gradients "
                "of earlier batches, whose loss it cannot evaluate again. Set "
                "accumulate_grad_batches=1 and use a larger batch. In your own loop, call "
                "zero_grad() first, and run every micro-batch inside the closure."
            )
        if any(_changed(*record) for record in self._after_backward):
            raise ValueError(
                "ProximalPoint cannot use gradient clipping, or any other change to gradients "
                "after backward(): its line search needs the loss's true gradient. Remove "
                "gradient_clip_val or the call that changes them. To shorten steps, lower lr."
            )
        return loss

    def _before_accumulation(self, parameter: Tensor, gradient: Tensor) -> None:
        if id(parameter) in self._carried:
            self._carried.remove(id(parameter))
            self._accumulated |= bool(dense_gradient(parameter).any())
        if not self._in_backward:
            self._in_backward = True
            # Queued twice, to run after DDP's own callback has written the averaged gradients.
            after_backward(lambda: after_backward(self._record))

    def _record(self) -> None:
        self._in_backward = False
        self._after_backward = [
            (parameter, version_of(parameter.grad), dense_gradient(parameter).clone())
            for parameter in self._parameters
            if parameter.grad is not None
        ]


def _changed(parameter: Tensor, version: int, gradient: Tensor) -> bool:
    # The version shows clipping even while it is idle, and the values show edits through `.data`.
    return parameter.grad is not None and (
        version_of(parameter.grad) != version
        or not torch.allclose(dense_gradient(parameter), gradient, 0, 0, equal_nan=True)
    )
