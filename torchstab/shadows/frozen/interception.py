"""Answering the calls of modules, without changing the modules.

Hooks would be copied and saved with a model, and some layers take another path when they have one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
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
"""The ids of the interceptors for which `nn.Module`'s calls are routed here.

Routing stays on between turns, since changing a class slows Python down for a while.
"""
_routes: dict[int, tuple[Interceptor, Handler, str]] = {}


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
        self._modules: list[nn.Module] = []  # They are held so that their ids stay theirs.

    def start(self, model: nn.Module, handler: Handler) -> None:
        """Give `handler` the calls of `model` and of each of its modules."""
        self.stop()
        if not _holders:
            never_compile(_route)
            route_module_calls(_route)
        if id(self) not in _holders:
            _holders.add(id(self))
            self._release = weakref.finalize(self, _release, id(self))
        for path, module in model.named_modules():
            self.has_met_compiled_code |= is_compiled(module)
            self._modules.append(module)
            _routes[id(module)] = self, handler, path

    def stop(self) -> None:
        """Let the modules answer their own calls again."""
        while self._modules:
            _routes.pop(id(self._modules.pop()), None)

    def close(self) -> None:
        """Stop, and leave nothing installed."""
        self.stop()
        if id(self) in _holders:
            self._release()


def call_unintercepted(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Have `module`, and each module that it calls, answer its own call."""
    outer, _thread.is_bypassing = _thread.is_bypassing, True
    try:
        return call_directly(module)(*args, **kwargs)
    finally:
        _thread.is_bypassing = outer


def _release(holder: int) -> None:
    _holders.remove(holder)
    if not _holders:
        route_module_calls(None)


def _route(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (route := _routes.get(id(module))) is not None and not _thread.is_bypassing:
        interceptor, handler, path = route
        if not is_under_compile():
            return handler(path, module, args, kwargs)
        interceptor.has_met_compiled_code = True
    return call_directly(module)(*args, **kwargs)
