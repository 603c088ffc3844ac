"""Deep equality of tensors, arrays, containers and the objects that hold them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstab.isolation.walk import SCALARS, attributes_of, enclosed_by
from torchstab.isolation.weights import same_memory, stored_values


def are_equal(first: object, second: object) -> bool:
    """Whether two objects have the same types and values all the way down.

    NaN equals NaN, and a tensor's device does not count. An object that cannot be looked into
    must say itself that it is equal.

    Example:
        >>> are_equal({"x": [torch.tensor(torch.nan)]}, {"x": [torch.tensor(torch.nan)]})
        True
        >>> are_equal(torch.zeros(1), torch.zeros(1, dtype=torch.int64))
        False
    """
    pending: list[tuple[Any, Any]] = [(first, second)]
    compared: dict[tuple[int, int], object] = {}  # It holds the objects, so that ids stay unique.
    while pending:
        ours, theirs = pair = pending.pop()
        if ours is theirs or (id(ours), id(theirs)) in compared:
            continue
        compared[id(ours), id(theirs)] = pair
        if (parts := _parts(ours, theirs)) is None:
            return False
        pending += parts
    return True


def _parts(first: Any, second: Any) -> list[tuple[Any, Any]] | None:
    """The pairs that must still be compared, or None if the two differ already."""
    cls: Any = type(first)
    if issubclass(cls, Tensor) and issubclass(type(second), Tensor):
        return [] if _are_equal_tensors(first, second) else None
    if cls is not type(second):
        return None
    if cls in SCALARS:
        return [] if first == second or (first != first and second != second) else None
    if issubclass(cls, np.ndarray | np.generic):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return None
        if first.dtype.hasobject:
            return [(first.tolist(), second.tolist())]
        if first.tobytes() == second.tobytes():  # Much faster.
            return []
        return [] if np.array_equal(first, second, equal_nan=first.dtype.kind in "fcmM") else None
    if issubclass(cls, Mapping):
        return [(first[k], second[k]) for k in first] if first.keys() == second.keys() else None
    if issubclass(cls, list | tuple | deque):
        if {*map(type, first), *map(type, second)} in ({int}, {str}):  # Much faster.
            return [] if first == second else None
        return list(zip(first, second, strict=True)) if len(first) == len(second) else None
    if cls is MethodType:
        return [(first.__func__, second.__func__), (first.__self__, second.__self__)]
    if cls is FunctionType:
        held = dict(enclosed_by(first)), dict(enclosed_by(second))
        return [held] if first.__code__ is second.__code__ else None
    if hasattr(cls, "equals"):  # A table of pandas or Arrow.
        return [] if first.equals(second) else None
    constructor: object = cls.__new__
    if constructor is object.__new__ and cls is not object:
        return [(attributes_of(first), attributes_of(second))]
    return [] if (first == second) is True else None


def _are_equal_tensors(first: Tensor, second: Tensor) -> bool:
    if first.is_nested or second.is_nested:
        return first.is_nested == second.is_nested and are_equal(first.unbind(), second.unbind())
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if same_memory(first, second):
        return True
    first, second = first.detach(), second.detach().to(first.device)
    if first.layout is not torch.strided and not first.is_mkldnn:
        first, second = first.to_sparse().coalesce(), second.to_sparse().coalesce()
        if not torch.equal(first.indices(), second.indices()):
            return False
    first, second = stored_values(first), stored_values(second)
    if torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
