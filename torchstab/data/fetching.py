"""Reading examples outside the loader's own order, without the dataset noticing."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate
from tqdm import tqdm

from torchstab.data.batches import is_plain_tensor
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.equality import are_equal
from torchstab.isolation.randomness import RandomState, RandomStreams
from torchstab.isolation.walk import reachable

KEPT_BYTES = 2**29

_BYTES_AROUND_AN_EXAMPLE = 1024
_LONGEST_RUN = 64


class DataState(RandomStreams):
    """All that reading an example can advance: random streams, counters and caches.

    Args:
        owners: The datasets and the collate function.

    Attributes:
        dictionaries: The attributes of each dataset and transform.
    """

    def __init__(self, *owners: object) -> None:
        super().__init__(*owners)
        # Not everything that they reach: rewinding a connection or a file would break it.
        self.dictionaries = [
            vars(found)
            for found in reachable(*owners)
            if (isinstance(found, Dataset) or callable(found) or any(found is o for o in owners))
            and not isinstance(found, FunctionType | MethodType)
            and type(getattr(found, "__dict__", None)) is dict
        ]
        values = (value for own in self.dictionaries for value in own.values())
        self._caches = [value for value in values if type(value) in (dict, list)]

    def capture(self) -> RandomState:
        """The random state, the attributes, and the lengths of the caches."""
        return [super().capture(), list(map(dict, self.dictionaries)), list(map(len, self._caches))]

    def restore(self, state: RandomState) -> None:
        """Go back to an earlier state from `capture`."""
        draws, dictionaries, lengths = state
        super().restore(draws)
        for attributes, before in zip(self.dictionaries, dictionaries, strict=True):
            attributes.update(before)
            if len(attributes) > len(before):
                for name in attributes.keys() - before.keys():
                    del attributes[name]
        for cache, length in zip(self._caches, lengths, strict=True):
            while len(cache) > length:
                cache.popitem() if isinstance(cache, dict) else cache.pop()

    def is_at(self, state: RandomState) -> bool:
        """Whether nothing has advanced since `capture` gave `state`."""
        return are_equal(self.capture(), state)


class ExampleStore:
    """What a run finds out about one data set, and keeps of it, so as not to read it again.

    Args:
        dataset: The data set.
        collate: Makes a batch of its examples.
        trial_keys: A few of its keys, on which to try how it reads.

    Attributes:
        kept: By key, examples that were read before training, up to `KEPT_BYTES` of them.
    """

    def __init__(self, dataset: Any, collate: object, trial_keys: Sequence[Any]) -> None:
        self._dataset, self._collate, self._trial_keys = dataset, collate, trial_keys
        self.kept: dict[Any, Any] = {}
        self._bytes = 0

    @cached_property
    def state(self) -> DataState:
        """All that reading and collating its examples can advance."""
        return DataState(self._dataset, self._collate)

    @cached_property
    def reads_rows_alone(self) -> bool:
        """Whether the examples that are read together are as they would be if read one by one.

        A `__getitems__` may pad, mix or collate them instead.
        """
        dataset, keys = self._dataset, self._trial_keys
        if not reads_in_batches(dataset):
            return True
        state = DataState(dataset)
        with suppress(Exception):  # It may need a worker's set-up.
            with state.preserved(seed=0):
                together = fetch(dataset, keys)
            with state.preserved(seed=0):
                return are_equal(together, [dataset[key] for key in keys])
        return False

    def holds(self, keys: Sequence[Any]) -> bool:
        """Whether all of `keys` are kept."""
        return all(key in self.kept for key in keys)

    def keep(self, keys: Sequence[Any], examples: Sequence[Any]) -> None:
        """Keep as many of `examples` as there is room for."""
        for key, example in zip(keys, examples, strict=True):
            if self._bytes < KEPT_BYTES and key not in self.kept:
                self.kept[key] = example
                self._bytes += bytes_of(example) + _BYTES_AROUND_AN_EXAMPLE


def read_alike(
    dataset: Any, keys: Sequence[Any], store: ExampleStore | None = None
) -> Iterator[Any]:
    """Yield the examples at `keys`, each read with the same random draws.

    Those that `store` keeps are not read again, and it is given those that took no draw.
    """
    state, kept = DataState(dataset), store.kept if store else {}
    with state.preserved(seed=0):
        before = state.capture()
        start, length = 0, 1
        while run := keys[start : start + length]:
            examples = [kept[key] if key in kept else dataset[key] for key in run]
            after = state.capture()
            if has_moved := not are_equal(after, before):
                state.restore(before)
            if not has_moved or length == 1:
                if store and are_equal(after[0], before[0]):  # A counter or a cache is no draw.
                    store.keep(run, examples)
                yield from examples
                start += length
            # Most data sets draw nothing, so read ever longer runs while that holds.
            length = 1 if has_moved else min(2 * length, _LONGEST_RUN)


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


def tensors_of(dataset: Any, keys: Sequence[Any]) -> list[Tensor] | None:
    """The examples at `keys`, stacked field by field, if `dataset` is no more than its tensors.

    That is a shortcut for a TensorDataset, whose batches need no reading or collating.
    """
    if type(dataset) is Subset and tensors_of(dataset.dataset, [0]):
        return tensors_of(dataset.dataset, [int(dataset.indices[key]) for key in keys])
    if type(dataset) is not TensorDataset:
        return None
    if not all(is_plain_tensor(own) and own.is_contiguous() for own in dataset.tensors):
        return None
    rows = np.asarray(keys)
    if rows.dtype.kind != "i" or rows.ndim != 1 or rows.min() < 0:
        return None
    index = torch.from_numpy(rows)
    return [own.index_select(0, index) if own.is_cpu else own[index] for own in dataset.tensors]


def safe_to_collate(items: Any, collate: object, rows: Sequence[int]) -> Any:
    """`items`, or copies if `collate` may change them or hand them on. `rows` show any repeats."""
    if collate is default_collate:
        return items
    is_repeated = isinstance(items, list) and len(set(rows)) < len(rows)
    return list(map(copy_batch, items)) if is_repeated else copy_batch(items)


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
