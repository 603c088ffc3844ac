"""Intercepting a method for some loaders only, by patching their class for a while.

An instance attribute would miss `__iter__`, and the loaders that a trainer derives from the user's.
It would also travel with every copy and pickle of the loader.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any


class Hook:
    """Until `remove`, `cls.name(loader)` calls `handle(loader, original)` if `applies(loader)`."""

    _active: dict[tuple[type, str], tuple[Any, list[Hook]]] = {}  # noqa: RUF012

    def __init__(
        self,
        cls: type,
        name: str,
        applies: Callable[[Any], bool],
        handle: Callable[[Any, Callable[[], Any]], Any],
    ) -> None:
        self._place, self.applies, self.handle = (cls, name), applies, handle
        if self._place not in self._active:
            own, hooks = self._active[self._place] = (vars(cls).get(name), [])
            setattr(cls, name, _dispatcher(cls, name, own, hooks))
        self._active[self._place][1].append(self)

    def remove(self) -> None:
        """Leave the class as it was, once its last hook is gone."""
        (cls, name), (own, hooks) = self._place, self._active[self._place]
        hooks.remove(self)
        if not hooks:
            del self._active[self._place]
            delattr(cls, name) if own is None else setattr(cls, name, own)


def _dispatcher(cls: Any, name: str, own: Any, hooks: list[Hook]) -> Callable[[Any], Any]:
    def dispatch(loader: Any) -> Any:
        original = getattr(super(cls, loader), name) if own is None else partial(own, loader)
        hook = next((hook for hook in reversed(hooks) if hook.applies(loader)), None)
        return original() if hook is None else hook.handle(loader, original)

    return dispatch
