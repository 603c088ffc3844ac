"""Reading examples outside the loader's own order, without the dataset noticing."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset
from tqdm import tqdm

from torchstab.isolation.equality import are_equal
from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.isolation.walk import reachable

KEPT_BYTES = 2**29

_BYTES_AROUND_AN_EXAMPLE = 1024
_Saved = tuple[RandomState, list[int]]
_LONGEST_RUN = 64


class Attributes:
    """The attributes of datasets and transforms, as one more stream to save and restore.

    Args:
        owners: The datasets and the collate function.
    """

    def __init__(self, *owners: object) -> None:
        # Not everything that they reach: rewinding a connection or a file would break it.
        self.dictionaries = [
            vars(found)
            for found in reachable(*owners)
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

    def is_at(self, saved: _Saved) -> bool:
        """Whether nothing has advanced since `capture` gave `saved`."""
        return are_equal(self.capture(), saved)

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

    def read_alike(
        self, dataset: Any, keys: Sequence[Any], kept: KeptExamples | None = None
    ) -> Iterator[Any]:
        """Yield the examples at `keys`, each read with the same random draws.

        Those in `kept` are not read again, and those that took no draw are added to it.
        """
        known = {} if kept is None else kept
        with self.preserved(seed=0):
            same_draws = self.capture()
            start, length = 0, 1
            while run := keys[start : start + length]:
                examples = [known[key] if key in known else dataset[key] for key in run]
                now = self.capture()
                has_moved = not are_equal(now, same_draws)
                if has_moved:
                    self.restore(same_draws)
                if not has_moved or length == 1:
                    # The last stream is the attributes: a counter or a cache is no draw.
                    if kept is not None and are_equal(now[0][:-1], same_draws[0][:-1]):
                        kept.add(run, examples)
                    yield from examples
                    start += length
                # Most data sets draw nothing, so read ever longer runs while that holds.
                length = 1 if has_moved else min(2 * length, _LONGEST_RUN)


class KeptExamples(dict[Any, Any]):
    """By key, examples that were read before training, so that scoring need not read them again.

    Attributes:
        size: In bytes. Past `KEPT_BYTES` no more are added.
        are_read_alone: What `TrainingData.reads_rows_alone` found, if it was asked.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset  # It is known by its id, which is unique only while it lives.
        self.size = 0
        self.are_read_alone: bool | None = None

    def holds(self, keys: Sequence[Any]) -> bool:
        """Whether all of `keys` are kept."""
        return all(key in self for key in keys)

    def add(self, keys: Sequence[Any], examples: Sequence[Any]) -> None:
        """Keep as many of `examples` as there is room for."""
        for key, example in zip(keys, examples, strict=True):
            if self.size < KEPT_BYTES and key not in self:
                self[key] = example
                self.size += bytes_of(example) + _BYTES_AROUND_AN_EXAMPLE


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


def bytes_of(value: Any) -> int:
    """About how much memory an example or a batch takes."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, Image):
        return value.width * value.height * len(value.getbands())
    if isinstance(value, Mapping | list | tuple):
        return sum(map(bytes_of, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str | bytes | int | float):
        return sys.getsizeof(value)
    return sum(bytes_of(part) for part in reachable(value) if isinstance(part, Tensor | np.ndarray))


def progress(task: str, total: int | None = None) -> tqdm[Any]:
    """A bar for a pass over the examples, which shows only if the pass is slow."""
    # It is text in Jupyter too: a widget would be opened for each pass, shown or not.
    return tqdm(desc=task, total=total, unit=" examples", delay=2, leave=False)
