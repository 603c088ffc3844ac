"""A model's whole state at one check, to load again later."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstab.isolation.weights import copy_on_write, copy_to_keep, load_weights, same_memory
from torchstab.studies.stopping.attributes import (
    are_equal,
    load_attributes,
    packed_attributes,
    state_attributes,
)

LARGE = 2**16
"""A buffer or attribute with more numbers than this is treated like a frozen weight."""


@dataclass
class Snapshot:
    """Weights, buffers, extra state and plain attributes.

    Frozen weights share the model's memory until something writes to them, and checkpoints leave
    them out while the model still has the same.

    Attributes:
        weights: The model's `state_dict`, and any parameter that it omits.
        attributes: Everything else, by its path from the model.
        shared: The names of the tensors that were not copied.
        omitted: Those that the model still had when training ended.
    """

    weights: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """The state of `model` as it stands."""
        snapshot = cls({})
        copies: dict[int, Any] = {}  # Tied weights are copied once.
        state = dict(model.named_parameters()) | model.state_dict(keep_vars=True)
        for name, value in state.items():
            if isinstance(value, Tensor) and is_lazy(value):
                continue
            if id(value) not in copies:
                copies[id(value)] = _copied(value)
            snapshot.weights[name] = copies[id(value)]
            snapshot.shared += [name] * _is_shared(value)
        for name, value in packed_attributes(model).items():
            if name not in state:
                snapshot.attributes[name] = _copied(value)
                snapshot.shared += [name] * _is_shared(value)
        return snapshot

    @classmethod
    def of_learnt(cls, shadow: nn.Module, model: nn.Module) -> Self:
        """What `shadow` has learnt from its data, without the settings of the run.

        A setting, such as the weight of a penalty, is a single number or is the same in `model`.
        """
        whole, others = cls.of(shadow), _tensors(model)
        parameters = dict(shadow.named_parameters(remove_duplicate=False))

        def is_learnt(name: str, value: object) -> bool:
            if name in parameters:
                return parameters[name].requires_grad or parameters[name].numel() > 1
            is_array = isinstance(value, Tensor) and value.numel() > 1
            return is_array and not are_equal(value, others.get(name))

        return whole._without(
            {name for name, value in whole._items() if not is_learnt(name, value)}
        )

    def load_into(self, model: nn.Module) -> None:
        """Give `model` this state."""
        changed = self._without(self._unchanged(model))
        # A module keeps the extra state that it is handed, and may go on to change it.
        weights = {
            n: x if isinstance(x, Tensor) else _copied(x) for n, x in changed.weights.items()
        }
        load_weights(model, weights)
        load_attributes(model, changed.attributes)

    def state_dict(self, model: nn.Module | None) -> dict[str, Any]:
        """Plain values and tensors, less the shared ones that `model` still has."""
        stored = self._without(set(self.omitted) if model is None else self._unchanged(model))
        return {"weights": stored.weights, "attributes": stored.attributes, "shared": self.shared}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """The snapshot that gave `state`. Call `share_with` to make it whole."""
        shared = list(state.get("shared", ()))
        return cls(dict(state["weights"]), dict(state.get("attributes", {})), shared)

    def share_with(self, model: nn.Module) -> None:
        """Take what `state_dict` left out from the model that was saved beside it."""
        tensors, held = _tensors(model), self.weights.keys() | self.attributes.keys()
        weights = model.state_dict().keys() | dict(model.named_parameters()).keys()
        for name in (set(self.shared) - held) & tensors.keys():
            part = self.weights if name in weights else self.attributes
            part[name] = copy_on_write(tensors[name])

    def part_from(self, model: nn.Module) -> None:
        """Training is over: note what `model` still has, and let go of its device."""
        self.omitted = sorted(self._unchanged(model))
        for part in (self.weights, self.attributes):
            part.update({name: copy_to_keep(part[name]) for name in self.shared if name in part})

    def _items(self) -> Iterator[tuple[str, Any]]:
        yield from self.weights.items()
        yield from self.attributes.items()

    def _unchanged(self, model: nn.Module) -> set[str]:
        tensors, own = _tensors(model) if self.shared else {}, dict(self._items())
        return {
            name
            for name in tensors.keys() & own.keys() & set(self.shared)
            if same_memory(own[name], tensors[name]) or are_equal(own[name], tensors[name])
        }

    def _without(self, names: set[str]) -> Self:
        def rest(part: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in part.items() if name not in names}

        shared = [name for name in self.shared if name not in names]
        return type(self)(rest(self.weights), rest(self.attributes), shared)


def _is_shared(value: object) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad or value.layout is not torch.strided:
        return False
    return not value.is_quantized and (isinstance(value, nn.Parameter) or value.numel() > LARGE)


def _copied(value: Any) -> Any:
    if _is_shared(value):
        return copy_on_write(value)
    return (
        value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Any] = {name: value for name, _, _, value in state_attributes(model)}
    found |= dict(model.named_parameters(remove_duplicate=False))
    found |= dict(model.named_buffers(remove_duplicate=False))
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}
