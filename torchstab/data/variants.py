"""Building each shadow's version of a batch, where the batch is built: inside the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import default_collate, get_worker_info

from torchstab.data.fetching import DataState, fetch, reads_in_batches
from torchstab.data.reloads import Replacing
from torchstab.data.rows import Rows
from torchstab.data.stacking import StackedExamples, tensors_of
from torchstab.data.streams import KeyOf, in_place_of
from torchstab.data.training import TrainingData
from torchstab.errors import describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import Key, Swap

_Hits = dict[int, list[int]]
"""For each swap that touches a batch, by its position, the places in the batch that it touches."""


class Variant(NamedTuple):
    """One shadow's version of a batch, or why it could not be built."""

    hits: int
    batch: Any = None
    fault: str | None = None


class Bundle(NamedTuple):
    """The user's batch, and the variants by the position of their swap.

    Named tuples pass through the loader's pinning, which then reaches every batch inside.
    """

    batch: Any
    variants: dict[int, Variant]


@dataclass(eq=False)
class _Builder:
    dataset: Any
    collate: Callable[[Any], Any]
    swaps: Sequence[Replacing]
    batched: bool

    def __post_init__(self) -> None:
        self._state: tuple[Any, DataState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}

    @property
    def state(self) -> DataState:
        # A worker_init_fn may have given the worker's dataset a generator of its own.
        worker = get_worker_info()
        if self._state is None or self._state[0] is not worker:
            sources = [swap.source for swap in self.swaps]
            self._state = (worker, DataState(self.dataset, self.collate, *sources))
        return self._state[1]

    def _hits(self, keys: Sequence[Key]) -> _Hits:
        return {
            position: [place for place, key in enumerate(keys) if key in pairs]
            for position, (pairs, _) in enumerate(self.swaps)
            if not pairs.keys().isdisjoint(keys)
        }

    def _variants(
        self, hits: _Hits, swapped: Callable[[int], Any], collate: Any
    ) -> dict[int, Variant]:
        variants = {}
        before = self.state.capture() if hits else None
        for position, places in hits.items():
            assert before is not None
            try:
                own = swapped(position)
                # Other collate functions may pad or mix their items in place.
                own = own if collate is default_collate else copy_batch(own)
                variants[position] = Variant(len(places), collate(own))
            except Exception as error:  # A bad replacement must not end the user's run.
                variants[position] = Variant(len(places), fault=describe(error))
            self.state.restore(before)
        return variants

    def _bundle(self, items: Any, hits: _Hits, swapped: Callable[[int], Any]) -> Bundle:
        collate = self.collate if self.batched else lambda items: self.collate(items[0])
        variants = self._variants(hits, swapped, collate)
        return Bundle(collate(items), variants)

    def _attempt(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Read from the current state and leave it as it was."""
        with self.state.preserved():
            return _tried(read, *arguments)


@dataclass
class _Failed:
    error: Exception


def _tried(read: Callable[..., Any], *arguments: Any) -> Any:
    """What `read` returns. An error is kept, and raised when the variant is put together."""
    try:
        return read(*arguments)
    except Exception as error:
        return _Failed(error)


def _unwrap(value: Any) -> Any:
    if isinstance(value, _Failed):
        raise value.error
    return value


def _substitute(items: Any, replacements: Mapping[int, Any]) -> list[Any]:
    if not isinstance(items, list):
        raise TypeError("__getitems__ must return a list for a Swap with a source")
    swapped = list(items)
    for place, replacement in replacements.items():
        swapped[place] = _unwrap(replacement)
    return swapped


def swapping_dataset(dataset: Any, *arguments: Any) -> SwappingDataset:
    """The stand-in for `dataset`. The `arguments` are those of `SwappingDataset`."""
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return (_StatefulSwappingDataset if has_state else SwappingDataset)(dataset, *arguments)


class SwappingDataset(_Builder):
    """Stands in for a map-style dataset and its collate function, and returns `Bundle`s."""

    _reading_draws: bool | None = None
    """Whether reading was ever seen to draw or to change something. None before the first try."""
    _stacks = True

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Bundle:
        keys = [index if type(index) is int else _plain(index) for index in indices]
        hits = self._hits(keys)
        if self.collate is default_collate and (bundle := self._index_tensors(keys, hits)):
            return bundle
        if not hits:
            return Bundle(self.collate(fetch(self.dataset, indices)), {})
        if reads_in_batches(self.dataset):
            return self._read_at_once(indices, hits, fetch)
        return self._read_one_by_one(indices, hits)

    def __getitem__(self, index: Any) -> Bundle:
        if isinstance(_plain(index), list):  # `batch_size=None`, with a sampler of batches.
            hits = self._hits([_plain(one) for one in index])
            return self._read_at_once(index, hits, lambda dataset, keys: [dataset[keys]])
        return self._read_one_by_one([index], self._hits([_plain(index)]))

    def _index_tensors(self, keys: list[Any], hits: _Hits) -> Bundle | None:
        """A TensorDataset's batches are rows of its tensors, so nothing is read or collated."""
        if any(self.swaps[position].source is not None for position in hits):
            return None
        if (batch := tensors_of(self.dataset, keys)) is None:
            return None
        variants = {}
        for position, places in hits.items():
            swapped = list(map(self.swaps[position].pairs.get, keys, keys))
            variants[position] = Variant(len(places), tensors_of(self.dataset, swapped))
        return Bundle(batch, variants)

    def _replacement(self, position: int, index: Any) -> Any:
        pairs, source = self.swaps[position]
        return (self.dataset if source is None else source)[pairs[_plain(index)]]

    def _read_one_by_one(self, indices: Sequence[Any], hits: _Hits) -> Bundle:
        """Each replacement gets the draws that the example in its place gets."""
        items, replacements = self._read_freely(indices, hits) or self._read_in_step(indices, hits)
        if self.collate is default_collate and self.batched and self._stacks and len(hits) > 1:
            with suppress(Exception):  # Collating one by one then shows whose fault it was.
                if bundle := _collated_once(items, replacements):
                    return bundle
            self._stacks = False
        return self._bundle(items, hits, lambda at: _substitute(items, replacements[at]))

    def _read_freely(self, indices: Sequence[Any], hits: _Hits) -> Any:
        """Read with no care for the state. None, with the state put back, if that moved it."""
        if self._reading_draws is not False:
            return None
        before = self.state.capture()
        items = [self.dataset[index] for index in indices]
        replacements = {
            position: {at: _tried(self._replacement, position, indices[at]) for at in places}
            for position, places in hits.items()
        }
        if self.state.is_at(before):
            return items, replacements
        self.state.restore(before)
        self._reading_draws = True
        return None

    def _read_in_step(self, indices: Sequence[Any], hits: _Hits) -> Any:
        before = self.state.capture() if self._reading_draws is None else None
        items = []
        replacements: dict[int, dict[int, Any]] = {position: {} for position in hits}
        for place, index in enumerate(indices):
            for position, own in replacements.items():
                if _plain(index) in self.swaps[position].pairs:
                    own[place] = self._attempt(self._replacement, position, index)
            items.append(self.dataset[index])
        if before is not None:
            self._reading_draws = not self.state.is_at(before)
        return items, replacements

    def _read_at_once(self, indices: Any, hits: _Hits, read: Callable[[Any, Any], Any]) -> Bundle:
        def read_swapped(position: int) -> Any:
            pairs, source = self.swaps[position]
            if source is None:
                return read(self.dataset, [pairs.get(key, key) for key in map(_plain, indices)])
            places = hits[position]
            fresh = {at: self._attempt(self._replacement, position, indices[at]) for at in places}
            return _substitute(read(self.dataset, indices), fresh)

        swapped = {position: self._attempt(read_swapped, position) for position in hits}
        return self._bundle(read(self.dataset, indices), hits, lambda at: _unwrap(swapped[at]))


def _collated_once(
    items: list[Any], replacements: Mapping[int, Mapping[int, Any]]
) -> Bundle | None:
    """Stack a batch's examples with all their replacements, and take each batch's rows of that."""
    pool = StackedExamples.of(
        [*items, *(new for own in replacements.values() for new in own.values())]
    )
    if pool is None:
        return None
    variants, fresh = {}, count(len(items))
    for position, own in replacements.items():
        rows = [next(fresh) if place in own else place for place in range(len(items))]
        variants[position] = Variant(len(own), pool.batch(rows))
    return Bundle(pool.batch(range(len(items))), variants)


class _StatefulSwappingDataset(SwappingDataset):
    """torchdata saves and restores a data set that has these two methods."""

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


@dataclass(eq=False)
class SwappingCollate(_Builder):
    """Stands in for a stream's collate function, and returns `Bundle`s."""

    key_of: KeyOf
    known: Mapping[Key, Any]
    rows: Rows | None

    @classmethod
    def of(
        cls, data: TrainingData, swaps: Sequence[Swap], collate: Any, batched: bool
    ) -> SwappingCollate:
        """The stand-in for `collate`, with the examples of `data` that `swaps` put in."""
        assert data.key_of is not None
        own = [swap for swap in swaps if swap.source is None]
        known = {key: data.examples[key] for swap in own for key in swap.replacements}
        replacing = [Replacing(swap.pairs, swap.source) for swap in swaps]
        return cls(data.dataset, collate, replacing, batched, data.key_of, known, data.rows)

    def __call__(self, data: Any) -> Bundle:
        items = self.rows.of(data) if self.rows else data if self.batched else [data]
        keys = list(map(self.key_of, items))
        hits = self._hits(keys)

        def swapped(position: int) -> list[Any]:
            pairs, source = self.swaps[position]
            olds = {place: keys[place] for place in hits[position]}
            if source is None:
                new = {at: self.known[pairs[old]] for at, old in olds.items() if pairs[old] != old}
            else:
                new = {
                    at: self._attempt(source.__getitem__, pairs[old]) for at, old in olds.items()
                }
            return _substitute(items, {at: in_place_of(items[at], _unwrap(new[at])) for at in new})

        if (rows := self.rows) is None:
            return self._bundle(items, hits, swapped)
        variants = self._variants(hits, swapped, lambda own: self.collate(rows(own)))
        return Bundle(self.collate(data), variants)


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
