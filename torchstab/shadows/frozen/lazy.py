"""Outputs of frozen modules that are fetched only if something reads them.

A frozen part is often a chain of modules, each of which only feeds the next. Lazy outputs pass
along the chain for free, and show which of them the rest of the model needs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstab.isolation.torch_internals import (
    as_plain_tensors,
    tensor_without_data,
    tree_map_only,
    version_of,
)

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_nested", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.__len__, Tensor.is_floating_point),
}


class TensorLayout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> TensorLayout:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


class ValueSource(NamedTuple):
    """Where a `LazyTensor` gets its values."""

    origin: Hashable
    """Equal origins mean equal values."""
    fetch: Callable[[], Tensor]
    on_read: Callable[[Tensor], object]
    """Is given the values when code outside the frozen part first reads them."""


class LazyTensor(Tensor):
    """Acts as the tensor that its `source` fetches, on the first operation that needs values."""

    source: ValueSource
    _value: Tensor | None
    _version_read: int

    @classmethod
    def of(cls, layout: TensorLayout, source: ValueSource) -> LazyTensor:
        lazy: LazyTensor = tensor_without_data(cls, *layout)
        lazy.become(source)
        return lazy

    @property
    def is_read(self) -> bool:
        """Whether any operation has needed its values."""
        return self._value is not None

    @property
    def is_unchanged(self) -> bool:
        """Whether it still has its source's values."""
        value = self._value
        return value is None or not (value.requires_grad or version_of(value) != self._version_read)

    def become(self, source: ValueSource) -> None:
        """Take other values, as from an operation in place."""
        self.source, self._value = source, None

    def peek(self) -> Tensor:
        """Its values, without telling the source that they were read."""
        return self.source.fetch() if self._value is None else self._value

    def read(self) -> Tensor:
        """The tensor that it stands for from now on."""
        if self._value is None:
            self._value = value = self.source.fetch()
            self._version_read = version_of(value)
            self.source.on_read(value)
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS and not args[0].is_read:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """TorchScript and compiled extensions come this way."""
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyObject:
    """Stands for the key-value cache that a transformer returns, and that training ignores."""

    def __init__(self, fetch: Callable[[], object]) -> None:
        self._fetch = fetch

    @staticmethod
    def can_replace(value: object) -> bool:
        return type(value).__module__ == "transformers.cache_utils"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetch(), name)
