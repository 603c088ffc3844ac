"""Reading examples outside the loader's own order, without the dataset noticing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import Dataset, Subset

from torchstab.randomness import RandomStreams
from torchstab.reachability import reachable

_Saved = tuple[list[Any], list[dict[str, Any]]]


class DataState:
    """All that reading an example can advance: random streams, and counters on the owners.

    Args:
        owners: The datasets and the collate function.
    """

    def __init__(self, *owners: object) -> None:
        self.streams = RandomStreams(*owners)
        # Only datasets and transforms: rewinding a connection or a file would break it.
        self._attributes = [
            vars(found)
            for found in reachable(*owners)
            if (isinstance(found, Dataset) or callable(found) or any(found is o for o in owners))
            and not isinstance(found, FunctionType | MethodType)
            and type(getattr(found, "__dict__", None)) is dict
        ]

    def capture(self) -> _Saved:
        """The state as it is now."""
        return self.streams.capture(), [dict(attributes) for attributes in self._attributes]

    def restore(self, saved: _Saved) -> None:
        """Go back to a state from `capture`."""
        self.streams.restore(saved[0])
        for attributes, before in zip(self._attributes, saved[1], strict=True):
            attributes.update(before)
            if len(attributes) > len(before):
                for name in attributes.keys() - before.keys():
                    del attributes[name]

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
