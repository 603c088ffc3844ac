"""Temporary attributes on other people's objects, with one way to take them all off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

_ABSENT = object()


class Wrapped(partial[Any]):
    """A patch that calls a wrapper with the original, which is its last argument."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        if get_spawning_popen() is None:
            return super().__reduce__()
        # A spawned worker can reach the trainer through a DataModule, and needs no patch of it.
        return partial, self.args[-1:]


class Patches:
    """Instance attributes that hide a method until `undo`. Classes are never touched."""

    def __init__(self) -> None:
        self._applied: list[tuple[object, str, object]] = []

    @property
    def owners(self) -> list[object]:
        """The objects that have a patch."""
        return list({id(owner): owner for owner, _, _ in self._applied}.values())

    def set(self, owner: object, name: str, value: object) -> None:
        """Put `value` in the place of `owner.name`."""
        self._applied.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `owner.name(*args)` call `wrapper(original, *args)`."""
        self.set(owner, name, Wrapped(wrapper, getattr(owner, name)))

    def originals(self, owner: object) -> dict[str, Any]:
        """The attributes that `owner` would have without these patches."""
        attributes = dict(vars(owner))
        for patched, name, previous in reversed(self._applied):
            if patched is owner:
                _put_back(attributes, name, previous)
        return attributes

    def undo(self) -> None:
        """Take every patch off."""
        while self._applied:
            owner, name, previous = self._applied.pop()
            _put_back(vars(owner), name, previous)


@contextmanager
def class_attribute(cls: type, name: str, value: object) -> Iterator[None]:
    """For what an instance cannot hide, such as a property: `value` is `cls.name` in the body."""
    previous = vars(cls).get(name, _ABSENT)
    setattr(cls, name, value)
    try:
        yield
    finally:
        if vars(cls).get(name) is value:  # Else other code has patched it since, which stays.
            delattr(cls, name) if previous is _ABSENT else setattr(cls, name, previous)


def _put_back(attributes: dict[str, Any], name: str, previous: object) -> None:
    if previous is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = previous
