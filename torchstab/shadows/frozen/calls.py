"""One call of a module as data: its arguments, its result, and the module's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstab.isolation.equality import are_equal
from torchstab.isolation.torch_internals import (
    MODULE_BOOKKEEPING,
    call_directly,
    has_call_hooks,
    own_buffers,
    own_parameters,
    storage_identity,
    tree_flatten,
    tree_unflatten,
    version_of,
)
from torchstab.shadows.frozen.interception import not_intercepted
from torchstab.shadows.frozen.lazy import LazyObject, LazyTensor, TensorLayout, ValueSource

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
        return self.mapped(lambda t: t[list(places)] if is_by_row(t.shape, count) else t.clone())

    def pass_to(self, module: nn.Module) -> Any:
        """Call `module`, which really computes."""
        args, kwargs = tree_unflatten(self.leaves, self.structure)
        with not_intercepted():
            return call_directly(module)(*args, **kwargs)


class Argument(NamedTuple):
    """A result that is the very tensor at this place among the arguments."""

    place: int
    layout: TensorLayout


@dataclass
class Result:
    """The form of what a call returned.

    Attributes:
        leaves: For each tensor its `TensorLayout`, or an `Argument`. Other values are kept.
    """

    leaves: list[Any]
    structure: Any

    @classmethod
    def observe(
        cls, module: nn.Module, arguments: Arguments
    ) -> tuple[Any, list[Any], Result | None]:
        """Call `module`. Return its output, that flattened, and its form if it can be replayed."""
        tensors = {at: t for at, t in enumerate(arguments.leaves) if isinstance(t, Tensor)}
        versions = {at: version_of(tensor) for at, tensor in tensors.items()}
        output = arguments.pass_to(module)
        values, structure = tree_flatten(output)
        places = {id(tensor): at for at, tensor in tensors.items()}
        storages = {storage_identity(tensor.untyped_storage()) for tensor in tensors.values()}
        leaves: list[Any] = []
        for value in values:
            if id(value) in places:
                leaves.append(Argument(places[id(value)], TensorLayout.of(value)))
                versions.pop(places[id(value)], None)
            elif _is_constant(value) and storage_identity(value.untyped_storage()) not in storages:
                leaves.append(TensorLayout.of(value))
            elif type(value) in _PLAIN:
                leaves.append(value)
            elif LazyObject.can_replace(value):
                leaves.append(LazyObject)
            else:
                return output, values, None
        is_written = any(version_of(tensors[at]) != old for at, old in versions.items())
        return output, values, None if is_written else cls(leaves, structure)

    def can_replay(self, arguments: Arguments) -> bool:
        """A module may have worked in place, which can only be replayed on a lazy tensor."""
        returned = (arguments.leaves[leaf.place] for leaf in self.leaves if type(leaf) is Argument)
        return all(type(tensor) is LazyTensor and not tensor.is_read for tensor in returned)

    def replay(
        self,
        arguments: Arguments,
        source: Callable[[int], ValueSource],
        shape: Callable[[int, tuple[int, ...]], tuple[int, ...]] = lambda _, shape: shape,
    ) -> Any:
        """An output of this form, whose tensor at each place has that `source` and `shape`."""
        values = []
        for place, leaf in enumerate(self.leaves):
            if type(leaf) is TensorLayout:
                leaf = LazyTensor.of(leaf._replace(shape=shape(place, leaf.shape)), source(place))
            elif type(leaf) is Argument:
                leaf = arguments.leaves[leaf.place]
                leaf.become(source(place))
            elif leaf is LazyObject:
                leaf = LazyObject(source(place).fetch)
            values.append(leaf)
        return tree_unflatten(values, self.structure)


@dataclass
class ModuleState:
    """What a module's output can depend on, besides its arguments and global variables."""

    settings: list[object]
    tensors: list[Tensor]
    modes: list[tuple[nn.Module, bool]]

    @classmethod
    def of(cls, module: nn.Module) -> ModuleState | None:
        """None if the module has hooks, which would not run if its call were skipped."""
        state, seen = cls([], [], []), set[int]()
        for part in module.modules():
            if has_call_hooks(part):
                return None
            state.modes.append((part, part.training))
            state.settings.append(part.training)
            for name, value in vars(part).items():
                if name not in MODULE_BOOKKEEPING:
                    state._add(value, seen, depth=2)
            for tensors in (own_parameters(part), own_buffers(part)):
                state.tensors += [tensor for tensor in tensors.values() if tensor is not None]
        return state

    def matches(self, other: ModuleState) -> bool:
        """Whether the two modules compute the same function."""
        if self.settings != other.settings or len(self.tensors) != len(other.tensors):
            return False
        pairs = zip(self.tensors, other.tensors, strict=True)
        return all(_is_one_view(ours, theirs) or are_equal(ours, theirs) for ours, theirs in pairs)

    def _add(self, value: Any, seen: set[int], depth: int) -> None:
        if type(value) in _PLAIN:
            self.settings.append(value if value == value else "NaN")
        elif isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            self.settings.append(len(value))
            if depth and len(value) <= 16:
                for item in value.values() if isinstance(value, dict) else value:
                    self._add(item, seen, depth - 1)
        elif depth and not callable(value) and id(value) not in seen:
            seen.add(id(value))  # All the layers of a transformer hold one configuration.
            for item in getattr(value, "__dict__", {}).values():
                self._add(item, seen, depth - 1)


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


def is_by_row(shape: Sequence[int], count: int) -> bool:
    """Whether a tensor of `shape` has one row for each of `count` examples."""
    return len(shape) > 0 and shape[0] == count


def row_digests(tensor: Tensor) -> list[int]:
    """A 64-bit hash of each row, computed on the tensor's device."""
    if not tensor.numel():
        return []
    rows = torch.atleast_1d(tensor)
    words = rows.flatten().contiguous().view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    words = words.view(len(rows), -1)
    factors = _random_factors(words.shape[1]).to(tensor.device)
    blocks = words.split(max(1, 2**20 // len(factors)))
    return torch.cat([block.long().mul_(factors).sum(1) for block in blocks]).tolist()


@lru_cache(maxsize=4)
def _random_factors(count: int) -> Tensor:
    return torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0), device="cpu")


def _is_one_view(first: Tensor, second: Tensor) -> bool:
    """A quick test for the weights that copies share."""
    is_plain = type(first) is type(second) is nn.Parameter and first.layout is torch.strided
    return is_plain and first.is_set_to(second)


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
    fetch = tensor.source.fetch
    return tensor.peek().clone().clone if tensor.is_read else lambda: fetch().clone()


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    for module, is_training in modes:
        module.training = is_training
