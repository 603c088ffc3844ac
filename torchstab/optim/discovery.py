"""Finding the modules that a closure runs, since an optimizer is given only their parameters.

A global forward hook would see them too, but not inside `torch.compile`, which it also disturbs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from torchstab.isolation.randomness import GENERATOR_TYPES
from torchstab.isolation.walk import Found, Parts, items_of, parts_of, walk

_MAX_OBJECTS = 50_000
# A frozen backbone with BatchNorm may lie a little further off than the trained head.
_SPARE_DEPTH = 2
_LONG_CONTAINER = 100
_DEAD_ENDS = (type, ModuleType, Optimizer, Dataset, DataLoader, Tensor)


@dataclass
class Reached:
    """The modules and random generators found, and the ids of the parameters not found."""

    missing: set[int]
    modules: dict[int, nn.Module] = field(default_factory=dict)
    generators: list[object] = field(default_factory=list)


def reach(roots: Iterable[object], parameters: Iterable[Tensor]) -> Reached:
    """Follow references outwards from `roots`, to just past where all parameters are found."""
    reached = Reached({id(parameter) for parameter in parameters})
    last_depth = math.inf

    def parts(found: Found) -> Parts:
        if found.is_a(*_DEAD_ENDS) or found.depth >= last_depth:
            return ()
        if not reached.missing and found.is_a(nn.Module):
            return ()
        if found.is_a(dict, list, tuple, set):
            return items_of(found.value, _MAX_OBJECTS if reached.missing else _LONG_CONTAINER)
        if found.is_a(MethodType) and type(found.value.__func__) is FunctionType:
            return [("__self__", found.value.__self__), *parts_of(found.value.__func__)]
        return parts_of(found.value)

    for found in islice(walk(roots, parts), _MAX_OBJECTS):
        reached.missing.discard(id(found.value))
        if found.is_a(nn.Module):
            reached.modules.update((id(module), module) for module in found.value.modules())
            reached.missing.difference_update(map(id, found.value.parameters()))
        elif found.is_a(*GENERATOR_TYPES):
            reached.generators.append(found.value)
        if not reached.missing:
            last_depth = min(last_depth, found.depth + _SPARE_DEPTH)
    attributes = (value for module in reached.modules.values() for value in vars(module).values())
    reached.generators += [each for each in attributes if issubclass(type(each), GENERATOR_TYPES)]
    return reached
