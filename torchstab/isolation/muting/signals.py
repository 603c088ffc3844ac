"""A scheduler's signal must not be handled as a shadow: its last checkpoint would be discarded."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the handlers of the signals that end a job after the body, and not inside it."""
    # The wrappers in `signal` try to make an enum of each handler, which is slow for every step.
    is_main = threading.current_thread() is threading.main_thread()
    found = ((number, _signal.getsignal(number)) for number in (_NUMBERS if is_main else ()))
    handlers = {number: handler for number, handler in found if callable(handler)}
    received: list[tuple[int, FrameType | None]] = []
    for number in handlers:
        _signal.signal(number, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for arguments in received:
            handlers[arguments[0]](*arguments)
