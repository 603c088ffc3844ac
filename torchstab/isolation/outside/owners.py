"""The objects that shadows copy, and the points at which they lead to what is not copied."""

from __future__ import annotations

from collections.abc import Container, Iterable
from copy import copy
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstab.isolation.code import FRAMEWORKS, is_library, package_of
from torchstab.isolation.copying import is_shared, is_stateless
from torchstab.isolation.randomness import GENERATOR_TYPES
from torchstab.isolation.stand_ins import is_output
from torchstab.isolation.torch_internals import MODULE_PARTS, tensor_hooks
from torchstab.isolation.walk import (
    BULK,
    Found,
    Parts,
    enclosed_by,
    is_empty_table,
    is_link,
    parts_of,
    paths_among,
    walk,
)

TRAINED = (nn.Module, Optimizer, LRScheduler)


def is_function(item: object) -> bool:
    """Whether `item` is code to call, unlike an object that can be called."""
    return issubclass(type(item), FunctionType | MethodType | partial)


class Owners:
    """One look through the objects that shadows copy.

    Args:
        owners: Those objects, alone or in lists, and functions that shadows call as they are.
        read_by_data: The ids of what reading an example depends on.

    Attributes:
        objects: The owners that are copied, by id.
        trained: Their modules, parameters, optimizers and schedulers that training changes.
        weights: Their other parameters and buffers by id, which are copied whoever else has them.
        exits: What a copy shares with the model: classes, plain functions, data sets.
        closures: The functions that are copied, but for their globals.
        data: What they hold that is data, and so is shared too if the code names it.
        paths: The paths that they hold.
    """

    def __init__(self, owners: Iterable[Any], read_by_data: Container[object] = ()) -> None:
        listed = [o for each in owners for o in (each if type(each) in (list, tuple) else [each])]
        self.objects = {id(o): o for o in listed if o is not None and not is_function(o)}
        self.classes = {cls for each in self.objects.values() for cls in type(each).__mro__}
        self.trained: dict[int, object] = {}
        self.weights: dict[int, object] = {}
        self.exits = [Found(each) for each in listed if is_function(each)]
        self.closures: list[FunctionType] = []
        self.data: list[Found] = []
        self._read_by_data = read_by_data
        homes = {package_of(type(each).__module__) for each in self.objects.values()}
        self._projects = homes - FRAMEWORKS
        self.paths = paths_among(walk(self.objects.values(), self._parts))

    def is_users(self, module: object) -> bool:
        """Whether a module's name is in the user's own files, or in their installed project."""
        return package_of(module) in self._projects or not is_library(package_of(module))

    def without_exits(self) -> Owners:
        """The same, for a search that starts only from the code that it is given."""
        bare = copy(self)
        bare.exits, bare.closures, bare.data = [], [], []
        return bare

    def _parts(self, found: Found) -> Parts:
        item = found.value
        if type(item) is FunctionType and not is_stateless(item):
            self.closures.append(item)
            return enclosed_by(item)
        if type(item) is FunctionType or (found.depth and is_shared(item)):
            self.exits.append(found)
            return ()
        if _is_trained(found):
            self.trained[id(item)] = item
        elif found.is_a(nn.Parameter) or (found.holder and found.holder.key in MODULE_PARTS):
            self.weights[id(item)] = item
        elif found.depth and (id(item) in self._read_by_data or _is_table(found)):
            self.data.append(found)
            return ()
        if found.is_a(Tensor):
            return [("hook", hook) for _, hook in tensor_hooks(item)]
        if is_output(item) or found.is_a(*GENERATOR_TYPES):
            return ()
        return [
            (key, part)
            for key, part in parts_of(item)
            if not ((is_empty_table(part) and id(part) not in self._read_by_data) or is_link(key))
        ]


def _is_trained(found: Found) -> bool:
    if found.is_a(nn.Module):
        return any(parameter.requires_grad for parameter in found.value.parameters())
    if found.is_a(Tensor):
        return bool(found.value.requires_grad and found.value.is_leaf)
    return found.is_a(*TRAINED)


def _is_table(found: Found) -> bool:
    """What a data module holds in bulk is too large to copy for each shadow."""
    is_sized = found.is_a(dict, list) or (found.is_a(Tensor, np.ndarray) and found.value.ndim > 0)
    in_owner = found.depth == 1 and found.holder is not None and not found.holder.is_a(*TRAINED)
    return in_owner and is_sized and len(found.value) > BULK
