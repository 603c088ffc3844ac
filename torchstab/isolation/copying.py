"""Copying a live training set-up, so that the copy trains on its own exactly as the original would.

`copy.deepcopy` cannot: it leaves closures and compiled functions bound to the original, drops
gradients, tensor hooks and optimizers' attributes, fails on locks and on tensors inside a graph,
and duplicates datasets.
"""

from __future__ import annotations

import ast
import copy
import enum
import inspect
import io
import itertools
import logging
import multiprocessing.pool
import pathlib
import pickle
import queue
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.code import FRAMEWORKS, package_of
from torchstab.isolation.muting.diversions import DIVERTED, do_nothing
from torchstab.isolation.sharing import (
    aligned_clone,
    end_copy,
    has_storage,
    is_shared_weight,
    storage_bytes,
    view_like,
    watch_copy,
)
from torchstab.isolation.stand_ins import StandIn, is_output, own_queue
from torchstab.isolation.torch_internals import (
    COMPILERS,
    LoaderIterator,
    as_plain_tensors,
    as_subclass,
    is_traceable_wrapper_subclass,
    own_buffers,
    own_parameters,
    storage_identity,
    tensor_hooks,
)
from torchstab.isolation.walk import SCALARS, Sealed, is_empty_table
from torchstab.isolation.weights import copy_on_write

T = TypeVar("T")

_SCALARS = SCALARS | {object}
_SHARED = (
    type,
    types.ModuleType,
    types.CodeType,
    enum.Enum,
    inspect.Signature,
    logging.Logger,
    pathlib.PurePath,
    torch.dtype,
    torch.device,
    torch.Size,
    Dataset,
    DataLoader,
    Sampler,
    Sealed,
    StandIn,
    # A copy would have nobody at its other end.
    Executor,
    Future,
    multiprocessing.pool.Pool,
    threading.Condition,
    threading.Event,
    threading.Thread,
)
THREAD_CONTROLS = (threading.Event, threading.Thread)
"""A scoring copy runs the hooks that end training, and must not stop the model's threads."""
LARGE = 2**16
"""A tensor with this many elements is worth sharing."""
_CANNOT_BE_COPIED = (
    "which cannot be copied for a shadow. If it keeps no state, hold it in an object whose "
    "__deepcopy__ returns that object itself."
)


class Forker:
    """Deep copies that share one memo, so that references between them are kept.

    Datasets, loaders, locks and threads are shared, not copied, and what a copy gives a writer
    is discarded. Frozen weights and large constant tensors share memory until either side writes
    to them.

    Args:
        shared: More objects that the copies refer to as they are.
    """

    def __init__(self, shared: Iterable[object] = ()) -> None:
        self._memo: dict[int, Any] = {}
        self._originals: list[object] = []  # An id is unique only while its object lives.
        self._attributes: dict[int, dict[str, Any]] = {}
        self._storages: dict[object, torch.UntypedStorage] = {}
        self._tensors: list[Tensor] = []
        self._owner = object()
        self.weakly_held: list[object] = []
        """Copies that may have only weak references. Keep this list as long as the copies."""
        for item in shared:
            self.substitute(item, item)

    def substitute(self, original: object, stand_in: T) -> T:
        """Wherever the originals refer to `original`, the copies will refer to `stand_in`."""
        self._memo[id(original)] = stand_in
        self._originals.append(original)
        return stand_in

    def use_attributes(self, original: object, attributes: dict[str, Any]) -> None:
        """Copy `original` as if it had these attributes in the place of its own."""
        self._attributes[id(original)] = attributes

    def copies_of(self, ids: Iterable[int]) -> dict[int, object]:
        """The copies that were made so far of the objects with these ids."""
        return {key: self._memo[key] for key in ids if key in self._memo}

    def __call__(self, item: T) -> T:
        if type(item) in _SCALARS:
            return item
        if id(item) in self._memo:
            return cast(T, self._memo[id(item)])
        return self.substitute(item, type(item)() if is_empty_table(item) else self._copy(item))

    def _copy(self, item: Any) -> Any:
        cls = type(item)
        if cls is list:
            new: list[Any] = self.substitute(item, [])
            new.extend(map(self, item))
            return new
        if cls is dict or (cls is OrderedDict and not vars(item)):
            return self._fill(self.substitute(item, cls()), item)
        if cls in (tuple, set, frozenset):
            return cls(map(self, item))
        if cls in weakref.ProxyTypes:
            return weakref.proxy(self._weak_target(item.__repr__.__self__))
        if isinstance(item, Tensor):
            return self._tensor(item)
        if id(item) in DIVERTED:  # A function such as `open`, which code has stored for later.
            return DIVERTED[id(item)]
        if is_output(item):
            # What a tracker's hook returned would take the place of an output or a gradient.
            name = item.__qualname__ if cls in (types.FunctionType, types.MethodType) else ""
            return do_nothing if "<locals>" in name or "hook" in name else StandIn(item)
        if cls is types.FunctionType:
            return self._function(item)
        if cls is types.MethodType:
            return cls(self(item.__func__), self(item.__self__))
        if cls is types.BuiltinFunctionType and not hasattr(type(item.__self__), item.__name__):
            return item  # A compiled function, and no method of its `__self__`.
        if cls is weakref.ref:
            return item if item() is None else weakref.ref(self._weak_target(item()))
        if isinstance(item, torch.jit.ScriptModule):
            return self._scripted(item)
        if isinstance(item, nn.Module | Optimizer):
            return self.by_attributes(item)
        if isinstance(item, types.GeneratorType | LoaderIterator):
            return self._iterator(item)
        if cls is itertools.count:
            return copy_count(item)
        if isinstance(item, queue.Queue):
            return own_queue(item, self)
        if is_shared(item) or (isinstance(item, np.memmap) and not item.flags.writeable):
            return item
        if hasattr(cls, "__deepcopy__"):
            return copy.deepcopy(item, self._memo)
        return self.by_attributes(item) if _is_plain(cls) else self._by_reduction(item)

    def _fill(self, target: Any, source: dict[Any, Any]) -> Any:
        for key, value in list(source.items()):
            target[key if type(key) is str else self(key)] = self(value)
        return target

    def by_attributes(self, item: object) -> Any:
        """Copy `item` itself, even if it is of a kind that is shared, such as a sampler."""
        cls = type(item)
        if isinstance(item, nn.Module) and parametrize.is_parametrized(item):
            cls = type(cls.__name__, cls.__bases__, dict(vars(cls)))  # Made for it, and edited.
        new: Any = self.substitute(item, object.__new__(cls))
        self._fill(vars(new), self._attributes.get(id(item), vars(item)))
        return new

    def _by_reduction(self, item: Any) -> Any:
        try:
            reduced = item.__reduce_ex__(4)
        except (TypeError, RuntimeError, ValueError, pickle.PicklingError):
            return self._uncopied(item)
        if isinstance(reduced, str):
            return item
        build, arguments, *rest = reduced
        state, items, entries = (*rest, None, None, None)[:3]
        new = self.substitute(item, build(*map(self, arguments)))
        if state is not None and hasattr(type(new), "__setstate__"):
            new.__setstate__(self(state))
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            for name, value in {**(attributes or {}), **slots}.items():
                object.__setattr__(new, name, self(value))
        for value in items or ():
            new.append(self(value))
        for key, value in entries or ():
            new[self(key)] = self(value)
        return new

    def _uncopied(self, item: object) -> object:
        cls = type(item)
        if hasattr(cls, "__next__") and not issubclass(cls, io.IOBase):
            return self._iterator(item)
        package = package_of(cls.__module__)
        # A lock, a process group, a CUDA stream: they hold nothing that training learns.
        if (package in FRAMEWORKS or package in sys.stdlib_module_names) and package != "_io":
            return item
        return StandIn(item, refusal=_CANNOT_BE_COPIED)

    def _scripted(self, module: nn.Module) -> nn.Module:
        new = copy.deepcopy(module)
        for own, copied in zip(module.modules(), new.modules(), strict=True):
            self.substitute(own, copied)
            for name, tensor in (*own_parameters(own).items(), *own_buffers(own).items()):
                setattr(copied, name, self(tensor))
        return new

    def _iterator(self, iterator: object) -> object:
        raise UnsupportedSetupError(
            f"The model holds a running iterator ({type(iterator).__name__}), which cannot be "
            f"copied: a shadow would take its items. Create it in on_train_start, or pass the "
            f"data behind it as a training loader."
        )

    def _weak_target(self, target: object) -> Any:
        self.weakly_held.append(self(target))
        return self.weakly_held[-1]

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        if is_stateless(function):
            return function
        cells = function.__closure__ or ()
        # Functions of one scope share cells, and a cell can lead back to this function.
        unseen = [cell for cell in cells if id(cell) not in self._memo]
        for cell in unseen:
            self.substitute(cell, types.CellType())
        closure = tuple(map(self, cells))
        new = types.FunctionType(function.__code__, function.__globals__, None, None, closure)
        self.substitute(function, new)
        new.__defaults__ = self(function.__defaults__)
        new.__kwdefaults__ = self(function.__kwdefaults__)
        self._fill(vars(new), vars(function))
        for cell in unseen:
            if cell != types.CellType():  # Its variable is assigned.
                self(cell).cell_contents = self(cell.cell_contents)
        return new

    def _tensor(self, tensor: Any) -> Any:
        if is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        attributes = vars(tensor)
        if is_traceable_wrapper_subclass(tensor):  # It keeps its values in others, as torchao's do.
            names, context = tensor.__tensor_flatten__()
            inner = {name: self(getattr(tensor, name)) for name in names}
            new = tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
        elif type(tensor) not in (Tensor, nn.Parameter) and not has_storage(tensor):
            return copy.deepcopy(tensor, self._memo)
        else:
            with as_plain_tensors():
                new = self._values(tensor)
            if attributes.get("is_paged"):  # bitsandbytes' managed memory. The copy's is ordinary.
                device = attributes.get("page_deviceid")
                new, attributes = new if device is None else new.to(device), {}
            if type(tensor) is not Tensor:
                new = as_subclass(type(tensor), new)
            watch_copy(new, self._owner)
            self._tensors.append(new)
        self.substitute(tensor, new)
        if tensor.is_leaf and tensor.requires_grad:
            self._autograd_state(tensor, new.requires_grad_())
        self._fill(vars(new), attributes)
        return new

    def _values(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None or not has_storage(tensor):
            return tensor.detach().clone()
        if is_shared_weight(tensor):
            return view_like(tensor, tensor.untyped_storage())
        # Views of one storage, such as a flattened RNN's weights, must stay views of one storage.
        key = storage_identity(tensor.untyped_storage())
        if key not in self._storages:
            whole = storage_bytes(tensor)
            copied = copy_on_write(whole) if self._is_constant(tensor) else aligned_clone(whole)
            self._storages[key] = copied.untyped_storage()
        return view_like(tensor, self._storages[key])

    def _is_constant(self, tensor: Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter)
        return not tensor.requires_grad and (is_weight or tensor.numel() >= LARGE)

    def _autograd_state(self, tensor: Tensor, new: Tensor) -> None:
        new.grad = self(tensor.grad)
        for register, hook in tensor_hooks(tensor):
            register(new, self(hook))


class ScoringForker(Forker):
    """Short-lived copies for evaluation: no gradients, and no memory for what is only read."""

    def release(self) -> None:
        """End the copies, so that the originals own their memory alone again."""
        for copied in filter(has_storage, self._tensors):
            end_copy(copied)
        self._storages.clear()

    def _copy(self, item: Any) -> Any:
        return StandIn(item) if issubclass(type(item), THREAD_CONTROLS) else super()._copy(item)

    def _is_constant(self, tensor: Tensor) -> bool:
        return tensor.numel() >= LARGE

    def _autograd_state(self, tensor: Tensor, new: Tensor) -> None:
        pass

    def _iterator(self, iterator: object) -> object:
        return None  # The loss of given examples should not need it.


class _BatchCopier(Forker):
    def _tensor(self, tensor: Tensor) -> Tensor:
        return _copy_elements(tensor)


def _copy_elements(tensor: Tensor) -> Tensor:
    # A batch can be a view of the whole dataset, so copy its elements and not its storage.
    return tensor.detach().clone().requires_grad_() if tensor.requires_grad else tensor.clone()


def copy_count(counter: itertools.count[Any]) -> itertools.count[Any]:
    """Copy a counter. From Python 3.14 on, only its `repr` tells where it stands."""
    return itertools.count(*ast.literal_eval(f"[{repr(counter).partition('(')[2][:-1]}]"))


def copy_batch(batch: T) -> T:
    """A copy of a batch of any type, safe from changes made in place to the original."""
    parts: Any = batch
    if type(batch) is list and all(type(part) is Tensor for part in parts):  # Nearly every batch.
        return cast(T, [_copy_elements(part) for part in parts])
    return _BatchCopier()(batch)


def is_stateless(function: types.FunctionType) -> bool:
    """Whether `function` holds nothing of one model, and so must keep its identity."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if any(isinstance(value, nn.Module | Tensor | list | dict) for value in defaults):
        return False
    module = sys.modules.get(function.__module__)
    cls = getattr(module, function.__qualname__.partition(".")[0], None)
    found = (inspect.getattr_static(home, function.__name__, None) for home in (module, cls))
    return not function.__closure__ or any(member is function for member in found)


def is_shared(item: object) -> bool:
    """Whether a copy refers to `item` as it is."""
    cls = type(item)
    return not issubclass(cls, nn.Module | Optimizer) and (
        issubclass(cls, _SHARED)
        or hasattr(cls, "__getitems__")  # A dataset of another library.
        # The copy's end would close what the original still uses.
        or (hasattr(cls, "__del__") and not issubclass(cls, io.IOBase))
        or str(cls.__module__).startswith(COMPILERS)
    )


def _is_plain(cls: Any) -> bool:
    """Whether an instance of `cls` is its `__dict__` and nothing else."""
    return (
        cls.__new__ is object.__new__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and cls.__reduce__ is object.__reduce__
        and cls.__dictoffset__ != 0
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
    )
