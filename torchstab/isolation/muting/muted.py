"""Shadows run the user's own code. What that code does to the outside must happen only once.

The usual ways out are diverted (`files`, `effects`), so that the code runs on. Behind those stands
an audit hook, which refuses whatever else is about to change a file or leave the process.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType, TracebackType
from typing import Any

import torch

from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.muting.diversions import (
    Diversion,
    Diversions,
    Function,
    LoaderChoice,
    Muting,
    is_trusted,
    lifted,
    running,
    state,
)
from torchstab.isolation.muting.effects import ADVICE, EFFECTS
from torchstab.isolation.muting.files import FILES, NATIVE_FILES, WRITE_FLAGS, announce, is_path
from torchstab.isolation.muting.overlay import Overlay
from torchstab.isolation.stand_ins import TRACKERS, StandIn, refuse

_THREAD_SECONDS = 2.0
# For each event, how many of its first arguments are paths that it changes.
_FILE_EVENTS = {
    **dict.fromkeys(["open", "sqlite3.connect", "os.remove", "os.truncate", "os.mkdir"], 1),
    **dict.fromkeys(["os.rmdir", "os.chmod", "os.chown", "os.utime", "os.setxattr"], 1),
    **dict.fromkeys(["os.rename", "os.link", "os.symlink", "_winapi.CopyFile2"], 2),
}
_ANNOUNCED = ("open", "sqlite3.connect", "os.remove", "os.rename", "os.truncate")
_EVENTS = frozenset(
    {
        *_FILE_EVENTS,
        *("os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile", "subprocess.Popen"),
        *("os.chdir", "os.putenv", "os.unsetenv", "os.kill", "os.killpg", "builtins.input"),
        *("socket.connect", "socket.sendto", "socket.sendmsg", "syslog.syslog", "webbrowser.open"),
        *("_thread.start_new_thread", "winreg.SetValue", "winreg.CreateKey", "winreg.DeleteKey"),
    }
)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (event == "open" and not arguments[2] & WRITE_FLAGS):
        return
    paths = [path for path in arguments[: _FILE_EVENTS.get(event, 0)] if is_path(path)]
    if (muting := state.muting) is None:
        for path in paths if event in _ANNOUNCED else ():
            announce(path)
        return
    with lifted():
        if event in _FILE_EVENTS:
            harmless = (os.devnull, ":memory:", "")
            paths = [path for path in paths if not (path in harmless or muting.disk.contains(path))]
            is_allowed = not paths
        elif event == "socket.connect":
            is_allowed = arguments[0].type == socket.SOCK_DGRAM  # That sends nothing yet.
        else:
            is_allowed = event == "os.kill" and (arguments[0] == os.getpid() or not arguments[1])
        if is_allowed or is_trusted():
            muting.meter.excuse()
            return
    target = (paths or [each for each in arguments if isinstance(each, str | tuple)] or [""])[0]
    refuse(f"Training calls {event}({target!r}) in a way that a shadow would repeat. {ADVICE}")


@cache
def start_auditing() -> None:
    """Add the audit hook. Python has no way to remove one, so it is idle outside a fit."""
    sys.addaudithook(_audit)
    gc.callbacks.append(_collecting)


_interrupted: list[Muting] = []


def _collecting(phase: str, _: object) -> None:
    """The collector can close the user's own files in the midst of a copy's turn."""
    if phase == "start" and state.muting is not None:
        _interrupted.append(state.muting)
        state.muting.meter.pause()
        state.muting = None
    elif phase == "stop" and _interrupted:
        state.muting = _interrupted.pop()
        state.muting.meter.resume()


class _MutedPackage(ModuleType):
    """A tracker's package, whose functions do nothing for a copy."""

    def __getattribute__(self, name: str) -> Any:
        if state.muting is None or name.startswith("__"):
            return super().__getattribute__(name)
        with lifted():
            value = super().__getattribute__(name)
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if value is None or is_error or isinstance(value, str | int | float):
            return value
        return StandIn(value, f"{self.__name__}.{name}")


def _import(muting: Muting, find_and_load: Function, *args: Any) -> Any:
    """A module is imported once for all, so it runs unmuted. It may bring writers of its own."""
    module = find_and_load(*args)
    refresh()
    return module


_DIVERSIONS = Diversions(
    {**FILES, **EFFECTS, "_frozen_importlib:_find_and_load": Diversion(_import)}
)
NATIVE_WRITERS = Diversions(NATIVE_FILES)


def refresh() -> None:
    """Look again for the names under which modules know the functions to divert."""
    _DIVERSIONS.refresh()
    NATIVE_WRITERS.refresh()
    if _holds:
        _mask_trackers()


_holds: list[object] = []
_masks: list[Callable[[], object]] = []


def _mask_trackers() -> None:
    for name in TRACKERS:
        if type(module := sys.modules.get(name)) is ModuleType:
            module.__class__ = _MutedPackage
            _masks.append(partial(setattr, module, "__class__", ModuleType))


def _mask_stream(name: str) -> None:
    stream = getattr(sys, name)
    if stream is not None and type(stream) is not StandIn:
        setattr(sys, name, mask := StandIn(stream, f"sys.{name}", is_mask=True))
        _masks.append(lambda: setattr(sys, name, stream) if getattr(sys, name) is mask else None)


def _hold_functions() -> Callable[[], None]:
    first, second = _DIVERSIONS.hold(), NATIVE_WRITERS.hold()

    def release() -> None:
        first()
        second()

    return release


def hold() -> Callable[[], None]:
    """Keep everything diverted until the result is called. It changes nothing but for a copy."""
    with _DIVERSIONS.lock:
        _holds.append(release_functions := _hold_functions())
        _mask_stream("stdout")
        _mask_stream("stderr")
        _mask_trackers()

    def release() -> None:
        with _DIVERSIONS.lock:
            _holds.remove(release_functions)
            release_functions()
            while _masks and not _holds:
                _masks.pop()()

    return release


class muted:
    """Runs its body as a copy's code.

    Args:
        disk: Where its files go.
        choose_loader: Gives the loader to iterate in the place of one that the code asks for.

    Raises:
        UnsupportedSetupError: Before the body does what cannot be made harmless.
    """

    def __init__(self, disk: Overlay, choose_loader: LoaderChoice | None = None) -> None:
        self._muting = Muting(disk, choose_loader, _hold_functions)
        self._running = running(self._muting)

    def __enter__(self) -> None:
        start_auditing()
        self._release = hold()
        # On an accelerator, backward hooks would run on autograd's own thread, which is not muted.
        self._one_thread = torch.autograd.set_multithreading_enabled(False)
        self._pyplot = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
        if self._pyplot is not None:  # Else a copy would draw into the model's open figure.
            self._figures, self._pyplot.figs = self._pyplot.figs, OrderedDict()
        self._running.__enter__()

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._running.__exit__()
        muting = self._muting
        try:
            deadline = time.monotonic() + _THREAD_SECONDS
            for thread in muting.threads:
                if not thread.daemon:
                    thread.join(max(deadline - time.monotonic(), 0))
        finally:
            if self._pyplot is not None:
                self._pyplot.figs = self._figures
            self._one_thread.__exit__(None, None, None)
            self._release()
        if isinstance(error, StopIteration) or not isinstance(error, Exception | None):
            return
        if muting.refusal is not None and muting.refusal is not error:
            raise muting.refusal
        if error is None and not muting.disk.has_files and muting.meter.has_unexplained_writes():
            raise UnsupportedSetupError(
                f"Training writes a file through a compiled library that torchstab does not know, "
                f"and a shadow has just written it too. {ADVICE}"
            )
        if error is not None and muting.skipped and not isinstance(error, UnsupportedSetupError):
            raise UnsupportedSetupError(
                f"A shadow skips {muting.skipped}, and gets an empty answer. It then raised "
                f"{describe(error)}. {ADVICE}"
            ) from error
