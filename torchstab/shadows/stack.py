"""The optimizer steps of several folds, taken in one call.

A small model's optimizer spends its time in Python, and hardly any in arithmetic. One call that
updates the weights of five folds costs less than the call that updates one.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchstab.isolation.torch_internals import has_step_hooks
from torchstab.optim import NAG, HeavyBall

ELEMENTWISE = (
    torch.optim.SGD,
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.Adagrad,
    torch.optim.Adadelta,
    torch.optim.Adamax,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
    NAG,
    HeavyBall,
)
"""Optimizers that update each weight independently, so that one can serve several models."""
_FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def optimizer_obstacle(optimizer: Optimizer) -> str | None:
    """Why `optimizer` must take its steps by itself, as a clause; or None if it need not."""
    if type(optimizer) not in ELEMENTWISE:
        return f"{type(optimizer).__name__} is not known to update each weight independently"
    if has_step_hooks(optimizer):
        return "the optimizer's step has hooks"
    settings = [v for group in optimizer.param_groups for k, v in group.items() if k != "params"]
    settings += [item for value in settings if isinstance(value, tuple | list) for item in value]
    if any(isinstance(value, Tensor) for value in settings):
        return "a setting of the optimizer is a tensor"
    return None


@dataclass
class _Update:
    """Parameter groups of several optimizers that are due for a step with the same settings."""

    optimizer: Optimizer
    settings: dict[str, Any]
    groups: list[dict[str, Any]] = field(default_factory=list)
    state: dict[Tensor, Any] = field(default_factory=dict)


class Stack:
    """Collects optimizers whose gradients are ready, and steps them together.

    Weights and state stay where they are, with each fold's own model and optimizer.
    """

    def __init__(self) -> None:
        self._updates: dict[object, _Update] = {}

    def add(self, optimizer: Optimizer) -> None:
        """Put off the step of an optimizer that has no `optimizer_obstacle`.

        The step will use the present settings, so a scheduler may change them meanwhile.
        """
        for group in optimizer.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            if type(optimizer) in _FUSABLE and all(_can_fuse(p, optimizer) for p in trained):
                settings |= {"fused": True, "foreach": False}
            kind = type(optimizer), repr(settings), bool(trained)  # A setting may be a list.
            update = self._updates.setdefault(kind, _Update(optimizer, settings))
            update.groups.append(group)
            # SGD without momentum has no state, and must not get empty entries.
            is_stateless = type(optimizer) is torch.optim.SGD and not group["momentum"]
            update.state |= {p: {} if is_stateless else optimizer.state[p] for p in trained}

    def step(self) -> None:
        """Take all the steps that were put off."""
        updates, self._updates = self._updates, {}
        for update in updates.values():
            group = update.settings | {"params": list(update.state)}
            joint = object.__new__(type(update.optimizer))
            vars(joint).update(vars(update.optimizer), param_groups=[group])
            joint.state = defaultdict(dict, update.state)
            type(joint).step(joint)
            torch.autograd.graph.increment_version(group["params"])  # A fused kernel does not.
            # Some optimizers count their steps in their groups.
            counters = {k: group[k] for k, old in update.settings.items() if group[k] is not old}
            for own in update.groups:
                own.update(counters)


def _can_fuse(parameter: Tensor, optimizer: Optimizer) -> bool:
    """Whether the CPU's fused kernel can go on from this state. A GPU's default is as fast."""
    gradient = parameter.grad
    return (
        parameter.is_cpu
        and parameter.dtype in (torch.float32, torch.float64)
        and gradient is not None
        and gradient.layout is torch.strided
        and parameter.is_contiguous()
        and gradient.is_contiguous()
        and bool(optimizer.state.get(parameter))
    )
