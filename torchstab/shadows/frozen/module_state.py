"""All that a module holds, to tell whether a fold's copy of it computes what the model's does."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from logging import Logger
from threading import Thread
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstab.isolation.equality import are_equal
from torchstab.isolation.stand_ins import StandIn, is_output
from torchstab.isolation.torch_internals import MODULE_BOOKKEEPING, MODULE_PARTS, has_call_hooks
from torchstab.isolation.walk import (
    LINKS_TO_THE_TRAINER,
    SCALARS,
    SEQUENCES,
    Sealed,
    attributes_of,
    enclosed_by,
    parts_of,
)

MAX_VALUES = 100_000
MAX_ARRAY_BYTES = 2**24
"""Comparing more than these in each step would cost more than sharing saves."""

_PLAIN = SCALARS | {torch.dtype, torch.device, torch.Size}
_NOT_SETTINGS = MODULE_BOOKKEEPING | {*LINKS_TO_THE_TRAINER}
_NOT_ENTERED = (ModuleType, Logger, Thread, Sealed, StandIn)


class _NotComparableError(Exception):
    """The module has hooks, keeps its settings in TorchScript, or holds too large an array."""


@dataclass
class ModuleState:
    """What a module's output can depend on, besides its arguments and global variables.

    Attributes:
        settings: A copy of every plain value that it holds, however deep.
        tensors: Every tensor that it holds.
        modes: Each module in it, and whether that is in train mode.
        code: Its classes and functions, by id. They lead to the global variables.
    """

    settings: list[object]
    tensors: list[Tensor] = field(default_factory=list)
    modes: list[tuple[nn.Module, bool]] = field(default_factory=list)
    code: dict[int, object] = field(default_factory=dict)

    @classmethod
    def of(cls, module: nn.Module, autocast: object) -> ModuleState | None:
        """None if it cannot be compared, or has hooks, which would not run in a skipped call."""
        state, pending, seen = cls([autocast]), list[Any]([module]), dict[int, object]()
        try:
            while pending:
                if issubclass(type(value := pending.pop()), Tensor):
                    state.tensors.append(value)
                elif id(value) not in seen:
                    seen[id(value)] = value
                    parts = state._note(value)
                    if len(state.settings) + len(parts) > MAX_VALUES:
                        return None
                    state.settings += [p if type(p) in _PLAIN and p == p else ... for p in parts]
                    pending += [part for part in parts if type(part) not in _PLAIN]
        except _NotComparableError:
            return None
        return state

    def matches(self, other: ModuleState) -> bool:
        """Whether the two modules compute the same function, given the same global variables."""
        if self.settings != other.settings or len(self.tensors) != len(other.tensors):
            return False
        pairs = zip(self.tensors, other.tensors, strict=True)
        return all(_is_one_view(ours, theirs) or are_equal(ours, theirs) for ours, theirs in pairs)

    def _note(self, value: Any) -> Collection[Any]:
        """Note what `value` is, and return what it holds."""
        cls: Any = type(value)
        if cls is dict:
            return [len(value), *value, *value.values()]
        if cls in (set, frozenset) and _PLAIN.issuperset(map(type, value)):
            return sorted(map(repr, value))  # A copy may have another order.
        if cls in SEQUENCES:
            return [len(value), *value]
        if issubclass(cls, nn.Module):
            return self._note_module(value)
        if issubclass(cls, np.ndarray | np.generic) or _is_of_pandas(cls):
            return _cells_of(value)
        if issubclass(cls, _NOT_ENTERED) or is_output(value):
            return ()
        if issubclass(cls, type):
            self.code[id(value)] = value
            return [value.__qualname__]  # Each copy of a parametrized module has its own class.
        if cls is FunctionType:
            self.code[id(value.__code__)] = value
            return [id(value.__code__), *(held for _, held in enclosed_by(value))]
        if issubclass(cls, MethodType | partial):
            return [held for _, held in parts_of(value)]
        if cls is BuiltinFunctionType:
            return [value.__name__, value.__self__]
        return _held_by(value)

    def _note_module(self, module: nn.Module) -> list[Any]:
        if has_call_hooks(module) or isinstance(module, torch.jit.ScriptModule):
            raise _NotComparableError
        self.modes.append((module, module.training))
        cls, attributes = type(module), vars(module)
        self.code[id(cls)] = cls
        parts = [value for name, value in attributes.items() if name not in _NOT_SETTINGS]
        for name in MODULE_PARTS:
            parts += attributes[name].values()
        return [cls.__qualname__, *parts]


def _held_by(value: Any) -> list[Any]:
    """An object's class and attributes, and its contents if it extends a built-in type."""
    attributes = attributes_of(value).items()
    parts = [type(value), *(held for name, held in attributes if name not in _NOT_SETTINGS)]
    if issubclass(type(value), dict):
        return [*parts, dict(dict.items(value))]
    kinds = (kind for kind in (*SEQUENCES, int, float, str) if issubclass(type(value), kind))
    return [*parts, *(kind(value) for kind in kinds)]


def _cells_of(table: Any) -> list[Any]:
    if table.size > MAX_ARRAY_BYTES or (array := np.asarray(table)).nbytes > MAX_ARRAY_BYTES:
        raise _NotComparableError
    return list(array.flat) if array.dtype.hasobject else [array.tobytes()]


def _is_one_view(first: Tensor, second: Tensor) -> bool:
    """A quick test for the weights that copies share."""
    is_plain = type(first) is type(second) is nn.Parameter and first.layout is torch.strided
    return is_plain and first.is_set_to(second)


def _is_of_pandas(cls: type) -> bool:
    pandas = sys.modules.get("pandas")  # It is slow to import, and can only be here if it has been.
    return pandas is not None and issubclass(cls, pandas.DataFrame | pandas.Series)
