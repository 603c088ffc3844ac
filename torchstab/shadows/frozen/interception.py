"""Answering the calls of modules, without changing the modules.

Hooks would be copied and saved with a model, and some layers take another path when they have one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchstab.isolation.torch_internals import (
    call_directly,
    is_compiled,
    is_under_compile,
    never_compile,
    route_module_calls,
)

Handler = Callable[[str, nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""Takes a module's path in its model, the module and its arguments, and returns its output."""

_holders: set[int] = set()
_routes: dict[int, tuple[Interceptor, str]] = {}


class _Thread(threading.local):
    is_bypassing = False


_thread = _Thread()


class Interceptor:
    """Gives the calls of one model's modules to a handler, between `start` and `stop`.

    Attributes:
        has_met_compiled_code: Whether a module is compiled, or was called by compiled code.
    """

    def __init__(self) -> None:
        self.has_met_compiled_code = False
        self.handler: Handler | None = None
        self._modules: list[nn.Module] = []  # They are held so that their ids stay theirs.

    def start(self, model: nn.Module, handler: Handler) -> None:
        """Give `handler` the calls of `model` and of each of its modules."""
        self.stop()
        if id(self) not in _holders:
            _hold(id(self))
            self._release = weakref.finalize(self, _release, id(self))
        self.handler = handler
        for path, module in model.named_modules():
            self.has_met_compiled_code |= is_compiled(module)
            self._modules.append(module)
            _routes[id(module)] = self, path

    def stop(self) -> None:
        """Let the modules answer their own calls again."""
        for module in self._modules:
            _routes.pop(id(module), None)
        self._modules, self.handler = [], None

    def close(self) -> None:
        """Stop, and leave nothing installed."""
        self.stop()
        if id(self) in _holders:
            self._release()


@contextmanager
def not_intercepted() -> Iterator[None]:
    """Inside, this thread's modules answer their own calls."""
    outer, _thread.is_bypassing = _thread.is_bypassing, True
    try:
        yield
    finally:
        _thread.is_bypassing = outer


def _hold(holder: int) -> None:
    """The route stays between turns, since changing a class slows Python down for a while."""
    if not _holders:
        never_compile(_route)
        route_module_calls(_route)
    _holders.add(holder)


def _release(holder: int) -> None:
    _holders.remove(holder)
    if not _holders:
        route_module_calls(None)


def _route(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (route := _routes.get(id(module))) is not None and not _thread.is_bypassing:
        interceptor, path = route
        if is_under_compile():
            interceptor.has_met_compiled_code = True
        elif interceptor.handler is not None:
            return interceptor.handler(path, module, args, kwargs)
    return call_directly(module)(*args, **kwargs)
