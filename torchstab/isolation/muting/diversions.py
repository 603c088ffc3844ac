"""Functions that do something else in a thread that runs a copy's code, and only there."""

from __future__ import annotations

import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce, wraps
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from torchstab.isolation.code import is_library, package_of
from torchstab.isolation.muting.write_meter import WriteMeter
from torchstab.isolation.torch_internals import COMPILING, FETCHING

if TYPE_CHECKING:
    from torchstab.isolation.muting.overlay import Overlay

Function = Callable[..., Any]
LoaderChoice = Callable[[DataLoader[Any]], DataLoader[Any]]

_READING_EXAMPLES = (FETCHING, "torchstab.data.fetching")
_MACHINERY = (
    *COMPILING,
    *("torch.utils.data.dataloader", "numba.core", "tqdm._monitor", "triton", "weakref"),
    *(f"multiprocessing.{name}" for name in ("connection", "heap", "queues", "reduction", "util")),
    "multiprocessing.resource_",
)
# Python's own imports go through these.
_NOT_SEARCHED = ("_io", "nt", "posix")
_ABSENT: Any = object()


@dataclass
class Muting:
    """The copy whose code a thread is running.

    Attributes:
        disk: Where its files go.
        choose_loader: Gives the loader to iterate in the place of one that the code asks for.
        hold: Keeps the functions diverted, for a thread that outlives the turn.
        threads: The threads that it has started.
        skipped: What it tried that was left undone, and gave it an empty answer.
        refusal: What it was refused, in case its own code catches the error.
        meter: Notices writes that nothing diverted.
    """

    disk: Overlay
    choose_loader: LoaderChoice | None
    hold: Callable[[], Callable[[], None]]
    threads: list[threading.Thread] = field(default_factory=list)
    skipped: str | None = None
    refusal: Exception | None = None
    meter: WriteMeter = field(default_factory=WriteMeter)

    def resumed(self, function: Function) -> Function:
        """`function`, run as this copy's code wherever it is called."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with running(self):
                return function(*args, **kwargs)

        return call


class _ThreadState(threading.local):
    muting: Muting | None = None
    is_lifted = False


state = _ThreadState()


class running:
    """Makes this thread run as `muting`'s copy. A class, since it is entered at every step."""

    def __init__(self, muting: Muting | None) -> None:
        self._muting = muting

    def __enter__(self) -> None:
        self._before = state.muting, state.is_lifted
        state.muting, state.is_lifted = self._muting, self._muting is None

    def __exit__(self, *_: object) -> None:
        state.muting, state.is_lifted = self._before


def lifted() -> running:
    """Makes this thread run as neither a copy nor the user's model."""
    return running(None)


def frames() -> Iterator[FrameType]:
    """This thread's stack, from the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        yield frame


def is_trusted() -> bool:
    """Whether the caller is a compiler, a loader's plumbing, or a data set reading an example."""
    is_users = False
    for frame in frames():
        module = str(frame.f_globals.get("__name__"))
        if module in _READING_EXAMPLES or (not is_users and module.startswith(_MACHINERY)):
            return True
        is_users = is_users or not is_library(package_of(module))
    return False


@dataclass(frozen=True)
class Diversion:
    """What takes a function's place.

    Attributes:
        instead: Gets the `Muting`, the function and its arguments, and runs with muting lifted.
        notice: Gets the arguments of a call that is not a copy's, before it is made.
    """

    instead: Function
    notice: Function | None = None

    def wrap(self, function: Function, is_method: bool) -> Any:
        """`function`, diverted."""

        @wraps(function, updated=())
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if (muting := state.muting) is None:
                if self.notice is not None:
                    self.notice(*args, **kwargs)
                return function(*args, **kwargs)
            with lifted(), muting.meter.explained():
                if is_trusted():
                    muting.meter.excuse()
                    return function(*args, **kwargs)
                return self.instead(muting, function, *args, **kwargs)

        return diverted if is_method else Diverted(function, diverted)


class Diverted:
    """Passes for a module's function or class: it binds to no instance, and has the same ones."""

    __slots__ = ("__call__", "__wrapped__")

    def __init__(self, original: Any, call: Function) -> None:
        self.__wrapped__, self.__call__ = original, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, item: object) -> bool:
        return isinstance(item, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__wrapped__.__module__}:{self.__qualname__}",)


class Diversions:
    """Diverts functions, under every name that a module has for them, while anyone holds it.

    Args:
        table: By `"module:qualified.name"`. A module is looked into once it has been imported.
    """

    def __init__(self, table: Mapping[str, Diversion]) -> None:
        self._table = table
        self.lock = threading.RLock()
        self._holders = 0
        self._modules = 0
        self._functions: set[object] = set()
        self._aliases: dict[str, tuple[int, list[str]]] = {}  # Kept until a module grows.
        self._variables: list[tuple[dict[str, Any], str, object, object]] = []
        self._members: list[tuple[type, str, object, object]] = []

    def hold(self) -> Callable[[], None]:
        """Divert the functions until the result is called."""
        with self.lock:
            self._holders += 1
            if self._modules != len(sys.modules) or (self._holders == 1 and not self._apply()):
                self.refresh()
        return self._release

    def refresh(self) -> None:
        """Look for the functions again: modules were imported, or their names rebound."""
        with self.lock, lifted():
            self._undo()
            self._modules = len(sys.modules)
            self._resolve()
            if self._holders:
                self._apply()

    def _release(self) -> None:
        with self.lock:
            self._holders -= 1
            if not self._holders:
                self._undo()

    def _apply(self) -> bool:
        """Return whether every function was still where it had been found."""
        is_complete = True
        for variables, name, original, diverted in self._variables:
            if (found := variables.get(name)) is original:
                variables[name] = diverted
            elif found is not diverted:  # A module can be listed under two names.
                is_complete = False
        for cls, name, original, diverted in self._members:
            if cls.__dict__.get(name, _ABSENT) is original:
                setattr(cls, name, diverted)
            else:
                is_complete = False
        return is_complete

    def _undo(self) -> None:
        for variables, name, original, diverted in self._variables:
            if variables.get(name) is diverted:
                variables[name] = original
        for cls, name, original, diverted in self._members:
            if cls.__dict__.get(name) is diverted:
                delattr(cls, name) if original is _ABSENT else setattr(cls, name, original)

    def _resolve(self) -> None:
        self._members, names = [], set()
        diverted: dict[object, object] = {}
        for target, diversion in self._table.items():
            home, _, path = target.partition(":")
            *classes, name = path.split(".")
            owner: Any = reduce(_member, classes, sys.modules.get(home))
            function: Any = None if owner is None else _member(owner, name)
            if classes and function is not None:
                method = diversion.wrap(function, is_method=True)
                self._members.append((owner, name, vars(owner).get(name, _ABSENT), method))
            elif _is_function(function):
                diverted.setdefault(function, diversion.wrap(function, is_method=False))
                names.add(name)
        if not self._functions.issuperset(diverted):
            self._functions, self._aliases = set(diverted), {}
        self._variables = []
        for home, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType) and home not in _NOT_SEARCHED:
                variables = object.__getattribute__(module, "__dict__")
                if self._aliases.get(home, (None,))[0] != len(variables):
                    self._aliases[home] = len(variables), self._names_in(home, variables, names)
                for name in self._aliases[home][1]:
                    if _is_function(found := variables.get(name)) and found in diverted:
                        self._variables.append((variables, name, found, diverted[found]))

    def _names_in(self, home: str, variables: dict[str, Any], usual: set[str]) -> list[str]:
        """What `from os import remove` left. Packages are many, so only `usual` names count."""
        package = home.partition(".")[0]
        is_searched = package in sys.stdlib_module_names or not is_library(package)
        names = list(variables) if is_searched else variables.keys() & usual
        return [n for n in names if _is_function(f := variables.get(n)) and f in self._functions]


def _is_function(item: object) -> bool:
    """The hash of anything else may run its own code."""
    return callable(item) and type(item).__hash__ in (object.__hash__, BuiltinFunctionType.__hash__)


def _member(owner: object, name: str) -> Any:
    """A lazy module would import what it is asked for."""
    return vars(owner).get(name) if isinstance(owner, ModuleType) else getattr(owner, name, None)
