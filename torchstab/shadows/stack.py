"""Copies of one model as stacked tensors, which one `vmap` call runs together."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.optim import Optimizer

from torchstab.isolation.weights import same_memory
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
"""These never mix one entry of a parameter with another, so one optimizer serves a whole stack."""
_FUSED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class NotStackableError(Exception):
    """A stack cannot follow this. The message completes "..., because"."""


class Stack:
    """The parameters and buffers of `models`, each with one more dimension in front.

    Args:
        models: Of one architecture. Their values are copied.
        template: A copy whose code `map` runs, and whose frozen weights serve all that have them.

    Attributes:
        parameters: The trainable ones, by name.
        buffers: The buffers, and the frozen weights that differ between the models.
    """

    def __init__(self, models: Sequence[nn.Module], template: nn.Module) -> None:
        self._caller = _Caller(template)
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        for name, tensors in _by_name(model.named_parameters() for model in models):
            first = tensors[0]
            if first.requires_grad:
                self.parameters[name] = stack = _stacked(tensors).requires_grad_()
                if first.grad is not None:
                    stack.grad = _stacked([tensor.grad for tensor in tensors])
            elif not all(same_memory(first, t) or torch.equal(first, t) for t in tensors):
                self.buffers[name] = _stacked(tensors)
        for name, tensors in _by_name(model.named_buffers() for model in models):
            self.buffers[name] = _stacked(tensors)

    def map(
        self,
        function: Callable[[Any, Any], Any],
        batch: Any,
        batch_dim: int | None = 0,
        buffers: dict[str, Tensor] | None = None,
    ) -> Any:
        """Stack `function(model, batch)` over the models, with the same random draws for all.

        Args:
            function: Returns tensors.
            batch: Tensors in containers.
            batch_dim: 0 for a batch of each model's own, None for one that they share.
            buffers: To be used and changed in the place of the stack's own.
        """
        buffers = self.buffers if buffers is None else buffers

        def one(state: dict[str, Tensor], batch: Any) -> Any:
            used = dict(state)
            output = functional_call(self._caller, used, (function, batch))
            # A module may rebind a buffer, as in `self.mean = ...`, and not write into it.
            for name, buffer in state.items():
                if used[name] is not buffer:
                    buffer.copy_(used[name].detach())
            return output

        state = {f"model.{name}": value for name, value in (self.parameters | buffers).items()}
        return vmap(one, in_dims=(0, batch_dim), randomness="same")(state, batch)

    def copied_buffers(self) -> dict[str, Tensor]:
        """The buffers as they stand, for a pass that must leave no trace."""
        return {name: buffer.clone() for name, buffer in self.buffers.items()}

    def lend(self, models: Sequence[nn.Module]) -> None:
        """Make the tensors of `models` views of the stack's, so that they are never behind."""
        for number, model in enumerate(models):
            for own, stack in self._pairs(model):
                own.data = stack.detach()[number]

    def write(self, number: int, model: nn.Module) -> None:
        """Give `model` its own copy of the values and gradients at `number`."""
        for own, stack in self._pairs(model):
            own.data = stack.detach()[number].clone()
            if stack.requires_grad:
                own.grad = None if stack.grad is None else stack.grad[number].clone()

    def clip_gradients(self, limit: float, by_norm: bool) -> None:
        """Clip each model's gradients on their own, as torch would."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        if not by_norm:
            for gradient in gradients:
                gradient.clamp_(-limit, limit)
            return
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def _pairs(self, model: nn.Module) -> Iterable[tuple[Tensor, Tensor]]:
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        return ((own[name], stack) for name, stack in (self.parameters | self.buffers).items())


class StackedOptimizer:
    """Steps a stack as each model's own optimizer would step that model.

    The settings stay with those optimizers, where their schedulers go on changing them.

    Args:
        stack: Made from `models`.
        models: The models.
        optimizers: One for each, of a kind in `ELEMENTWISE`.
    """

    def __init__(
        self, stack: Stack, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        self._optimizers = optimizers
        self._own = [dict(model.named_parameters()) for model in models]
        first = optimizers[0]
        names = {parameter: name for name, parameter in self._own[0].items()}
        self._stacked = copy.copy(first)
        self._stacked.state = type(first.state)(dict)
        self._stacked.param_groups = []
        self._parameters: dict[str, Tensor] = {}
        for group in first.param_groups:
            trained = [p for p in group["params"] if p.requires_grad]
            if not all(parameter in names for parameter in trained):
                raise NotStackableError("the optimizer trains a tensor outside the module")
            found = {names[p]: stack.parameters[names[p]] for p in trained}
            self._parameters |= found
            self._stacked.param_groups.append({"params": list(found.values())})
        for name, parameter in self._parameters.items():
            states = [o.state.get(own[name], {}) for o, own in self._each()]
            for key, values in _by_name(state.items() for state in states):
                is_entrywise = (
                    isinstance(values[0], Tensor) and values[0].shape == parameter.shape[1:]
                )
                if is_entrywise and key != "step":
                    self._stacked.state[parameter][key] = _stacked(values)
                else:
                    self._stacked.state[parameter][key] = copy.deepcopy(_common(key, values))
        # A stack is large enough for a fused kernel to save most of a step's time.
        # It needs every parameter to be as far on as the rest.
        parameters, state = self._parameters.values(), self._stacked.state
        can_fuse = type(first) in _FUSED and all(state.get(p) for p in parameters)
        can_fuse &= all(p.is_cpu and p.is_floating_point() for p in parameters)
        self._speed = {"fused": True, "foreach": False} if can_fuse else {}

    def require_same_settings(self) -> None:
        """Raise unless the optimizers would take the same step."""
        for groups in zip(*(o.param_groups for o in self._optimizers), strict=True):
            for name in groups[0].keys() - {"params"}:
                _common(name, [group[name] for group in groups])

    def step(self) -> None:
        """Take one step from the stack's gradients."""
        groups = list(
            zip(self._stacked.param_groups, self._optimizers[0].param_groups, strict=True)
        )
        for group, settings in groups:
            group.update(settings | self._speed, params=group["params"])
        self._stacked.step()

    def count_step(self) -> None:
        """Pass on the counters that some optimizers keep in their groups."""
        for optimizer in self._optimizers:
            for own, group in zip(optimizer.param_groups, self._stacked.param_groups, strict=True):
                own.update(
                    {k: v for k, v in group.items() if k != "params" and k not in self._speed}
                )

    def write(self) -> None:
        """Give each optimizer its own copy of its state."""
        for number, (optimizer, own) in enumerate(self._each()):
            for name, parameter in self._parameters.items():
                for key, value in self._stacked.state.get(parameter, {}).items():
                    is_stacked = isinstance(value, Tensor) and value.shape == parameter.shape
                    kept = value[number].clone() if is_stacked else copy.deepcopy(value)
                    optimizer.state[own[name]][key] = kept

    def _each(self) -> Iterable[tuple[Optimizer, dict[str, nn.Parameter]]]:
        return zip(self._optimizers, self._own, strict=True)


class _Caller(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        return function(self.model, batch)


def _by_name(each: Iterable[Iterable[tuple[str, Any]]]) -> Iterable[tuple[str, list[Any]]]:
    tables = [dict(entries) for entries in each]
    if any(table.keys() != tables[0].keys() for table in tables):
        raise NotStackableError("they no longer have the same parameters and state")
    return ((name, [table[name] for table in tables]) for name in tables[0])


def _stacked(tensors: Sequence[Any]) -> Tensor:
    return torch.stack([tensor.detach() for tensor in tensors])


def _common(name: str, values: Sequence[Any]) -> Any:
    if any(value is not values[0] and value != values[0] for value in values):
        raise NotStackableError(f"their optimizers differ in {name}")
    return values[0]
