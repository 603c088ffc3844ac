"""Noticing a data set that mixes other examples into each one, as mixup, mosaics and triplets do.

A shadow then trains on parts of the examples that it leaves out, and no choice of rows prevents it.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from torchstab.data.fetching import DataState, tensors_of
from torchstab.data.training import TrainingData
from torchstab.isolation.walk import reachable

MIXING_CAVEAT = (
    "Reading one training example also reads others, as mixup, mosaics or triplets in __getitem__ "
    "do. Shadows therefore train on parts of the examples that they are scored on, and held-out "
    "figures may be too good. Mix examples in collate_fn or in the training step instead."
)

_READS = 16
_INDEXERS = ("at", "iat", "iloc", "loc")  # Of a pandas table.

_Place = tuple[dict[str, Any], str]
"""An object's attributes, and the name of one."""


def mixes_examples(data: TrainingData) -> bool:
    """Whether reading one example is seen to look up distant rows of one of the data set's tables.

    A table is any attribute that has as many entries as the data set, or as one inside it.
    """
    dataset, keys = data.dataset, data.spread(_READS)
    if data.is_stream or data.indexed_by_lists or tensors_of(dataset, keys[:1]) is not None:
        return False
    inner = (found for found in reachable(dataset) if isinstance(found, Dataset))
    lengths = {len(dataset), *map(_length, inner)} - {None}
    tables = [
        (attributes, name)
        for attributes in DataState(dataset).dictionaries
        for name, value in attributes.items()
        if not isinstance(value, str | bytes) and _length(value) in lengths
    ]
    # Code may do more with a table than look up rows. The other tables can still be watched.
    outcomes = [_looks_up_partners(dataset, keys, tables)]
    if outcomes == [None]:
        outcomes = [_looks_up_partners(dataset, keys, [table]) for table in tables]
    return any(outcomes)


def _looks_up_partners(dataset: Any, keys: Sequence[Any], tables: Sequence[_Place]) -> bool | None:
    """None if the data set cannot be read while `tables` are watched."""
    with DataState(dataset).preserved(seed=0), suppress(Exception):  # It puts the tables back.
        watched = [_Watched(attributes[name], []) for attributes, name in tables]
        for (attributes, name), table in zip(tables, watched, strict=True):
            attributes[name] = table
        for key in keys if tables else ():
            dataset[key]
            # Neighbours are another matter, which the gap between folds deals with.
            if any(table.take_span() > max(len(table) / 4, 8) for table in watched):
                return True
        return False
    return None


def _length(value: Any) -> int | None:
    with suppress(Exception):
        return len(value) if isinstance(value, Sized) and hasattr(value, "__getitem__") else None
    return None


class _Watched:
    """Stands in for a table, and notes which of its rows are looked up."""

    def __init__(self, table: Any, rows: list[int]) -> None:
        self._table, self._rows = table, rows

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Any:
        return iter(self._table)

    def __eq__(self, other: object) -> Any:
        return self._table == other

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._table, name)
        return _Watched(value, self._rows) if name in _INDEXERS else value

    def __getitem__(self, key: Any) -> Any:
        row = key[0] if isinstance(key, tuple) else key
        rows = np.ravel(row.cpu() if isinstance(row, Tensor) else row)
        if rows.dtype.kind in "iu":
            self._rows += [int(row) for row in rows if row >= 0]
        return self._table[key]

    def take_span(self) -> int:
        """How far apart the rows are that were looked up since the last call."""
        span = max(self._rows, default=0) - min(self._rows, default=0)
        self._rows.clear()
        return span
