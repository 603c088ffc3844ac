"""Following, while code runs, which tensors each tensor is computed from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchstab.isolation.torch_internals import TorchDispatchMode, tree_leaves

_aten = torch.ops.aten
_READS_ONLY_SHAPES = frozenset(
    getattr(_aten, name)
    for fill in ("empty", "full", "ones", "zeros")
    for name in (f"{fill}_like", f"new_{fill}")
) | {_aten.rand_like, _aten.randn_like, _aten.randint_like}
_GIVES_PROBABILITIES = frozenset({_aten.sigmoid, _aten.sigmoid_, _aten._softmax})
_COPIES = frozenset({_aten.clone, _aten._to_copy, _aten.clamp})


class PythonValues:
    """The source of one tensor that was made from a list, a number or an array."""


class DataFlow(TorchDispatchMode):
    """Inside it, each operation's result inherits the sources of its arguments.

    Sources belong to memory, so views share them, and a write in place adds to them.

    Attributes:
        bytes_written: The size of all the results so far.

    Example:
        >>> x, y, flow = torch.ones(2), torch.ones(2), DataFlow()
        >>> flow.mark(x, "x"), flow.mark(y, "y")
        (None, None)
        >>> with flow:
        ...     z = torch.zeros_like(y).add_(x)
        >>> set(flow.sources(z))
        {'x'}
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.bytes_written = 0
        self._sources = WeakIdKeyDictionary()
        self._probabilities = WeakIdKeyDictionary()

    def mark(self, tensor: Tensor, *sources: Hashable) -> None:
        """Add to the sources of `tensor`."""
        self._sources[_memory(tensor)] = self.sources(tensor).union(sources)

    def sources(self, tensor: Tensor) -> frozenset[Hashable]:
        """The marks of all the tensors that `tensor` was computed from."""
        found: frozenset[Hashable] = self._sources.get(_memory(tensor), frozenset())
        return found

    def is_probability(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the result of a sigmoid or a softmax, or a copy of one."""
        return _memory(tensor) in self._probabilities

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        operator = getattr(func, "overloadpacket", func)
        is_view = getattr(func, "is_view", False) and operator is not _aten.lift_fresh
        if operator in _READS_ONLY_SHAPES or (is_view and _is_view(value, args[0])):
            return value
        if operator in _GIVES_PROBABILITIES or (
            operator in _COPIES and self.is_probability(args[0])
        ):
            self._probabilities[_memory(value)] = True
        is_selection = operator is _aten.index and all(_is_mask(index) for index in args[1])
        if is_selection or operator is _aten.masked_select:
            args = args[:1]  # A mask chooses rows, and does not change their values.
        given = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        sources: set[Hashable] = set().union(*map(self.sources, given))
        if operator is _aten.lift_fresh:
            sources.add(PythonValues())
        for result in tree_leaves(value):
            if isinstance(result, Tensor):
                self.bytes_written += result.numel() * result.element_size()
                self.mark(result, *sources)
        return value


def _is_view(value: Any, base: Tensor) -> bool:
    return isinstance(value, Tensor) and _memory(value) is _memory(base)


def _is_mask(index: Tensor | None) -> bool:
    return index is None or index.dtype is torch.bool


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
