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
    Diversion,
    Diversions,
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
from torchstab.isolation.stand_ins import ADVICE, TRACKERS, StandIn

_THREAD_SECONDS = 2.0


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
    """All that muting changes in the process, from the first `__enter__` to the last `__exit__`."""

    def __init__(self) -> None:
        imports = {"_frozen_importlib:_find_and_load": Diversion(self._import)}
        self.diversions = Diversions({**FILES, **EFFECTS, **imports})
        self._lock = threading.RLock()
        self._holders = 0
        self._interrupted: list[Muting] = []

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                gc.callbacks.append(self._collecting)
            if self._holders == 1 or self.diversions.has_new_modules:
                self._apply()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                gc.callbacks.remove(self._collecting)
                self.diversions.undo()
                _change_trackers(_MutedPackage, ModuleType)
                release_threads()

    def _apply(self) -> None:
        self.diversions.apply()
        _change_trackers(ModuleType, _MutedPackage)

    def _import(self, muting: Muting, find_and_load: Function, *args: Any) -> Any:
        """A module is imported once for all, so it runs unmuted. It may bring writers with it."""
        module = find_and_load(*args)
        with self._lock:
            if self._holders and self.diversions.has_new_modules:
                self._apply()
        return module

    def _collecting(self, phase: str, _: object) -> None:
        """The collector can close the user's own files in the midst of a copy's turn."""
        if phase == "start" and state.muting is not None:
            self._interrupted.append(state.muting)
            state.muting = None
        elif phase == "stop" and self._interrupted:
            state.muting = self._interrupted.pop()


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
