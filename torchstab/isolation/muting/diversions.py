"""Functions that do something else in a thread that runs a copy's code, and only there."""

from __future__ import annotations

import operator
import pkgutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from torchstab.isolation.code import is_users_frame, stack_of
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


@dataclass
class Muting:
    """The copy whose code a thread is running.

    Attributes:
        disk: Where its files go.
        choose_loader: Gives the loader to iterate in the place of one that the code asks for.
        threads: The threads that it has started in this turn.
        skipped: What it tried that was left undone, and gave it an empty answer.
        refusal: What it was refused, in case its own code catches the error.
    """

    disk: Overlay
    choose_loader: LoaderChoice | None
    threads: list[threading.Thread] = field(default_factory=list)
    skipped: str | None = None
    refusal: Exception | None = None

    def resumed(self, function: Function) -> Function:
        """`function`, run as this copy's code wherever it is called."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with running_as(self):
                return function(*args, **kwargs)

        return call


class _ThreadState(threading.local):
    muting: Muting | None = None
    is_unmuted = False


state = _ThreadState()


class running_as:
    """Makes this thread run as `muting`'s copy. A class, since it is entered at every step."""

    def __init__(self, muting: Muting | None) -> None:
        self._muting = muting

    def __enter__(self) -> None:
        self._before = state.muting, state.is_unmuted
        state.muting, state.is_unmuted = self._muting, self._muting is None

    def __exit__(self, *_: object) -> None:
        state.muting, state.is_unmuted = self._before


def unmuted() -> running_as:
    """Makes this thread run as neither a copy nor the user's model, so nothing is diverted."""
    return running_as(None)


def _is_shared_work() -> bool:
    """Whether the caller is a compiler, a loader's plumbing, or a data set reading an example."""
    is_users = False
    for frame in stack_of(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module in _READING_EXAMPLES or (not is_users and module.startswith(_MACHINERY)):
            return True
        is_users = is_users or is_users_frame(frame)
    return False


@dataclass(frozen=True)
class Diversion:
    """What takes a function's place.

    Attributes:
        instead: Gets the `Muting`, the function and its arguments, and runs unmuted. With None,
            `for_all` gets every call that a copy makes.
        notice: Gets the arguments of a call that is not a copy's, before it is made.
        for_all: Gets the function and its arguments where a copy's call is work for the whole run,
            such as reading an example. By default the function is then called as it is.
    """

    instead: Function | None
    notice: Function | None = None
    for_all: Function = operator.call

    def wrap(self, function: Function) -> Function:
        """`function`, diverted."""

        @wraps(function, updated=())
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if (muting := state.muting) is None:
                if self.notice is not None and not state.is_unmuted:
                    self.notice(*args, **kwargs)
                return function(*args, **kwargs)
            with unmuted():
                if self.instead is None or _is_shared_work():
                    return self.for_all(function, *args, **kwargs)
                return self.instead(muting, function, *args, **kwargs)

        return diverted


class Diverted:
    """Stands in for a module's function or class, also in `isinstance` and as a base class."""

    __slots__ = ("__call__", "__wrapped__")

    def __init__(self, original: Any, call: Function) -> None:
        self.__wrapped__, self.__call__ = original, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__  # For `os.supports_fd` and the like.

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __instancecheck__(self, item: object) -> bool:
        return isinstance(item, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__wrapped__.__module__}:{self.__qualname__}",)


DIVERTED: dict[int, Diverted] = {}
"""Each `Diverted`, by the id of its original and by its own id."""


def do_nothing(*args: object, **kwargs: object) -> None:
    """In the place of a function that a copy skips."""


SKIPPED = Diversion(do_nothing)
