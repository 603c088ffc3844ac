"""Shadows run the user's own code. What that code does to the outside must happen only once.

So for the length of a fit, the ways out are diverted (`files`, `effects`). That changes nothing,
except for a thread that runs a copy's code.
"""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.muting.diversions import (
    DIVERTED,
    Diversion,
    Diverted,
    Function,
    LoaderChoice,
    Muting,
    running_as,
    state,
    unmuted,
)
from torchstab.isolation.muting.effects import EFFECTS
from torchstab.isolation.muting.files import FILES
from torchstab.isolation.muting.overlay import Overlay
from torchstab.isolation.muting.threads import release_threads, turn_of
from torchstab.isolation.patches import class_attribute
from torchstab.isolation.stand_ins import ADVICE, TRACKERS, StandIn

_THREAD_SECONDS = 2.0
_IMPORT = "_frozen_importlib:_find_and_load"
_NOT_SEARCHED = ("_io", "nt", "posix", "_signal")  # Python's own imports go through these.


class _MutedPackage(ModuleType):
    """A tracker's package, whose functions do nothing for a copy."""

    def __getattribute__(self, name: str) -> Any:
        if state.muting is None or name.startswith("__"):
            return super().__getattribute__(name)
        with unmuted():
            value = super().__getattribute__(name)
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if value is None or is_error or isinstance(value, str | int | float):
            return value
        return StandIn(value, f"{self.__name__}.{name}")


class _Installation:
    """All that muting changes in the process, from the first `__enter__` to the last `__exit__`.

    The functions to divert are listed as `"module:qualified.name"`. A module is looked into once it
    has been imported, and its function is diverted under every name that any module has for it.
    """

    def __init__(self) -> None:
        self._table = FILES | EFFECTS | {_IMPORT: Diversion(self._import)}
        self._lock = threading.RLock()
        self._holders = 0
        self._modules = 0  # How many were imported when the diversions were last applied.
        self._aliases: dict[str, tuple[int, list[str]]] = {}
        self._methods: set[tuple[type, str]] = set()
        self._patches = ExitStack()
        self._interrupted: list[Muting] = []

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                gc.callbacks.append(self._collecting)
            if self._modules != len(sys.modules):
                self._apply()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                gc.callbacks.remove(self._collecting)
                for variables, name, diverted in self._variables():
                    variables[name] = diverted.__wrapped__
                self._patches.close()
                self._modules, self._methods = 0, set()
                _change_trackers(_MutedPackage, ModuleType)
                release_threads()

    def prepare(self) -> None:
        """Add each module's function to `DIVERTED`, if it has been imported by now."""
        for target, diversion in self._table.items():
            owner, name = _owner_and_name(target)
            function = vars(owner).get(name) if isinstance(owner, ModuleType) else None
            if callable(function) and id(function) not in DIVERTED:
                diverted = Diverted(function, diversion.wrap(function))
                DIVERTED[id(function)] = DIVERTED[id(diverted)] = diverted
                self._aliases.clear()

    def _apply(self) -> None:
        """Divert all that is not diverted yet."""
        self.prepare()
        self._modules = len(sys.modules)
        for variables, name, diverted in self._variables():
            variables[name] = diverted
        for target, diversion in self._table.items():
            cls, name = _owner_and_name(target)
            if isinstance(cls, type) and (cls, name) not in self._methods and hasattr(cls, name):
                self._methods.add((cls, name))
                method = diversion.wrap(getattr(cls, name))
                self._patches.enter_context(class_attribute(cls, name, method))
        _change_trackers(ModuleType, _MutedPackage)

    def _variables(self) -> Iterator[tuple[dict[str, Any], str, Diverted]]:
        """The variables of all modules that hold a `Diverted` or its original."""
        for home, module in list(sys.modules.items()):
            if not issubclass(type(module), ModuleType) or home in _NOT_SEARCHED:
                continue
            variables = object.__getattribute__(module, "__dict__")
            if self._aliases.get(home, (None,))[0] != len(variables):  # It is new, or has grown.
                has_any = not DIVERTED.keys().isdisjoint(map(id, variables.values()))
                found = list(variables.items()) if has_any else ()
                self._aliases[home] = len(variables), [n for n, f in found if id(f) in DIVERTED]
            for name in self._aliases[home][1]:
                if (diverted := DIVERTED.get(id(variables.get(name)))) is not None:
                    yield variables, name, diverted

    def _import(self, muting: Muting, find_and_load: Function, *args: Any) -> Any:
        """A module is imported once for all, so it runs unmuted. It may bring writers with it."""
        module = find_and_load(*args)
        with self._lock:
            if self._holders and self._modules != len(sys.modules):
                self._apply()
        return module

    def _collecting(self, phase: str, _: object) -> None:
        """The collector can close the user's own files in the midst of a copy's turn."""
        if phase == "start" and state.muting is not None:
            self._interrupted.append(state.muting)
            state.muting = None
        elif phase == "stop" and self._interrupted:
            state.muting = self._interrupted.pop()


def _owner_and_name(target: str) -> tuple[Any, str]:
    home, _, path = target.partition(":")
    *classes, name = path.split(".")
    owner: Any = sys.modules.get(home)
    for each in classes:
        is_module = isinstance(owner, ModuleType)  # A lazy one would import what it is asked for.
        owner = vars(owner).get(each) if is_module else getattr(owner, each, None)
    return owner, name


def _change_trackers(old: type, new: type) -> None:
    for name in TRACKERS:
        if type(module := sys.modules.get(name)) is old:
            module.__class__ = new


installation = _Installation()


@contextmanager
def muted(disk: Overlay, choose_loader: LoaderChoice | None = None) -> Iterator[None]:
    """Run the body as a copy's code.

    Args:
        disk: Where its files go.
        choose_loader: Gives the loader to iterate in the place of one that the code asks for.

    Raises:
        UnsupportedSetupError: Before the body does what cannot be made harmless.
    """
    muting = Muting(disk, choose_loader)
    # On an accelerator, backward hooks would run on autograd's own thread, which is not muted.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with one_thread, installation, ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None and type(stream) is not StandIn:
                stack.callback(setattr, sys, name, stream)
                setattr(sys, name, StandIn(stream, f"sys.{name}", is_mask=True))
        if pyplot := getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None):
            stack.callback(setattr, pyplot, "figs", pyplot.figs)
            pyplot.figs = OrderedDict()  # Else a copy would draw into the model's open figure.
        stack.enter_context(turn_of(disk))
        try:
            with running_as(muting):
                yield
        except (UnsupportedSetupError, StopIteration):
            raise
        except Exception as error:
            if muting.refusal is None and muting.skipped:
                raise UnsupportedSetupError(
                    f"A shadow skips {muting.skipped}, and gets an empty answer. It then raised "
                    f"{describe(error)}. {ADVICE}"
                ) from error
            if muting.refusal is None:
                raise
        deadline = time.monotonic() + _THREAD_SECONDS
        for thread in muting.threads:
            if not thread.daemon:
                thread.join(max(deadline - time.monotonic(), 0))
        if muting.refusal is not None:
            raise muting.refusal
