"""Reading examples outside the loader's own order, without the dataset noticing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import Dataset, Subset

from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.isolation.walk import reachable

_Saved = tuple[RandomState, list[int]]


class Attributes:
    """The attributes of datasets and transforms, as one more stream to save and restore.

    Args:
        owners: The datasets and the collate function.
        skip: Types to leave out.
    """

    def __init__(self, *owners: object, skip: tuple[type, ...] = ()) -> None:
        # Not everything that they reach: rewinding a connection or a file would break it.
        self.dictionaries = [
            vars(found)
            for found in reachable(*owners, skip=skip)
            if (isinstance(found, Dataset) or callable(found) or any(found is o for o in owners))
            and not isinstance(found, FunctionType | MethodType)
            and type(getattr(found, "__dict__", None)) is dict
        ]

    def get(self) -> list[dict[str, Any]]:
        return [dict(attributes) for attributes in self.dictionaries]

    def set(self, state: list[dict[str, Any]]) -> None:
        for attributes, before in zip(self.dictionaries, state, strict=True):
            attributes.update(before)
            if len(attributes) > len(before):
                for name in attributes.keys() - before.keys():
                    del attributes[name]

    def seed(self, seed: int) -> None:
        pass


class DataState:
    """All that reading an example can advance: random streams, counters and caches.

    Args:
        owners: The datasets and the collate function.
    """

    def __init__(self, *owners: object) -> None:
        self.streams = RandomStreams(*owners)
        attributes = Attributes(*owners)
        self.streams.add(attributes)
        values = (value for own in attributes.dictionaries for value in own.values())
        self._caches = [value for value in values if type(value) in (dict, list)]

    def capture(self) -> _Saved:
        """The state as it is now."""
        return self.streams.capture(), list(map(len, self._caches))

    def restore(self, saved: _Saved) -> None:
        """Go back to an earlier state from `capture`."""
        self.streams.restore(saved[0])
        for cache, length in zip(self._caches, saved[1], strict=True):
            while len(cache) > length:
                cache.popitem() if isinstance(cache, dict) else cache.pop()

    @contextmanager
    def preserved(self, seed: int | None = None) -> Iterator[None]:
        """Undo what the body advances. With `seed`, the body always gets the same draws."""
        saved = self.capture()
        try:
            if seed is not None:
                self.streams.seed(seed)
            yield
        finally:
            self.restore(saved)


def reads_in_batches(dataset: Any) -> bool:
    """Whether the dataset has a `__getitems__` that does more than loop over `__getitem__`."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def fetch(dataset: Any, keys: Sequence[Any]) -> Any:
    """What a DataLoader would hand to its collate function for `keys`."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(keys))
    return [dataset[key] for key in keys]
