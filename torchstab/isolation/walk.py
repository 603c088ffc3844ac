"""A walk over the objects that user code can get at."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

BULK = 1000
"""A container with more items than this holds data, not configuration, and is not entered."""

_LEAVES = (str, bytes, int, float, type(None), ModuleType, type, Logger)
_LIBRARIES = ("builtins", "lightning", "numpy", "pytorch_lightning", "torch", "torchmetrics")
_LINKS_TO_THE_TRAINER = ("trainer", "_trainer")


def reachable(*roots: object, skip: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yield the roots, their attributes and items, and the variables that their code names.

    Args:
        roots: Where to start.
        skip: Objects of these types are neither yielded nor entered.
    """
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if id(item) in seen or issubclass(type(item), _LEAVES + skip):
            continue
        seen[id(item)] = item
        yield item
        pending.extend(_parts(item))
        if id(type(item)) not in seen:
            seen[id(type(item))] = type(item)
            pending.extend(own_methods(type(item)))


def own_methods(cls: type) -> Iterator[FunctionType]:
    """The methods of `cls` that do not come from torch, Lightning or the like."""
    for base in cls.__mro__:
        if not _is_library(base.__module__):
            members = (m.fget if isinstance(m, property) else m for m in vars(base).values())
            yield from (member for member in members if type(member) is FunctionType)


def names_in(code: CodeType) -> Iterator[str]:
    """The names and strings that `code` and the functions nested in it use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _parts(item: Any) -> Iterable[object]:
    if isinstance(item, FunctionType):
        return _variables(item)
    if isinstance(item, MethodType):
        return (item.__self__, item.__func__)
    if isinstance(item, partial):
        return (item.func, item.args, item.keywords)
    parts: list[object] = []
    if isinstance(item, dict | list | tuple) and len(item) <= BULK:
        parts += item.values() if isinstance(item, dict) else item
    attributes = getattr(item, "__dict__", {})
    return parts + [v for name, v in attributes.items() if name not in _LINKS_TO_THE_TRAINER]


def _variables(function: FunctionType) -> Iterator[object]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            yield cell.cell_contents
    if _is_library(function.__globals__.get("__name__")):
        return
    for name in names_in(function.__code__):
        value = function.__globals__.get(name)
        # Following imported functions would lead through whole libraries.
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
            yield value
