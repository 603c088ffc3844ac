"""Pieces of state outside the copied objects, whose content can be read and put back in place."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import zip_longest
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchstab.isolation.equality import are_equal
from torchstab.isolation.sharing import can_copy_lazily
from torchstab.isolation.torch_internals import version_of
from torchstab.isolation.walk import BULK, SCALARS, Found
from torchstab.isolation.weights import copy_on_write, same_memory, stored_values

Content = Any
"""What a place held at one time. It is never changed."""
Contents = dict["Place", Content]

ABSENT: Any = object()
LARGE_BYTES = 2**22
"""An array beyond this is compared at each step only if the code is seen to write to it."""


class Place:
    """One variable, container or array.

    Attributes:
        name: What the user's code calls it.
        spot: Its key in a search.
        saved: Its content when it was last looked at.
    """

    can_restore: bool = True

    def __init__(self, found: Found, target: Any, key: str = "") -> None:
        self.name, self.last_name = found.name, found.last_name
        self.spot: Hashable = (id(target), key) if key else id(target)
        self.target, self.key = target, key
        self.saved: Content = self.read()

    @property
    def names(self) -> Iterable[object]:
        """The names by which code would change it."""
        return [self.last_name]

    def read(self) -> Content:
        """Its content now."""
        raise NotImplementedError

    def write(self, content: Content) -> None:
        """Give it `content`."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether it no longer holds what is saved."""
        return not self.same(self.target, self.saved)

    def reset(self, content: Content) -> None:
        """Give it `content`, and do not count that as a change."""
        self.write(content)
        self.saved = content

    def same(self, first: Content, second: Content) -> bool:
        """Whether one content can stand for the other."""
        return are_equal(first, second)

    def merged(self, own: Content, old: Content, new: Content) -> Content:
        """What becomes of a shadow's content when other code changes the model's."""
        return new

    def objects(self, content: Content) -> Iterable[object]:
        """What `content` refers to."""
        return ()

    def mapped(self, content: Content, change: Callable[[Any], Any]) -> Content:
        """`content`, with `change` applied to each object that it refers to."""
        return content

    def added(self, old: Content, new: Content) -> Iterable[object]:
        """What `new` refers to at a position where `old` does not."""
        pairs = zip_longest(self.objects(new), self.objects(old))
        return (item for item, before in pairs if item is not before)


class Entry(Place):
    """One key of a namespace: a global variable."""

    def read(self) -> Content:
        return self.target.get(self.key, ABSENT)

    def write(self, content: Content) -> None:
        if content is ABSENT:
            self.target.pop(self.key, None)
        else:
            self.target[self.key] = content

    def has_changed(self) -> bool:
        return self.read() is not self.saved

    def same(self, first: Content, second: Content) -> bool:
        return _is_same_object(first, second)

    def objects(self, content: Content) -> Iterable[object]:
        return (content,)

    def mapped(self, content: Content, change: Callable[[Any], Any]) -> Content:
        return change(content)


class Slot(Entry):
    """One attribute that is in no dictionary: a closure's variable, a gradient, a slot."""

    def read(self) -> Content:
        try:
            return object.__getattribute__(self.target, self.key)
        except (AttributeError, ValueError):
            return ABSENT

    def write(self, content: Content) -> None:
        if content is not ABSENT:
            object.__setattr__(self.target, self.key, content)
        elif self.read() is not ABSENT:
            object.__delattr__(self.target, self.key)


class Entries(Place):
    """A dictionary, or an object's attributes."""

    @property
    def names(self) -> Iterable[object]:
        return [self.last_name, *self.saved]

    def read(self) -> Content:
        return dict(self._base.items(self.target))

    def write(self, content: Content) -> None:
        base, target = self._base, self.target
        for key in base.keys(target) - content.keys():
            base.__delitem__(target, key)
        if any(map(is_not, base.keys(target), content)):
            base.clear(target)  # Only for the order, since another thread may be reading.
        for key, value in content.items():
            base.__setitem__(target, key, value)

    def has_changed(self) -> bool:
        base, target, saved = self._base, self.target, self.saved
        return _differ(list(base.values(target)), list(saved.values())) or _differ(
            list(base.keys(target)), list(saved)
        )

    def same(self, first: Content, second: Content) -> bool:
        is_alike = list(first) == list(second)
        return is_alike and all(map(_is_same_object, first.values(), second.values()))

    def merged(self, own: Content, old: Content, new: Content) -> Content:
        kept = {key: value for key, value in own.items() if key in new or (new and key not in old)}
        return kept | {
            key: value for key, value in new.items() if old.get(key, ABSENT) is not value
        }

    def objects(self, content: Content) -> Iterable[object]:
        return list(content.values())

    def mapped(self, content: Content, change: Callable[[Any], Any]) -> Content:
        return {key: change(value) for key, value in content.items()}

    @property
    def _base(self) -> Any:
        """A subclass's own methods may do anything."""
        return OrderedDict if issubclass(type(self.target), OrderedDict) else dict


class ClassAttributes(Entries):
    """A class's own attributes."""

    def __init__(self, found: Found, target: type) -> None:
        super().__init__(found, target)
        self.name = f"class {self.name}"

    @property
    def names(self) -> Iterable[object]:
        return [self.target.__name__]

    def read(self) -> Content:
        return dict(vars(self.target))

    def write(self, content: Content) -> None:
        now = self.read()
        for name in now.keys() - content.keys():
            type.__delattr__(self.target, name)
        for name, value in content.items():
            if now.get(name, ABSENT) is not value:
                type.__setattr__(self.target, name, value)

    def has_changed(self) -> bool:
        return _differ(list(vars(self.target).values()), list(self.saved.values()))


class Items(Place):
    """A list, a deque, a set, or an array of Python's own."""

    def read(self) -> Content:
        return list(self.target)

    def write(self, content: Content) -> None:
        if isinstance(self.target, list):
            list.__setitem__(self.target, slice(None), content)
        elif isinstance(self.target, set):
            self.target.clear()
            self.target.update(content)
        else:
            self.target.clear() if isinstance(self.target, deque) else self.target.__imul__(0)
            self.target.extend(content)

    def has_changed(self) -> bool:
        if isinstance(self.target, list | deque):
            return _differ(self.target if type(self.target) is list else self.read(), self.saved)
        if isinstance(self.target, set):
            return len(self.target) != len(self.saved) or not self.target.issuperset(self.saved)
        return bool(self.read() != self.saved)

    def same(self, first: Content, second: Content) -> bool:
        return len(first) == len(second) and all(map(_is_same_object, first[::-1], second[::-1]))

    def merged(self, own: Content, old: Content, new: Content) -> Content:
        has_grown = len(new) > len(old) and not _differ(new[: len(old)], old)
        return own + new[len(old) :] if has_grown else new

    def objects(self, content: Content) -> Iterable[object]:
        return list(content)

    def mapped(self, content: Content, change: Callable[[Any], Any]) -> Content:
        return list(map(change, content))

    def added(self, old: Content, new: Content) -> Iterable[object]:
        return new[len(old) :] if len(old) > BULK else super().added(old, new)


class ArrayValues(Place):
    """The elements of a NumPy array."""

    def read(self) -> Content:
        return np.array(self.target)

    def write(self, content: Content) -> None:
        np.copyto(self.target, content)

    def has_changed(self) -> bool:
        return not self.same(np.asarray(self.target), self.saved)

    def merged(self, own: Content, old: Content, new: Content) -> Content:
        return np.where(old == new, own, new)


class TableValues(Place):
    """A pandas table or column."""

    def read(self) -> Content:
        return self.target.copy()

    def write(self, content: Content) -> None:
        self.target._update_inplace(content.copy())


class TensorValues(Place):
    """The elements of a tensor. What is saved shares its memory until one of them is written to.

    Args:
        found: The way to it.
        target: The tensor.
        is_suspect: The code may write to it in a way that its version does not show.
    """

    def __init__(self, found: Found, target: Tensor, is_suspect: bool) -> None:
        is_small = stored_values(target).nbytes <= LARGE_BYTES
        self.can_restore = is_suspect or is_small or can_copy_lazily(target)
        self._is_compared = is_suspect or (is_small and target.is_cpu)
        self._goes_by_version = not self.can_restore
        super().__init__(found, target)

    def read(self) -> Content:
        self._version = version_of(self.target)
        return copy_on_write(self.target) if self.can_restore else self._version

    def write(self, content: Content) -> None:
        if not self.can_restore:
            return
        # Through `.data`, since a graph that uses the tensor must not see a new version.
        if self.target.shape == content.shape and content.layout is torch.strided:
            self.target.data.copy_(content)
        else:
            self.target.data = content.clone()

    def reset(self, content: Content) -> None:
        self.write(content)
        self.saved = self.read()

    def has_changed(self) -> bool:
        target = self.target
        if self._goes_by_version and version_of(target) == self._version:
            return False
        if self.can_restore and same_memory(target, self.saved):
            return False
        if not are_equal(target, self.saved):
            return True
        # An operation that only reads has unshared the two, and may well do so at each step.
        self._goes_by_version, self._version = not self._is_compared, version_of(target)
        return False

    def merged(self, own: Content, old: Content, new: Content) -> Content:
        fits = self.can_restore and own.shape == old.shape == new.shape
        return torch.where(old == new, own, new) if fits and new.layout is torch.strided else new


def _is_same_object(first: Any, second: Any) -> bool:
    is_scalar = type(first) in SCALARS and type(first) is type(second)
    return first is second or (is_scalar and first == second)


def _differ(first: list[Any], second: list[Any]) -> bool:
    if len(first) != len(second):
        return True
    if len(first) <= BULK:
        return any(map(is_not, first, second))
    try:
        return first != second  # It skips identical items, ten times as fast.
    except (RuntimeError, ValueError):  # It came to two arrays.
        return True
