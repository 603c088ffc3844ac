"""The state of a model that is in no `state_dict`: its plain attributes and unsaved buffers."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset
from torchmetrics import Metric

from torchstab.isolation.code import names_in, own_methods
from torchstab.isolation.walk import BULK, dictionary_of

_BOOKS = frozenset(vars(nn.Module()))
_ARRAY = "torchstab.ndarray"
_SCALARS = (bool, int, float, str, bytes, type(None))
_ARRAY_LIMIT = 2**20
"""A NumPy array with more numbers than this is data, and not state."""


class _NotPlainError(Exception):
    """A checkpoint that is loaded with `weights_only=True` could not hold this value."""


def state_attributes(model: nn.Module) -> Iterator[tuple[str, object, str, Any]]:
    """Yield the path, holder, name and value of each attribute that may be the model's state."""
    for prefix, module in model.named_modules():
        if isinstance(module, Metric):
            continue
        cls: type = type(module)
        used = _names_used_by(cls)
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            # Private names that the user's classes never mention are the framework's own books.
            is_private = name.startswith("_") and name not in used and not isinstance(value, Tensor)
            if is_private or name in _BOOKS:
                continue
            path = f"{prefix}.{name}" if prefix else name
            if _is_record(value):
                yield from ((f"{path}.{own}", value, own, x) for own, x in vars(value).items())
            else:
                yield path, module, name, value


def packed_attributes(model: nn.Module) -> dict[str, Any]:
    """Those attributes that are plain, in a form that a checkpoint can hold. Not a copy."""
    found = {}
    for path, _, _, value in state_attributes(model):
        with suppress(_NotPlainError):
            found[path] = _packed(value)
    return found


def load_attributes(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """Set each attribute that differs from its stored value, except a log that has grown."""
    present = packed_attributes(model)
    for path, holder, name, value in list(state_attributes(model)):
        if path not in stored:
            continue
        is_long_log = path not in present and isinstance(value, list | dict)
        is_same = are_equal if isinstance(value, deque) else _extends
        if not (is_long_log or (path in present and is_same(present[path], stored[path]))):
            # The old object is left as it is, since the user may hold it too.
            with suppress(AttributeError):  # A frozen dataclass.
                setattr(holder, name, _unpacked(stored[path], like=value))


def are_equal(first: Any, second: Any) -> bool:
    """Whether two packed values are the same."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_dense = first.layout is second.layout is torch.strided
        return is_dense and torch.equal(first.to(second.device), second)
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second)


def _extends(present: Any, stored: Any) -> bool:
    """Whether `present` is `stored`, or only adds entries to it, as a history of losses does."""
    if isinstance(present, dict) and isinstance(stored, dict) and _ARRAY not in stored:
        is_kept = all(key in present and _extends(present[key], stored[key]) for key in stored)
        return is_kept and _are_entries(present[key] for key in present.keys() - stored.keys())
    if isinstance(present, list) and isinstance(stored, list):
        return are_equal(present[: len(stored)], stored) and _are_entries(present[len(stored) :])
    return are_equal(present, stored)


def _are_entries(items: Iterable[Any]) -> bool:
    # A list of whole tensors is a memory that the model predicts from.
    return not any(isinstance(item, Tensor) and item.numel() > 1 for item in items)


@lru_cache(maxsize=256)
def _names_used_by(cls: type) -> frozenset[str]:
    return frozenset(name for method in own_methods(cls) for name in names_in(method.__code__))


def _is_record(value: object) -> bool:
    """Whether this is an object that holds nothing but plain values, such as running statistics."""
    fields = dictionary_of(value)
    if not fields or isinstance(value, Tensor | Dataset | Enum | dict | type):
        return False
    try:
        _packed(fields)
    except _NotPlainError:
        return False
    return True


def _packed(value: Any, depth: int = 0) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, Tensor) and not (isinstance(value, nn.Parameter) or is_lazy(value)):
        return value.detach()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= _ARRAY_LIMIT:
        return {_ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    kinds = (dict, deque) if depth == 0 else ()  # These get their type back from the present value.
    is_container = type(value) in (dict, list, tuple, set) or isinstance(value, kinds)
    if not is_container or len(value) > BULK or depth > 8:
        raise _NotPlainError
    if isinstance(value, dict):
        return {_packed(key, depth + 1): _packed(item, depth + 1) for key, item in value.items()}
    kind = list if isinstance(value, deque) else type(value)
    return kind(_packed(item, depth + 1) for item in value)


def _unpacked(value: Any, like: Any = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(like.device if isinstance(like, Tensor) else value.device, copy=True)
    if isinstance(value, dict) and _ARRAY in value:
        return value[_ARRAY].cpu().numpy().copy()
    if isinstance(value, dict):
        restored = copy.copy(like) if isinstance(like, dict) else {}
        restored.clear()
        restored.update({key: _unpacked(item) for key, item in value.items()})
        return restored
    if isinstance(value, list | tuple | set):
        items = map(_unpacked, value)
        return deque(items, like.maxlen) if isinstance(like, deque) else type(value)(items)
    return value
