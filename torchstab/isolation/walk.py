"""The walk over the objects that user code can get at. It runs none of their own code."""

from __future__ import annotations

import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from logging import Logger
from pathlib import PurePath
from threading import Thread
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torchstab.isolation.code import (
    functions_of,
    is_framework,
    is_library,
    names_of,
    package_of,
)
from torchstab.isolation.patches import Wrapped

BULK = 1000
"""A container with more items than this holds data, not configuration."""
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
LINKS_TO_THE_TRAINER = ("trainer", "_trainer")
SEQUENCES = (list, tuple, deque, set, frozenset)

_LONGEST_PATH = 256

Parts = Iterable[tuple[Any, object]]
"""What an object holds, each after its name, key or index."""


class Sealed:
    """A base for the objects of torchstab's that user code may hold, such as a study.

    Each leads to the whole run and all its shadows, so no walk enters it and no shadow copies it.
    """


class Found(NamedTuple):
    """An object, and the way by which the walk came to it."""

    value: Any
    key: Any = None
    holder: Found | None = None
    depth: int = 0

    def is_a(self, *kinds: type) -> bool:
        """As `isinstance`, which would ask a proxy for its class."""
        return issubclass(type(self.value), kinds)

    @property
    def path(self) -> Iterator[Found]:
        """This, its holder, and so on up to the root."""
        found: Found | None = self
        while found is not None:
            yield found
            found = found.holder

    @property
    def last_name(self) -> str | None:
        """The last variable, attribute or key on the way that code can spell out."""
        return next((each.key for each in self.path if type(each.key) is str), None)

    @property
    def name(self) -> str:
        """How code would spell the way, as in `config['rates'][0]`."""
        if self.is_a(type):
            return str(self.value.__name__)
        if self.holder is None or self.holder.is_a(FunctionType):
            return self.key if type(self.key) is str else type(self.value).__name__
        is_item = self.holder.is_a(dict, *SEQUENCES)
        return self.holder.name + (f"[{self.key!r}]" if is_item else f".{self.key}")


def walk(
    roots: Iterable[object],
    parts: Callable[[Found], Parts],
    seen: dict[int, object] | None = None,
) -> Iterator[Found]:
    """Yield the roots and all that `parts` leads to, nearest first: each once, except scalars.

    Args:
        roots: Where to start. A `Found` goes on from where another walk came to.
        parts: Says where to go on from an object. It is asked after that object was yielded.
        seen: The objects to leave out, by id. Those that are yielded are added.
    """
    seen = {} if seen is None else seen
    pending = deque(root if type(root) is Found else Found(root) for root in roots)
    while pending:
        found = pending.popleft()
        if type(found.value) in SCALARS:
            yield found
        elif id(found.value) not in seen:
            seen[id(found.value)] = found.value
            yield found
            depth, inner = found.depth + 1, () if found.is_a(Sealed) else parts(found)
            pending.extend([Found(value, key, found, depth) for key, value in inner])


def reachable(
    *roots: object, skip: tuple[type, ...] = (), into_libraries: bool = True
) -> Iterator[Any]:
    """Yield the roots, their attributes and items, and the variables that their code names.

    Args:
        roots: Where to start.
        skip: Objects of these types are neither yielded nor entered.
        into_libraries: With False, installed packages' classes and globals are not entered.
    """
    closed = (ModuleType, Logger, Thread, *skip)  # Each of these leads to the whole process.

    def parts(found: Found) -> Parts:
        if found.is_a(*closed):
            return ()
        is_code = not into_libraries and found.is_a(type, FunctionType)
        if is_code and is_library(package_of(found.value.__module__)):
            return enclosed_by(found.value) if found.is_a(FunctionType) else ()
        return [part for part in parts_of(found.value) if not is_link(part[0])]

    for found in walk(roots, parts):
        if type(found.value) not in SCALARS and not found.is_a(type, *closed):
            yield found.value


def paths_among(walked: Iterable[Found]) -> set[str]:
    """Go through a walk, and return what in it may be the path of a file or folder."""
    texts = (
        str(found.value) for found in walked if found.is_a(PurePath) or type(found.value) is str
    )
    return {text for text in texts if os.sep in text and len(text) < _LONGEST_PATH}


def is_empty_table(item: Any) -> bool:
    """Whether `item` is a dictionary or a set that holds nothing. A module has a dozen."""
    cls = type(item)
    return not (item or vars(item)) if cls is OrderedDict else cls in (dict, set) and not item


def is_link(key: object) -> bool:
    """Whether `key` leads back to a trainer, and through that to everything."""
    return type(key) is str and key in LINKS_TO_THE_TRAINER


def parts_of(item: Any) -> Parts:
    """All that `item` leads to: its contents, or its members or variables if it is code."""
    cls = type(item)
    if cls is FunctionType:
        return [*enclosed_by(item), *_named_by(item)]
    if cls is MethodType:
        return [("__self__", item.__self__), ("__func__", item.__func__)]
    if cls is Wrapped:  # The wrapper is torchstab's, and leads to every shadow.
        return [("original", item.args[-1])]
    if issubclass(cls, partial):
        return [("func", item.func), *enumerate(item.args), *item.keywords.items()]
    if issubclass(cls, type):
        return members_of(item)
    classes = [] if is_framework(cls.__module__) else [("__class__", cls)]
    return [*items_of(item, BULK), *attributes_of(item).items(), *classes]


def items_of(item: Any, most: float) -> Parts:
    """The items of a built-in container that has at most `most` of them."""
    for base in (dict, *SEQUENCES):
        if issubclass(type(item), base) and base.__len__(item) <= most:
            return list(dict.items(item) if base is dict else enumerate(base.__iter__(item)))
    return ()


def attributes_of(item: object) -> dict[str, Any]:
    """An object's dictionary and slots."""
    attributes = dict(dictionary_of(item) or {})
    cls: type = type(item)
    for name, slot in slots_of(cls).items():
        with suppress(AttributeError):  # It is not assigned yet.
            attributes[name] = slot.__get__(item)
    return attributes


def dictionary_of(item: object) -> dict[str, Any] | None:
    """An object's own `__dict__`, whatever its `__getattr__` would answer."""
    if not type(item).__dictoffset__:
        return None
    try:
        dictionary = object.__getattribute__(item, "__dict__")
    except Exception:  # A proxy makes it a property, which can raise anything.
        return None
    return dictionary if issubclass(type(dictionary), dict) else None


@lru_cache(maxsize=1024)
def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """The slots that `cls` and its bases declare."""
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    members = (member for members in declared for member in members.items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}


def members_of(cls: type) -> Parts:
    """The methods and the attributes of a class, and its bases."""
    if is_framework(cls.__module__):
        return ()
    parts: list[tuple[Any, object]] = [("__base__", base) for base in cls.__bases__]
    for name, member in list(vars(cls).items()):
        if functions := functions_of(member):
            parts += [(name, function) for function in functions]
        elif not name.startswith("__"):
            parts.append((name, member))
    return parts


def enclosed_by(function: FunctionType) -> Parts:
    """What a function holds itself: its defaults and its closure's variables."""
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            yield name, cell.cell_contents


def _named_by(function: FunctionType) -> Parts:
    scope = function.__globals__
    if is_framework(scope.get("__name__")):
        return
    names = names_of(function.__code__)
    for name in names.globals:
        value = scope.get(name)
        if type(value) is ModuleType and not is_library(package_of(value.__name__)):
            yield from ((key, vars(value)[key]) for key in sorted(names.used & vars(value).keys()))
        elif not _is_imported_from_a_library(value, scope):
            yield name, value


def _is_imported_from_a_library(value: Any, scope: dict[str, Any]) -> bool:
    """Whether `value` is a library's function or class. The walk must not enter libraries."""
    is_code = type(value) is FunctionType or issubclass(type(value), type)
    home = value.__module__ if is_code else None
    return is_code and home != scope.get("__name__") and is_library(package_of(home))
