"""Finding the state outside the copied objects that their code can get at.

Code can change only what it names. So the search starts from the global variables, closures and
classes of the user's functions, and enters a data set only by the attributes that they mention.
"""

from __future__ import annotations

import array
import enum
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from torchstab.isolation.code import FRAMEWORKS, is_framework, names_of, package_of
from torchstab.isolation.copying import LARGE, THREAD_CONTROLS, copy_count
from torchstab.isolation.muting.diversions import Diverted
from torchstab.isolation.outside import places
from torchstab.isolation.outside.masks import CACHED, mask_for
from torchstab.isolation.outside.owners import TRAINED, Owners, is_function
from torchstab.isolation.randomness import GENERATOR_TYPES
from torchstab.isolation.stand_ins import StandIn, is_output
from torchstab.isolation.torch_internals import COMPILERS, MODULE_BOOKKEEPING, MODULE_PARTS
from torchstab.isolation.walk import (
    BULK,
    SCALARS,
    SEQUENCES,
    Found,
    Parts,
    attributes_of,
    dictionary_of,
    enclosed_by,
    is_link,
    items_of,
    members_of,
    parts_of,
    paths_among,
    slots_of,
    walk,
)

_READING = ("__getitem__", "__getitems__", "__iter__", "__len__", "__call__", "forward")
_NOT_RUN = (
    *("__init__", "prepare_data", "setup", "teardown", "test_step", "predict_step"),
    *(f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")),
)
_TRAINERS = FRAMEWORKS - {"builtins", "timm", "torch", "torchmetrics", "torchvision"}
_THREADED = {"_thread", "asyncio", "concurrent", "logging", "multiprocessing", "threading"}
_STATELESS = {"_pytest", "enum", "os", "pathlib", "re", "weakref"}
_NO_TRANSFORM = (type, nn.Module, BuiltinFunctionType, FunctionType, MethodType, partial)
_WAYS_TO_THE_DATA = ("batch_sampler", "collate_fn", "dataset", "sampler", "train_dataset")
_MOST_ITEMS = 100


class Search:
    """One look at all that some code can reach, outside the objects that shadows copy.

    Args:
        owners: The objects that shadows copy.
        callables: What they call without copying it.
        data: The training data set, its sampler and so on.
        reading: The search for what reading an example depends on. None makes this that search.

    Attributes:
        spots: Makes each place, by a key that stays the same from one search to the next.
        data_spots: The keys of the data objects' attributes.
        masks: What a copy sees in the place of some objects, by their ids.
        masked: Those objects.
        private: Makes a copy's own version of some others, which cannot be put back in place.
        thread_controls: Makes a stand-in for each thread and event, for a scoring copy.
        shared: The objects that have a place, which copies should refer to as they are.
        weights: The parameters and buffers of the modules among them.
        paths: The paths among them, and in the code.
        names: What the code names.
        written: What it is seen to write to.
        called: What it calls a method of, only for the effect.
        changed: Both of those, and what it assigns on `self`.
    """

    def __init__(
        self,
        owners: Owners,
        callables: Iterable[object],
        data: Sequence[object],
        reading: Search | None,
    ) -> None:
        self.spots: dict[Hashable, Callable[[], places.Place]] = {}
        self.data_spots: set[Hashable] = set()
        self.masks: dict[int, object] = {}
        self.masked: dict[int, Found] = {}
        self.private: dict[int, Callable[[], object]] = {}
        self.thread_controls: dict[int, Callable[[], object]] = {}
        self.shared: dict[int, object] = {}
        self.generators: list[object] = []
        self.weights: list[Tensor] = []
        self.paths: set[str] = set()
        self.code: set[CodeType] = set()
        self.names = {"__setitem__"} if reading else set(_READING)
        self.written: set[str] = set()
        self.called: set[str] = set()
        self.changed: set[str] = set()
        self._owners, self._reading = owners, reading
        self._data = {id(each) for each in data}
        self._enters_data = True
        self._unshared = set(owners.weights)
        self._waiting: list[tuple[Callable[[], bool], Callable[[], object]]] = []
        self._roots = [Found(each) for each in callables]
        for found in owners.exits:
            self._when_named(found) if _is_data(found.value) else self._roots.append(found)
        for function in owners.closures:
            self._roots += [Found(value, name) for name, value in self._globals_of(function)]
        for found in owners.data:
            self._when_named(found)
        self._seen: dict[int, object] = {}
        self._follow()
        # Code that cannot get at the data can still iterate it, which may advance its counters.
        self._enters_data = reading is None or not self.names.isdisjoint(_WAYS_TO_THE_DATA)
        self._roots += [Found(o) for o in data if self._enters_data or not is_function(o)]
        self._follow()
        self.shared = {key: item for key, item in self.shared.items() if key not in self._unshared}

    def _follow(self) -> None:
        while self._roots:
            roots, self._roots = self._roots, []
            self.paths |= paths_among(walk(roots, self._parts, self._seen))
            waiting, self._waiting = self._waiting, []
            for is_due, action in waiting:
                action() if is_due() else self._waiting.append((is_due, action))

    def _parts(self, found: Found) -> Parts:
        key, owners = id(found.value), self._owners
        mask = mask_for(found, key in owners.trained, self._is_written(found))
        # An owner stays as it is, but for a shadow that has a copy of it.
        if mask is not None or key in owners.objects:
            self.masks[key], self.masked[key] = found.value if mask is None else mask, found
        if mask is not None:
            return [(found.key, found.value.__wrapped__)] if type(found.value) is CACHED else ()
        if found.is_a(*THREAD_CONTROLS):
            self.thread_controls[key] = partial(StandIn, found.value)
        parts = list(self._enter(found))
        if any(id(value) in owners.trained for _, value in parts):
            self._unshared.update(id(each.value) for each in found.path)
        return parts

    def _enter(self, found: Found) -> Parts:
        item = found.value
        if type(item) is FunctionType:
            return self._function(found)
        if found.is_a(MethodType, partial):
            return parts_of(item)
        if type(item) is BuiltinFunctionType:
            return [("__self__", item.__self__)]
        if found.is_a(type):
            return self._class(item)
        if found.is_a(ModuleType):
            return self._by_name(found) if self._owners.is_users(item.__name__) else ()
        if found.is_a(*GENERATOR_TYPES):
            self.generators.append(item)
        elif found.is_a(Tensor):
            self._tensor(found)
        elif found.is_a(np.ndarray):
            self._array(found)
        elif type(item) is itertools.count:
            self.private[id(item)] = partial(copy_count, item)
        elif package_of(type(item).__module__) == "pandas":
            is_table = hasattr(type(item), "_update_inplace")
            if is_table and (self._is_written(found) or item.size <= BULK):
                self._add(found, places.TableValues, item)
        elif dictionary_of(item) is not None and (id(item) in self._data or _is_data(item)):
            return self._data_object(found)
        else:
            return [*self._container(found), *self._object(found)]
        return ()

    def _function(self, found: Found) -> Parts:
        function = found.value
        if not self._owners.is_users(function.__globals__.get("__name__")):  # A decorator's.
            return [part for part in enclosed_by(function) if is_function(part[1])]
        if found.holder is not None and _is_data_class(found.holder.value):
            self.written |= names_of(function.__code__).assigned
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add(Found(cell, name), places.Slot, cell, "cell_contents")
        if any(type(value) not in SCALARS for value in function.__defaults__ or ()):
            self._add(found, places.Slot, function, "__defaults__", is_shared=False)
        own = [(function.__name__, d) for d in (function.__kwdefaults__, vars(function)) if d]
        return [*enclosed_by(function), *self._globals_of(function), *own]

    def _globals_of(self, function: FunctionType) -> Parts:
        scope, parts = function.__globals__, []
        if not self._owners.is_users(scope.get("__name__")):
            return ()
        names = names_of(function.__code__)
        self.code.add(function.__code__)
        self.names |= names.used
        self.paths.update(name for name in names.used if os.sep in name)
        self.written |= names.written
        self.called |= names.called
        self.changed |= names.written | names.called | names.assigned
        for name in names.globals:
            value = scope.get(name, object)
            self._variable(Found(value, name), scope, name in names.written)
            parts.append((name, value))
        return parts

    def _variable(self, found: Found, namespace: dict[str, Any], is_written: bool) -> None:
        # Muting rebinds the names of some functions, which must not count as a change.
        is_code = found.is_a(type, ModuleType, FunctionType, BuiltinFunctionType, Diverted)
        if is_written or not is_code or is_output(found.value):
            self._add(found, places.Entry, namespace, found.key, is_shared=False)

    def _class(self, cls: type) -> Parts:
        if not self._owners.is_users(cls.__module__) or issubclass(cls, enum.Enum):
            return
        self._add(Found(cls), places.ClassAttributes, cls, is_shared=False)
        is_data = _is_data_class(cls)
        is_built = is_data or cls in self._owners.classes or issubclass(cls, nn.Module)
        for name, member in members_of(cls):
            if is_built and name in _NOT_RUN:
                continue
            if is_data and name != "__base__":
                self._when_named(Found(member, name, Found(cls)))
            else:
                yield name, member

    def _tensor(self, found: Found) -> None:
        tensor = found.value
        if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        is_weight = any(each.is_a(nn.Module) for each in found.path)
        if is_weight and (found.is_a(nn.Parameter) or tensor.numel() >= LARGE):
            self.weights.append(tensor)
        is_suspect = is_weight or self._is_written(found)
        self._add(found, partial(places.TensorValues, is_suspect=is_suspect), tensor)
        if tensor.is_leaf and tensor.requires_grad:
            self._add(found, places.Slot, tensor, "grad")
            if tensor.grad is not None:
                self.private[id(tensor.grad)] = tensor.grad.clone

    def _array(self, found: Found) -> None:
        item = found.value
        is_read = self._reading is None or id(item) in self._reading.spots
        if item.flags.writeable and found.is_a(np.memmap) and not is_read:
            self.private[id(item)] = item.copy
        elif item.flags.writeable:
            self._add(found, places.ArrayValues, item)

    def _container(self, found: Found) -> Parts:
        if found.is_a(dict):
            self._add(found, places.Entries, found.value)
        elif found.is_a(list, deque, set, bytearray, array.array):
            self._add(found, places.Items, found.value)

        def enter() -> None:
            items = items_of(found.value, math.inf)
            self._roots += [Found(v, key, found) for key, v in items if type(v) not in SCALARS]

        items = items_of(found.value, _MOST_ITEMS)
        if not items and found.is_a(dict, *SEQUENCES):
            self._waiting.append((lambda: found.last_name in self.written - {"data"}, enter))
        return items

    def _object(self, found: Found) -> Parts:
        item = found.value
        cls: type = type(item)
        homes = {package_of(base.__module__) for base in cls.__mro__}
        is_users, attributes = self._owners.is_users(cls.__module__), attributes_of(item)
        is_plain = found.is_a(*TRAINED, dict)
        if not is_plain and (id(item) in self._owners.objects or homes & _TRAINERS):
            return [*self._by_name(found), ("__class__", cls)] if is_users else ()
        if not is_plain and str(cls.__module__).startswith(COMPILERS):
            return ()
        held = {package_of(type(value).__module__) for value in attributes.values()}
        # Another thread may be at work in a library's object, and must not be rewound.
        if homes & _STATELESS or (not (is_users or is_plain) and (homes | held) & _THREADED):
            return ()
        if (dictionary := dictionary_of(item)) is not None and dictionary is not item:
            self._add(found, places.Entries, dictionary)
            self._share(found, item)
        for name in slots_of(cls):
            self._add(Found(None, name, found), places.Slot, item, name)
        skipped = MODULE_BOOKKEEPING - set(MODULE_PARTS) if found.is_a(nn.Module) else ()
        parts = [part for part in attributes.items() if not is_link(part[0])]
        return [*(part for part in parts if part[0] not in skipped), ("__class__", cls)]

    def _data_object(self, found: Found) -> Parts:
        cls, dictionary = type(found.value), dictionary_of(found.value) or {}
        if not found.is_a(DataLoader):
            self._add(found, places.Entries, dictionary, is_shared=False)
            self.data_spots.add(id(dictionary))
        bases = set(cls.__mro__) - {object, Dataset, IterableDataset, Sampler}
        if self._reading is None and any(is_framework(base.__module__) for base in bases):
            self.names.update(dictionary)  # A library's code is not read, and may read them all.
        parts: list[tuple[Any, object]] = [("__class__", cls)] * self._enters_data
        for name, value in list(dictionary.items()):
            inner = value[0] if type(value) is list and value else value
            if callable(inner) and not issubclass(type(inner), _NO_TRANSFORM):
                self._data.add(id(inner))  # A transform, which may count its calls.
            if _is_data(inner) or id(inner) in self._data:
                parts.append((name, value))
            elif self._enters_data and not is_link(name):
                self._when_named(Found(value, name, found))
        return parts

    def _by_name(self, found: Found) -> Parts:
        """Enter a large object only by the attributes that the code names."""
        variables = dictionary_of(found.value) or {}
        for name, value in list(variables.items()):
            is_trained = id(value) in self._owners.trained and not found.is_a(ModuleType)
            if not (is_link(name) or is_trained or name.startswith("__")):
                self._when_named(Found(value, name, found), variables)
        return ()

    def _when_named(self, found: Found, namespace: dict[str, Any] | None = None) -> None:
        def follow() -> None:
            self._roots.append(found)
            if namespace is not None:
                self._variable(found, namespace, found.key in self.written)

        self._waiting.append((lambda: found.last_name in self.names, follow))

    def _is_written(self, found: Found) -> bool:
        name = found.last_name  # `weight.data[i] = x` says nothing of a variable called `data`.
        return name != "data" and (name in self.written or name in self.called)

    def _add(self, found: Found, kind: Any, target: Any, *key: str, is_shared: bool = True) -> None:
        spot = (id(target), *key) if key else id(target)
        self.spots.setdefault(spot, lambda: kind(found, target, *key))
        if is_shared:
            self._share(found, target)

    def _share(self, found: Found, item: object) -> None:
        if not any(each.is_a(*TRAINED) for each in found.path):
            self.shared[id(item)] = item


def _is_data_class(item: Any) -> bool:
    return issubclass(type(item), type) and issubclass(item, Dataset | Sampler)


def _is_data(item: object) -> bool:
    cls = type(item)
    return issubclass(cls, Dataset | DataLoader | Sampler) or hasattr(cls, "__getitems__")
