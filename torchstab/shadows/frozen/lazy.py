"""Outputs of frozen modules that are fetched only if something reads them.

A frozen part is often a chain of modules, each of which only feeds the next. Lazy outputs pass
along the chain for free, and show which of them the rest of the model needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torchstab.isolation.torch_internals import as_plain_tensors, tree_map_only, version_of

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_nested", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.__len__, Tensor.is_floating_point),
}


class CallOutput(NamedTuple):
    """The origin of a tensor: which output of which call. Equal origins mean equal values."""

    result: object
    place: int
    rows: tuple[int, ...] | None = None
    """None for all of them."""


class LazyTensor(Tensor):
    """Acts as the tensor that it fetches, on the first operation that needs values."""

    _value: Tensor | None
    _version_read: int

    def become(
        self, origin: CallOutput, fetch: Callable[[], Tensor], on_read: Callable[[Tensor], object]
    ) -> None:
        """Take other values. `on_read` gets them when code outside the frozen part reads them."""
        self.origin, self.fetch, self._on_read, self._value = origin, fetch, on_read, None

    @property
    def is_read(self) -> bool:
        """Whether any operation has needed its values."""
        return self._value is not None

    @property
    def is_unchanged(self) -> bool:
        """Whether it still has the values of its origin."""
        value = self._value
        return value is None or not (value.requires_grad or version_of(value) != self._version_read)

    def peek(self) -> Tensor:
        """Its values, without reporting that they were read."""
        return self.fetch() if self._value is None else self._value

    def read(self) -> Tensor:
        """The tensor that it stands for from now on."""
        if self._value is None:
            self._value = value = self.fetch()
            self._version_read = version_of(value)
            self._on_read(value)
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
