"""Letting each thread run the user's code only while globals hold its own run's values.

Globals and random streams take a shadow's values during that shadow's turn. So the model's threads
wait until the shadows have had their turns, and a thread that a shadow started waits for the next
turn of that shadow. They wait in a trace function, as in a debugger, and only in the user's own
code, where they hold no lock of a library. Threads that run none of that code are left alone.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, chain, repeat, takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torchstab.isolation.code import is_library, is_users_frame, package_of, stack_of

_STUCK_SECONDS = 1.0
_LONGEST_OPERATION_SECONDS = 60.0
_EXIT_SECONDS = 0.2
_ENDED = object()

_owners: dict[int | None, object] = {}
"""By the id of each traced thread, the copy that started it. The model is None."""
_threads: WeakKeyDictionary[threading.Thread, object] = WeakKeyDictionary()
_seen: WeakSet[threading.Thread] = WeakSet()
_one_fit_at_a_time = threading.RLock()
_changed = threading.Condition()
_current: object = None
"""Whose turn it is. `_changes` counts how often that has changed."""
_changes = 0
_excused: dict[int, int] = {}
"""For each thread that was let through, the value of `_changes` for which that holds."""
_training = (0, 0)
"""The process and the thread that last handed over the turn."""


class turn_of:
    """During its block only the threads of `owner` run, beside the calling one."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __enter__(self) -> None:
        _one_fit_at_a_time.acquire()
        self._before = _current
        if _current is None:
            _trace_new_threads()
        _hand_to(self._owner)

    def __exit__(self, *_: object) -> None:
        _hand_to(self._before)
        _one_fit_at_a_time.release()


def adopt(thread: threading.Thread, owner: object, run: Callable[[], object]) -> None:
    """Make `thread`, which is about to start, call `run` as a thread of the copy `owner`."""

    def run_traced() -> None:
        _owners[threading.get_ident()] = _threads[thread]
        sys.settrace(_trace)
        try:
            with suppress(SystemExit):
                run()
        finally:
            sys.settrace(None)
            del vars(thread)["run"], _owners[threading.get_ident()]

    _seen.add(thread)
    _threads[thread], vars(thread)["run"] = owner, run_traced


def call_without_waiting(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` in this thread, whoever's turn it is."""
    trace = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(trace)


def end_threads(owner: object) -> None:
    """Make each thread of a copy exit, as soon as it next runs code that is not Python's own."""
    ending = [thread for thread, its in list(_threads.items()) if its is owner]
    for thread in ending:
        _threads[thread] = _ENDED
        if thread.is_alive() and thread.ident in _owners:
            _owners[thread.ident] = _ENDED
    if ending:
        _interrupt()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in filter(threading.Thread.is_alive, ending):
        thread.join(max(deadline - time.monotonic(), 0))


def models_threads() -> list[threading.Thread]:
    """The model's threads that run the user's code."""
    return [thread for thread, its in list(_threads.items()) if its is None and thread.is_alive()]


def release_threads() -> None:
    """The last fit is over. Each of the model's threads drops its trace function by itself."""
    for thread in [thread for thread, its in list(_threads.items()) if its is None]:
        del _threads[thread]
    for ident in [ident for ident, its in list(_owners.items()) if its is None]:
        del _owners[ident]
    _seen.intersection_update(_threads)


def _hand_to(owner: object) -> None:
    global _current, _changes, _training
    _current, _changes, _training = owner, _changes + 1, (os.getpid(), threading.get_ident())
    if _owners:
        _interrupt()


def _interrupt() -> None:
    """Have each thread whose turn it is not call `_trace` before its next instruction."""
    for ident, innermost in sys._current_frames().items():
        if (owner := _owners.get(ident, _current)) is not _current and ident != _training[1]:
            for frame in stack_of(innermost):
                if owner is _ENDED or is_users_frame(frame):
                    frame.f_trace_opcodes, frame.f_trace = True, _trace
    with _changed:
        _changed.notify_all()


def _trace(frame: FrameType, event: str, _: object) -> None:
    ident = threading.get_ident()
    if event != "call":
        frame.f_trace_opcodes, frame.f_trace = False, None
    if ident not in _owners:
        sys.settrace(threading.gettrace())
    elif _owners.get(ident, _current) is not _current:
        if is_users_frame(frame):
            _wait(ident)
        is_pythons = package_of(frame.f_globals.get("__name__")) in sys.stdlib_module_names
        if _owners.get(ident) is _ENDED and not is_pythons and frame.f_globals is not globals():
            raise SystemExit


def _wait(ident: int) -> None:
    """Wait for the thread's turn, unless training seems to be waiting for the thread."""
    place, since, used = None, 0.0, 0.0
    while _owners.get(ident, _current) not in (_current, _ENDED):
        process, trainer = _training
        if process != os.getpid() or trainer == ident or _excused.get(ident) == _changes:
            return
        now = _waiting_place(trainer, is_anywhere=_owners.get(ident) is None)
        if now is None or now != place:
            place, since, used = now, time.monotonic(), time.process_time()
        waited = time.monotonic() - since
        # A shadow's thread would write to the model's state, so it is the last to be let through.
        patience = _STUCK_SECONDS * (1 if _owners.get(ident) is None else 5)
        is_idle = waited > patience and time.process_time() - used < waited / 50
        if is_idle or waited > _LONGEST_OPERATION_SECONDS:
            _excused[ident] = _changes
        with _changed:
            if _owners.get(ident, _current) not in (_current, _ENDED):
                _changed.wait(_STUCK_SECONDS / 4)


def _waiting_place(ident: int, is_anywhere: bool) -> tuple[int, int, int] | None:
    """The instruction at which a thread is, leaving Python's own library aside.

    Unless `is_anywhere`, only the user's code counts: the model often waits for its loader.
    """
    for frame in stack_of(sys._current_frames().get(ident)):
        if package_of(frame.f_globals.get("__name__")) not in sys.stdlib_module_names:
            counts = is_anywhere or is_users_frame(frame)
            return (_changes, id(frame), frame.f_lasti) if counts else None
    return None


def _trace_new_threads() -> None:
    own = threading.current_thread()
    new = [t for t in threading.enumerate() if t not in _seen and t is not own and t.is_alive()]
    _seen.update(new)
    if users := list(filter(_runs_users_code, new)):
        _threads.update(dict.fromkeys(users))
        _owners.update(dict.fromkeys(thread.ident for thread in users))
        before = sys.gettrace()
        _trace_all_threads()  # The others drop it at once.
        sys.settrace(before)


def _runs_users_code(thread: threading.Thread) -> bool:
    """A pool's worker may be idle now, and run that code later."""
    modules = [getattr(each, "__module__", None) for each in _callables_of(thread)]
    if any(m == "concurrent.futures.thread" or not is_library(package_of(m)) for m in modules if m):
        return True
    return any(map(is_users_frame, stack_of(sys._current_frames().get(thread.ident or 0))))


def _callables_of(thread: threading.Thread) -> Iterator[object]:
    yield type(thread)
    yield from (getattr(each, "func", each) for each in vars(thread).values() if callable(each))


if sys.version_info >= (3, 12):

    def _trace_all_threads() -> None:
        for_new_threads = threading.gettrace()
        threading.settrace_all_threads(_trace)
        threading.settrace(for_new_threads)

else:

    def _first_event(_: int, frame: FrameType, event: int, argument: int) -> int:
        ident = threading.get_ident()
        sys.settrace(_trace if ident in _owners else threading.gettrace())
        if is_users_frame(frame):
            _wait(ident)
        return 0

    _TRACE_FUNCTION = ctypes.PYFUNCTYPE(
        ctypes.c_int, ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_void_p
    )(_first_event)

    def _trace_all_threads() -> None:
        """As `threading.settrace_all_threads` of later Pythons."""

        def function(name: str, arguments: int) -> Any:
            pointers = [ctypes.c_void_p] * arguments
            return ctypes.PYFUNCTYPE(ctypes.c_void_p, *pointers)((name, ctypes.pythonapi))

        # No bytecode runs during this walk, so no thread can end while its state is in use.
        interpreter = function("PyInterpreterState_Get", 0)()
        first = map(function("PyInterpreterState_ThreadHead", 1), [interpreter])
        states = accumulate(chain(first, repeat(None)), function("PyThreadState_Next", 2))
        set_trace = function("_PyEval_SetTrace", 3)
        deque(map(set_trace, takewhile(bool, states), repeat(_TRACE_FUNCTION), repeat(None)), 0)
