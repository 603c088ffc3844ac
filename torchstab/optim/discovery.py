"""Finding the modules that a closure runs, since an optimizer is given only their parameters.

A global forward hook would see them too, but not inside `torch.compile`, which it also disturbs.
"""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from torchstab.isolation.randomness import GENERATOR_TYPES
from torchstab.isolation.walk import names_in

_MAX_OBJECTS = 50_000
# A frozen backbone with BatchNorm may lie a little further off than the trained head.
_SPARE_LEVELS = 2
_LONG_CONTAINER = 100
_DEAD_ENDS = (type, ModuleType, Optimizer, Dataset, DataLoader, str, bytes, int, float, CodeType)


@dataclass
class Reached:
    """The modules and random generators found, and the ids of the parameters not found."""

    missing: set[int]
    modules: dict[int, nn.Module] = field(default_factory=dict)
    generators: list[object] = field(default_factory=list)


def reach(roots: Iterable[object], parameters: Iterable[Tensor]) -> Reached:
    """Follow references outwards from `roots`, to just past where all parameters are found."""
    reached = Reached({id(parameter) for parameter in parameters})
    seen: dict[int, object] = {}
    level, spare_levels = list(roots), _SPARE_LEVELS
    while level and len(seen) < _MAX_OBJECTS:
        holders = []
        for item in level:
            if id(item) in seen or issubclass(type(item), _DEAD_ENDS):
                continue
            seen[id(item)] = item
            if isinstance(item, Tensor):
                reached.missing.discard(id(item))
                continue
            if isinstance(item, nn.Module):
                reached.modules.update((id(module), module) for module in item.modules())
                reached.missing.difference_update(map(id, item.parameters()))
            holders.append(item)
        if not reached.missing:
            spare_levels -= 1
            holders = [each for each in holders if spare_levels >= 0 and _worth_a_look(each)]
        level = [item for holder in holders for item in _references(holder)]
    attributes = (value for module in reached.modules.values() for value in vars(module).values())
    found = (*seen.values(), *attributes)
    reached.generators = [each for each in found if issubclass(type(each), GENERATOR_TYPES)]
    return reached


def _worth_a_look(holder: object) -> bool:
    """Modules have been searched already, and long containers hold data."""
    if isinstance(holder, list | tuple | dict | set):
        return len(holder) <= _LONG_CONTAINER
    return not isinstance(holder, nn.Module)


def _references(holder: object) -> list[object]:
    if isinstance(holder, MethodType):
        return [holder.__self__, *_references(holder.__func__)]
    if isinstance(holder, FunctionType):
        # Its variables, defaults and named globals all count as one step away.
        scope = holder.__globals__
        return [
            *gc.get_referents(*holder.__closure__ or ()),
            *(holder.__defaults__ or ()),
            *(holder.__kwdefaults__ or {}).values(),
            *(scope[name] for name in names_in(holder.__code__) if name in scope),
        ]
    return gc.get_referents(holder)
