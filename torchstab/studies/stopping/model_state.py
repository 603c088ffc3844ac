"""A model's whole state at one check, to load again later."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from inspect import isfunction
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset
from torchmetrics import Metric

from torchstab.isolation.code import is_library
from torchstab.isolation.copying import LARGE
from torchstab.isolation.equality import are_equal
from torchstab.isolation.walk import BULK, dictionary_of
from torchstab.isolation.weights import copy_on_write, copy_to_keep, load_weights, same_memory

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ARRAY = "torchstab.ndarray"
_SCALARS = (bool, int, float, str, bytes, type(None))
_ARRAY_LIMIT = 2**20
"""A NumPy array with more numbers than this is data, and not state."""


class _NotPlainError(Exception):
    """A checkpoint that is loaded with `weights_only=True` could not hold this value."""


@dataclass
class ModelState:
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
        state = dict(model.named_parameters()) | model.state_dict(keep_vars=True)
        weights = {name: value for name, value in state.items() if not is_lazy(value)}
        attributes = {name: x for name, x in _packed_attributes(model).items() if name not in state}
        distinct = {id(value): value for value in weights.values()}  # Tied weights are copied once.
        copies = {key: _copied(value) for key, value in distinct.items()}
        return cls(
            {name: copies[id(value)] for name, value in weights.items()},
            {name: _copied(value) for name, value in attributes.items()},
            [name for name, value in (weights | attributes).items() if _can_share(value)],
        )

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

        items = (whole.weights | whole.attributes).items()
        return whole._without({name for name, value in items if not is_learnt(name, value)})

    def load_into(self, model: nn.Module) -> None:
        """Give `model` this state."""
        changed = self._without(self._unchanged(model))
        # A module keeps the extra state that it is handed, and may go on to change it.
        weights = {
            n: x if isinstance(x, Tensor) else _copied(x) for n, x in changed.weights.items()
        }
        load_weights(model, weights)
        _load_attributes(model, changed.attributes)

    def state_dict(self, model: nn.Module | None) -> dict[str, Any]:
        """Plain values and tensors, less the shared ones that `model` still has."""
        stored = self._without(set(self.omitted) if model is None else self._unchanged(model))
        return {"weights": stored.weights, "attributes": stored.attributes, "shared": self.shared}

    def share_with(self, model: nn.Module) -> None:
        """Once loaded: take what `state_dict` left out from the model that was saved with it."""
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

    def _unchanged(self, model: nn.Module) -> set[str]:
        tensors, own = _tensors(model) if self.shared else {}, self.weights | self.attributes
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


def _can_share(value: object) -> bool:
    """Whether `value` is a frozen weight or a large constant tensor, which need not be copied."""
    if not isinstance(value, Tensor) or value.requires_grad or value.layout is not torch.strided:
        return False
    return not value.is_quantized and (isinstance(value, nn.Parameter) or value.numel() > LARGE)


def _copied(value: Any) -> Any:
    if _can_share(value):
        return copy_on_write(value)
    return (
        value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Any] = {name: value for name, _, _, value in _state_attributes(model)}
    found |= dict(model.named_parameters(remove_duplicate=False))
    found |= dict(model.named_buffers(remove_duplicate=False))
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _state_attributes(model: nn.Module) -> Iterator[tuple[str, object, str, Any]]:
    """Yield the path, holder, name and value of each attribute that may be the model's state."""
    for prefix, module in model.named_modules():
        if isinstance(module, Metric):
            continue
        cls: type = type(module)
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            is_private = name.startswith("_") and not isinstance(value, Tensor)
            if name in _MODULE_INTERNALS or (is_private and name in _library_names(cls)):
                continue
            path = f"{prefix}.{name}" if prefix else name
            if _is_record(value):
                yield from ((f"{path}.{own}", value, own, x) for own, x in vars(value).items())
            else:
                yield path, module, name, value


def _packed_attributes(model: nn.Module) -> dict[str, Any]:
    """Those attributes that are plain, in a form that a checkpoint can hold. Not a copy."""
    found = {}
    for path, _, _, value in _state_attributes(model):
        with suppress(_NotPlainError):
            found[path] = _packed(value)
    return found


def _load_attributes(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """Set each attribute that differs from its stored value, except a log that has grown."""
    present = _packed_attributes(model)
    for path, holder, name, value in list(_state_attributes(model)):
        if path not in stored:
            continue
        is_long_log = path not in present and isinstance(value, list | dict)
        is_same = are_equal if isinstance(value, deque) else _extends
        if not (is_long_log or (path in present and is_same(present[path], stored[path]))):
            # The old object is left as it is, since the user may hold it too.
            with suppress(AttributeError):  # A frozen dataclass.
                setattr(holder, name, _unpacked(stored[path], like=value))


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
def _library_names(cls: type) -> frozenset[str]:
    """The attributes that the methods of a module's library classes work with."""
    bases = [base for base in cls.__mro__ if is_library(base.__module__.partition(".")[0])]
    methods = [member for base in bases for member in vars(base).values() if isfunction(member)]
    return frozenset(name for method in methods for name in method.__code__.co_names)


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
        like = like if isinstance(like, dict) else {}
        restored = copy.copy(like)
        restored.clear()
        restored.update({key: _unpacked(item, like.get(key)) for key, item in value.items()})
        return restored
    if isinstance(value, list | tuple | set):
        present = like if isinstance(like, list | tuple | deque) else ()
        items = map(_unpacked, value, chain(present, repeat(None)))
        return deque(items, like.maxlen) if isinstance(like, deque) else type(value)(items)
    return value
