"""Building each shadow's version of a batch, where the batch is built: inside the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate, get_worker_info

from torchstab.data.batches import has_rows, take_rows
from torchstab.data.edits import Demand, Edit, Selection, trial_selections
from torchstab.data.fetching import DataState, fetch, reads_in_batches
from torchstab.data.reloads import edits_for
from torchstab.data.streams import in_place_of
from torchstab.data.tensor_datasets import tensors_of
from torchstab.data.training import TrainingData
from torchstab.errors import describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import DataChange, Swap

_Name = tuple[int, bool]
"""A shadow's position, and whether this is the filled version of its batch."""
_Selections = dict[_Name, Selection]


class Variant(NamedTuple):
    """One shadow's version of a batch.

    Attributes:
        hits: How many examples of the model's batch it lacks.
        batch: None if it is no more than the `rows` of each tensor of the model's batch.
        fault: Why it could not be built, if so.
        rows: Where its examples were in the model's batch, before the collate function padded or
            mixed them. None if it holds others, or was read on its own.
        share: Its number of examples, as a share of the model's.
        filled: The version of the model's size, while it is not known which the step needs.
    """

    hits: int
    batch: Any = None
    fault: str | None = None
    rows: Sequence[int] | None = None
    share: float = 1.0
    filled: Variant | None = None

    def of(self, batch: Any) -> Any:
        """The shadow's batch, given the model's."""
        return take_rows(batch, self.rows) if self.batch is None and self.rows else self.batch


class Bundle(NamedTuple):
    """The user's batch, and the variants by the position of their shadow.

    Named tuples pass through the loader's pinning, which then reaches every batch inside.
    """

    batch: Any
    variants: dict[int, Variant]


@dataclass(eq=False)
class _Builder:
    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    edits: Sequence[Edit]
    demand: Demand

    def __post_init__(self) -> None:
        self._state: tuple[Any, DataState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}

    @property
    def state(self) -> DataState:
        # A worker_init_fn may have given the worker's dataset a generator of its own.
        worker = get_worker_info()
        if self._state is None or self._state[0] is not worker:
            sources = [edit.source for edit in self.edits]
            self._state = (worker, DataState(self.dataset, self.collate, *sources))
        return self._state[1]

    def _select(self, keys: Sequence[Any]) -> _Selections:
        keeps_size = self.demand.keeps_size
        selections = {}
        for position, edit in enumerate(self.edits):
            if (own := edit.select(keys, self.demand.least_rows)) is None:
                continue
            is_short = not own.others
            selections[position, False] = own.filled(len(keys)) if is_short and keeps_size else own
            if is_short and keeps_size is None:
                selections[position, True] = own.filled(len(keys))
        if keeps_size is None:
            selections |= {(at, False): own for at, own in trial_selections(len(keys)).items()}
        return selections

    def _bundle(self, selections: _Selections, items: Any, read: Mapping[_Name, Any]) -> Bundle:
        """Collate the model's `items`, and each selection: what was `read` for it, or its rows."""
        # `default_collate` only stacks, so a shadow's batch is some rows of the model's.
        only_stacks = self.is_batched and self.collate is default_collate
        batch = self._collate(items) if only_stacks else None
        is_sliced = only_stacks and len(read) < len(selections) and has_rows(batch, len(items))

        def build(name: _Name, selection: Selection) -> Variant:
            rows = None if name in read else selection.rows
            if is_sliced and name not in read:
                return Variant(selection.hits, rows=rows, share=selection.share)
            own = read[name] if name in read else [items[row] for row in selection.rows]
            own = self._attempt(self._collate_copy, own, selection)
            if isinstance(own, _Failed):
                return Variant(selection.hits, fault=own.cause)
            return Variant(selection.hits, own, rows=rows, share=selection.share)

        variants = _by_position({name: build(name, own) for name, own in selections.items()})
        return Bundle(batch if only_stacks else self._collate(items), variants)

    def _collate(self, items: Any) -> Any:
        return self.collate(items if self.is_batched else items[0])

    def _collate_copy(self, items: Any, selection: Selection) -> Any:
        if isinstance(items, _Failed):
            return items
        if selection.seed is not None and isinstance(items, list):
            with suppress(Exception):
                return self._collate(copy_batch(items))
            # The sampler puts examples of one shape together, and those drawn have others.
            kept = (item for place, item in enumerate(items) if place not in selection.others)
            return self._collate([copy_batch(one) for one in [next(kept, items[0])] * len(items)])
        if self.collate is default_collate:
            return self._collate(items)
        # Other collate functions may pad or mix their items in place, and a row may be repeated.
        is_repeated = len(set(selection.rows)) < len(selection.rows) and isinstance(items, list)
        return self._collate(list(map(copy_batch, items)) if is_repeated else copy_batch(items))

    def _attempt(self, function: Callable[..., Any], *arguments: Any, seed: Any = None) -> Any:
        """What `function` returns, or `_Failed`. The data's state is left as it was."""
        with self.state.preserved(seed):
            try:
                return function(*arguments)
            except Exception as error:  # A shadow's bad example must not end the user's run.
                return _Failed(describe(error))


@dataclass
class _Failed:
    cause: str


def _substituted(items: Any, others: Mapping[int, Any] | _Failed) -> list[Any] | _Failed:
    if isinstance(others, _Failed):
        return others
    if not isinstance(items, list):
        return _Failed("__getitems__ must return a list for a Swap with a source")
    failures = (other for other in others.values() if isinstance(other, _Failed))
    return next(failures, None) or [others.get(place, item) for place, item in enumerate(items)]


def _read_others(dataset: Any, selection: Selection) -> dict[int, Any]:
    source = dataset if selection.source is None else selection.source
    return {place: source[key] for place, key in selection.others.items()}


@dataclass(eq=False)
class SwappingDataset(_Builder):
    """Stands in for a map-style dataset and its collate function, and returns `Bundle`s."""

    reads_rows_alone: bool
    """Whether a shadow can take examples that were read for the model along with others."""

    @staticmethod
    def of(
        loader: Any, changes: Sequence[DataChange], data: TrainingData, demand: Demand
    ) -> SwappingDataset:
        """The stand-in for the data set of `loader`, which may have been reloaded since `data`."""
        dataset, is_batched = loader.dataset, loader.batch_sampler is not None
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        cls = _StatefulSwappingDataset if has_state else SwappingDataset
        edits = edits_for(dataset, changes, data)
        is_alone = not all(isinstance(one, Swap) for one in changes) and data.reads_rows_alone(
            dataset
        )
        return cls(dataset, loader.collate_fn, is_batched, edits, demand, is_alone)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Bundle:
        keys = [index if type(index) is int else _as_python(index) for index in indices]
        selections = self._select(keys)
        if self.collate is default_collate and (bundle := self._index_tensors(keys, selections)):
            return bundle
        if reads_in_batches(self.dataset):
            return self._read_at_once(indices, selections, partial(fetch, self.dataset))
        return self._read_one_by_one(indices, selections)

    def __getitem__(self, index: Any) -> Bundle:
        if isinstance(_as_python(index), list):  # `batch_size=None`, with a sampler of batches.
            selections = self._select([_as_python(one) for one in index])
            return self._read_at_once(index, selections, lambda keys: (self.dataset[keys],))
        return self._read_one_by_one([index], self._select([_as_python(index)]))

    def _index_tensors(self, keys: list[Any], selections: _Selections) -> Bundle | None:
        """A TensorDataset's batches are rows of its tensors, so nothing is read or collated."""
        if any(own.source is not None for own in selections.values()):
            return None
        if (batch := tensors_of(self.dataset, keys)) is None:
            return None
        variants = {
            name: Variant(own.hits, tensors_of(self.dataset, _keys_of(own, keys)))
            if own.others
            else Variant(own.hits, rows=own.rows, share=own.share)
            for name, own in selections.items()
        }
        return Bundle(batch, _by_position(variants))

    def _read_one_by_one(self, indices: Sequence[Any], selections: _Selections) -> Bundle:
        others = {
            name: self._attempt(_read_others, self.dataset, own, seed=own.seed)
            for name, own in selections.items()
            if own.seed is not None
        }
        swaps = {name: own for name, own in selections.items() if own.others and own.seed is None}
        items = []
        for place, index in enumerate(indices):
            # A replacement gets the draws that the example in its place gets.
            for name, own in swaps.items():
                if place in own.others:
                    source = self.dataset if own.source is None else own.source
                    other = self._attempt(source.__getitem__, own.others[place])
                    others.setdefault(name, {})[place] = other
            items.append(self.dataset[index])
        read = {name: _substituted(items, own) for name, own in others.items()}
        return self._bundle(selections, items, read)

    def _read_at_once(self, indices: Any, selections: _Selections, read: Any) -> Bundle:
        def read_own(own: Selection) -> Any:
            if own.source is None:
                return read(_keys_of(own, [_as_python(index) for index in indices]))
            others = self._attempt(_read_others, self.dataset, own)
            return _substituted(read(indices), others)

        own_reads = {
            name: self._attempt(read_own, own, seed=own.seed)
            for name, own in selections.items()
            if own.others or not self.reads_rows_alone
        }
        return self._bundle(selections, read(indices), own_reads)


class _StatefulSwappingDataset(SwappingDataset):
    """torchdata saves and restores a data set that has these two methods."""

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


class SwappingCollate(_Builder):
    """Stands in for a stream's collate function, and returns `Bundle`s."""

    def __init__(
        self,
        collate: Any,
        is_batched: bool,
        changes: Sequence[DataChange],
        data: TrainingData,
        demand: Demand,
    ) -> None:
        assert data.key_of is not None
        edits = edits_for(data.dataset, changes, data)
        super().__init__(data.dataset, collate, is_batched, edits, demand)
        self._key_of, self._rows, self._known = data.key_of, data.rows, data.examples
        swaps = [change for change in changes if isinstance(change, Swap)]
        if len(swaps) == len(changes):  # Spawned workers get a copy, so keep it small.
            needed = (key for swap in swaps if swap.source is None for key in swap.replacements)
            self._known = {key: data.examples[key] for key in needed}

    def __call__(self, given: Any) -> Bundle:
        items = given if self.is_batched else [given]
        if self._rows is not None:
            items = _RowsOfBatch(self._rows.of(given))
            items.batch = given
        keys = list(map(self._key_of, items))

        def read_own(own: Selection) -> Any:
            others = _read_others(self._known, own)
            # A null swap keeps this reading of the example, whose draws may differ from the first.
            new = [at for at in others if own.source is not None or own.others[at] != keys[at]]
            return _substituted(items, {at: in_place_of(items[at], others[at]) for at in new})

        selections = self._select(keys)
        read = {
            name: self._attempt(read_own, own) for name, own in selections.items() if own.others
        }
        return self._bundle(selections, items, read)

    def _collate(self, items: Any) -> Any:
        if self._rows is None:
            return super()._collate(items)
        return self.collate(items.batch if isinstance(items, _RowsOfBatch) else self._rows(items))


class _RowsOfBatch(list[Any]):
    """The rows of a batch that the stream made itself, which the model must get as it is."""

    batch: Any


def _by_position(variants: Mapping[_Name, Variant]) -> dict[int, Variant]:
    return {
        position: variant._replace(filled=variants.get((position, True)))
        for (position, is_filled), variant in variants.items()
        if not is_filled
    }


def _keys_of(selection: Selection, keys: Sequence[Any]) -> list[Any]:
    return [selection.others.get(place, keys[row]) for place, row in enumerate(selection.rows)]


def _as_python(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
