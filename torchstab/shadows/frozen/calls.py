"""One call of a module as data: its arguments and its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.isolation.torch_internals import (
    storage_identity,
    tensor_without_data,
    tree_flatten,
    tree_unflatten,
    version_of,
)
from torchstab.shadows.frozen.interception import call_unintercepted
from torchstab.shadows.frozen.lazy import CallOutput, LazyObject, LazyTensor
from torchstab.shadows.frozen.module_state import ModuleState
from torchstab.shadows.frozen.rows import corner, is_by_row, rows_of

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})


@dataclass
class Arguments:
    """The arguments of a call, as a flat list of tensors and plain values."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """None if a gradient flows through one, or if one cannot be compared."""
        if any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return None
        leaves, structure = tree_flatten((args, kwargs))
        for place, leaf in enumerate(leaves):
            if type(leaf) is LazyTensor and not leaf.is_unchanged:
                leaves[place] = leaf = leaf.read()
            if not (type(leaf) in _PLAIN or type(leaf) is LazyTensor or _is_constant(leaf)):
                return None
        return cls(leaves, structure)

    @property
    def row_count(self) -> int:
        """The size of the batch, taken to be the first dimension of the first tensor."""
        sizes = (leaf.shape[0] for leaf in self.leaves if isinstance(leaf, Tensor) and leaf.ndim)
        return next((size for size in sizes if size != 1), 1)

    def mapped(self, change: Callable[[Tensor], Any]) -> Arguments:
        """With `change` applied to each tensor."""
        leaves = [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return Arguments(leaves, self.structure)

    def rows(self, places: Sequence[int], count: int) -> Arguments:
        """A copy with only some of its `count` rows."""
        return self.mapped(lambda t: rows_of(t, places, count))

    def pass_to(self, module: nn.Module) -> Any:
        """Call `module`, which really computes."""
        return call_unintercepted(module, *tree_unflatten(self.leaves, self.structure))


class TensorLayout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> TensorLayout:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


@dataclass(eq=False)
class Result:
    """What a call returned, to answer other calls with.

    Attributes:
        leaves: The flattened output, with a `TensorLayout` in the place of each tensor.
        row_count: The size of the call's batch.
        passed_on: For each output that is one of the arguments itself, its place among those.
        kept: The values of some outputs, by their place, each with its version.
    """

    structure: Any
    row_count: int
    leaves: list[Any] = field(default_factory=list)
    passed_on: dict[int, int] = field(default_factory=dict)
    kept: dict[int, tuple[Tensor, int]] = field(default_factory=dict)

    @classmethod
    def observe(
        cls, module: nn.Module, arguments: Arguments
    ) -> tuple[Any, list[Any], Result | None]:
        """Call `module`. Return its output, that flattened, and a result if it can be replayed."""
        tensors = {id(t): (at, t) for at, t in enumerate(arguments.leaves) if isinstance(t, Tensor)}
        versions = {key: version_of(tensor) for key, (_, tensor) in tensors.items()}
        row_count, output = arguments.row_count, arguments.pass_to(module)
        values, structure = tree_flatten(output)
        storages = {storage_identity(tensor.untyped_storage()) for _, tensor in tensors.values()}
        result = cls(structure, row_count)
        for place, value in enumerate(values):
            if id(value) in tensors:
                result.passed_on[place] = tensors[id(value)][0]
                versions.pop(id(value), None)
                value = TensorLayout.of(value)
            elif _is_constant(value) and storage_identity(value.untyped_storage()) not in storages:
                value = TensorLayout.of(value)
            elif LazyObject.can_replace(value):
                value = LazyObject
            elif type(value) not in _PLAIN:
                return output, values, None
            result.leaves.append(value)
        is_written = any(version_of(tensors[key][1]) != old for key, old in versions.items())
        return output, values, None if is_written else result

    def keep(self, place: int, tensor: Tensor) -> None:
        """Answer with `tensor` as the output at `place`, unless it is changed before that."""
        self.kept[place] = tensor, version_of(tensor)

    def can_replay(self, arguments: Arguments) -> bool:
        """A module may have worked in place, which can only be replayed on a lazy tensor."""
        returned = (arguments.leaves[place] for place in self.passed_on.values())
        return all(type(tensor) is LazyTensor and not tensor.is_read for tensor in returned)

    def replay(
        self,
        arguments: Arguments,
        compute: Callable[[], list[Any]],
        on_read: Callable[[int, Tensor], object],
        rows: tuple[int, ...] | None = None,
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> Any:
        """The output of a call with `arguments`, made of lazy tensors.

        Args:
            arguments: Equal to those that gave this result, or to some of their rows.
            compute: Gives the flattened output, where a value is read that was not kept.
            on_read: Gets the place and the values of each output that is read.
            rows: Which rows the arguments are, if not all.
            shapes: Of each output for one row, if the arguments have less padding.
        """

        def shape_at(place: int) -> tuple[int, ...]:
            whole: tuple[int, ...] = self.leaves[place].shape
            own = whole if shapes is None else shapes[place]
            return (len(rows), *own[1:]) if rows and is_by_row(whole, self.row_count) else own

        def fetch(place: int) -> Any:
            whole, version = self.kept.get(place, (None, 0))
            if whole is None or version_of(whole) != version:
                return compute()[place]
            if rows is None:
                return whole.to(self.leaves[place].device, copy=True)
            own = rows_of(whole, rows, self.row_count)
            return own if shapes is None else corner(own, shape_at(place)).contiguous()

        values = list(self.leaves)
        for place, leaf in enumerate(self.leaves):
            if leaf is LazyObject:
                values[place] = LazyObject(partial(fetch, place))
            elif type(leaf) is TensorLayout:
                if place in self.passed_on:
                    values[place] = arguments.leaves[self.passed_on[place]]
                else:
                    values[place] = tensor_without_data(LazyTensor, shape_at(place), *leaf[1:])
                # With less padding, they are not rows of what this call returned.
                origin = CallOutput(self if shapes is None else object(), place, rows)
                values[place].become(origin, partial(fetch, place), partial(on_read, place))
        return tree_unflatten(values, self.structure)


def recomputation(
    module: nn.Module, state: ModuleState, arguments: Arguments
) -> Callable[[], list[Any]]:
    """A function that makes a skipped call after all, and returns its flattened output."""
    autocast = partial(torch.autocast, *autocast_state(arguments))
    suppliers = arguments.mapped(_supplier)

    @cache
    def compute() -> list[Any]:
        now = [(part, part.training) for part, _ in state.modes]
        leaves = [leaf() if callable(leaf) else leaf for leaf in suppliers.leaves]
        try:
            _set_modes(state.modes)
            with torch.no_grad(), autocast():
                return tree_flatten(Arguments(leaves, suppliers.structure).pass_to(module))[0]
        finally:
            _set_modes(now)

    return compute


def autocast_state(arguments: Arguments) -> tuple[str, torch.dtype, bool]:
    """The arguments of the `torch.autocast` that is in force for a call."""
    devices = (leaf.device.type for leaf in arguments.leaves if isinstance(leaf, Tensor))
    device = next(devices, "cpu")
    return device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def is_trained(module: nn.Module) -> bool:
    """Whether a call of `module` now would send gradients to any of its weights."""
    return torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())


def _is_constant(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
    )


def _supplier(tensor: Tensor) -> Callable[[], Tensor]:
    """Gives copies of `tensor` as it is now, whatever happens to it later."""
    if type(tensor) is not LazyTensor:
        return tensor.clone().clone
    fetch = tensor.fetch
    return tensor.peek().clone().clone if tensor.is_read else lambda: fetch().clone()


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    for module, is_training in modes:
        module.training = is_training
