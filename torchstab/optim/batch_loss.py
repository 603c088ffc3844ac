"""A closure as a fixed function of one flat vector, the same on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.isolation.randomness import RandomStreams
from torchstab.optim.base import Closure, dense_gradient
from torchstab.optim.discovery import reach
from torchstab.optim.gradient_audit import GradientAudit
from torchstab.optim.quasi_newton import Evaluation
from torchstab.optim.ranks import mean_over_ranks
from torchstab.optim.replay import BuffersAndStreams, unreported


class BatchLoss:
    """One batch's loss. Creating it makes the step's first call, the only one that leaves traces.

    Attributes:
        first_loss: What that call returned.
        variables: The parameters that it gave a gradient, which make up the vector.
        calls: The calls so far.
    """

    def __init__(
        self,
        closure: Closure,
        parameters: list[Tensor],
        model: nn.Module | None,
        *,
        distributed: bool,
    ) -> None:
        self._closure = closure
        self._distributed = distributed
        reached = reach([closure, model], parameters)
        self._modules = list(reached.modules.values())
        # The closure's backward pass also reaches parameters that other optimizers own.
        neighbours = (each for module in self._modules for each in module.parameters(recurse=False))
        self._parameters = [p for p in dict.fromkeys([*parameters, *neighbours]) if p.requires_grad]
        devices = {parameter.device for parameter in parameters}
        self._streams = RandomStreams(*reached.generators, devices=devices)
        self._before = BuffersAndStreams(self._modules, self._streams)
        if any(map(is_lazy, self._parameters)):
            self._initialize_lazy_layers()
        self.first_loss = GradientAudit(parameters).call(closure)
        self.calls = 1
        self.variables = [parameter for parameter in parameters if parameter.grad is not None]
        if self.first_loss is None and any(dense_gradient(v).any() for v in self.variables):
            raise ValueError(
                "ProximalPoint needs a closure that computes the loss, calls backward() and "
                "returns the loss, and got None. Call optimizer.step(closure) with such a one."
            )
        if model is None and reached.missing.intersection(map(id, self.variables)):
            raise ValueError(
                "ProximalPoint cannot find the model that the closure runs, which it needs so "
                "that buffers advance once per step. Call optimizer.step(closure, model=model)."
            )

    @contextmanager
    def exploring(self) -> Iterator[Evaluation]:
        """Yield the start. On leaving, even by an error, all is as the first call left it."""
        start = self._read(self.first_loss)
        if self._distributed:
            _check_replicas(start)
        after = BuffersAndStreams(self._modules, self._streams)
        gradients = [None if p.grad is None else p.grad.clone() for p in self._parameters]
        try:
            with unreported(self._closure, self._modules):
                yield start
        finally:
            self.assign(start.x)
            after.restore()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient

    def evaluate(self, x: Tensor) -> Evaluation:
        """The loss at `x`, with the first call's random draws and buffers."""
        self.assign(x)
        self._before.restore()
        for parameter in self._parameters:
            parameter.grad = None
        with torch.enable_grad():
            loss = self._closure()
        self.calls += 1
        return self._read(float("nan") if loss is None else loss)

    def assign(self, x: Tensor) -> None:
        """Write a vector to the variables."""
        pieces = x.split([variable.numel() for variable in self.variables])
        for variable, piece in zip(self.variables, pieces, strict=True):
            variable.copy_(piece.view(variable.shape))
        # Autocast would otherwise go on using its casts of the old values.
        torch.clear_autocast_cache()

    def _read(self, loss: Any) -> Evaluation:
        x = _flatten(self.variables)
        gradient = _flatten([dense_gradient(variable) for variable in self.variables]).to(x)
        value = float(loss)
        if self._distributed:
            # DDP has averaged the gradients, and the loss must be the one that they belong to.
            value = mean_over_ranks(value, x.device)
        return Evaluation(x, value, gradient)

    def _initialize_lazy_layers(self) -> None:
        # Initialization draws random numbers, which would shift the first call's dropout masks.
        with unreported(self._closure, self._modules), torch.enable_grad():
            self._closure()
        for parameter in self._parameters:
            parameter.grad = None
        self._before.restore_buffers()
        self._before = BuffersAndStreams(self._modules, self._streams)


def _flatten(tensors: list[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
    return torch.cat([tensor.reshape(-1).to(tensors[0].device, dtype) for tensor in tensors])


def _check_replicas(start: Evaluation) -> None:
    own = torch.cat([start.x, start.gradient])
    leaders = own.clone()
    dist.broadcast(leaders, src=0)
    differs = torch.isclose(own, leaders, 0, 0, equal_nan=True).logical_not().sum()
    dist.all_reduce(differs)
    if differs:
        raise ValueError(
            "ProximalPoint found different parameters or gradients on different ranks. Wrap the "
            "model in DistributedDataParallel, or pass sync_ranks=False if each rank trains a "
            "model of its own. Sharded training is not supported."
        )
