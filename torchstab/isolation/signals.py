"""Holding signals back, so that their handlers run as the user's own code and never a shadow's."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Self

Handler = Callable[[int, FrameType | None], Any]

_ALL = tuple(map(int, signal.valid_signals()))


class DeferredSignals:
    """Notes the signals that come during its block, and runs their handlers when the block ends.

    A second Ctrl-C raises `KeyboardInterrupt` at once, unless the user handles Ctrl-C.

    Args:
        numbers: The signals to hold back. By default, all that have a handler in Python.
        interruptible: The block can be given up, so the first Ctrl-C need not wait either.

    Attributes:
        received: The signals that are waiting.
    """

    def __init__(self, numbers: Iterable[int] = _ALL, interruptible: bool = False) -> None:
        self._numbers, self._is_interruptible = numbers, interruptible
        self._handlers: dict[int, Handler] = {}
        self.received: dict[int, FrameType | None] = {}

    def __enter__(self) -> Self:
        # `signal` makes an enum of each handler, which is too slow for every step.
        is_main = threading.current_thread() is threading.main_thread()
        for number in self._numbers if is_main else ():
            handler = _signal.getsignal(number)
            if not callable(handler) or isinstance(handler, _Waiting):
                continue
            if not (self._is_interruptible and handler is signal.default_int_handler):
                self._handlers[number] = handler
                _signal.signal(number, _Waiting(handler, self.received))
        return self

    def __exit__(self, *_: object) -> None:
        handlers, self._handlers = self._handlers, {}
        with ExitStack() as stack:  # Each handler runs, even if an earlier one raises.
            stack.callback(self._run, handlers)
            for number, handler in handlers.items():
                if isinstance(_signal.getsignal(number), _Waiting):
                    stack.callback(_signal.signal, number, handler)

    def _run(self, handlers: dict[int, Handler]) -> None:
        with ExitStack() as stack:
            while self.received:
                number, frame = self.received.popitem()
                stack.callback(handlers[number], number, frame)


class _Waiting:
    """Stands in for a handler."""

    def __init__(self, handler: Handler, received: dict[int, FrameType | None]) -> None:
        self.handler, self._received = handler, received

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in self._received and self.handler is signal.default_int_handler:
            del self._received[number]
            raise KeyboardInterrupt
        self._received[number] = frame


def signal_handlers() -> list[Handler]:
    """The handlers that are written in Python, whether they are held back or not."""
    handlers = filter(callable, map(_signal.getsignal, _ALL))
    found = (each.handler if isinstance(each, _Waiting) else each for each in handlers)
    # Lightning joins its own handlers and the user's into one.
    return [part for each in found for part in getattr(each, "signal_handlers", [each])]
