"""Building each shadow's version of a batch, where the batch is built: inside the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import default_collate, get_worker_info

from torchstab.data.fetching import DataState, fetch, reads_in_batches
from torchstab.data.streams import ExampleKey, key_of
from torchstab.errors import describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import Key, Swap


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


@dataclass
class _Builder:
    dataset: Any
    collate: Callable[[Any], Any]
    swaps: Sequence[Swap]
    batched: bool

    def __post_init__(self) -> None:
        self._swaps_of: dict[Key, list[int]] = {}
        for position, swap in enumerate(self.swaps):
            for key in swap.indices:
                self._swaps_of.setdefault(key, []).append(position)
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

    def _hits(self, keys: Sequence[Key]) -> dict[int, list[int]]:
        """For each swap that touches `keys`, the places in the batch that it touches."""
        hits: dict[int, list[int]] = {}
        for place, key in enumerate(keys):
            for position in self._swaps_of.get(key, ()):
                hits.setdefault(position, []).append(place)
        return hits

    def _bundle(
        self, items: Any, hits: Mapping[int, list[int]], swapped: Callable[[int], Any]
    ) -> Bundle:
        variants = {}
        before = self.state.capture() if hits else None
        for position, places in hits.items():
            assert before is not None
            try:
                own = swapped(position)
                # Other collate functions may pad or mix their items in place.
                own = own if self.collate is default_collate else copy_batch(own)
                variants[position] = Variant(len(places), self._collate(own))
            except Exception as error:  # A bad replacement must not end the user's run.
                variants[position] = Variant(len(places), fault=describe(error))
            self.state.restore(before)
        return Bundle(self._collate(items), variants)

    def _collate(self, items: Any) -> Any:
        return self.collate(items if self.batched else items[0])

    def _attempt(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Read from the current state and leave it as it was. An error is kept for `_bundle`."""
        with self.state.preserved():
            try:
                return read(*arguments)
            except Exception as error:
                return _Failed(error)


@dataclass
class _Failed:
    error: Exception


def _unwrap(value: Any) -> Any:
    if isinstance(value, _Failed):
        raise value.error
    return value


def _substitute(items: Any, replacements: Mapping[int, Any]) -> list[Any]:
    if not isinstance(items, list):
        raise TypeError("__getitems__ must return a list for a Swap with a source")
    return [_unwrap(replacements.get(place, item)) for place, item in enumerate(items)]


class SwappingDataset(_Builder):
    """Stands in for a map-style dataset and its collate function, and returns `Bundle`s."""

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Bundle:
        keys = [_plain(index) for index in indices]
        hits = self._hits(keys)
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

    def _replacement(self, position: int, index: Any) -> Any:
        swap = self.swaps[position]
        source = self.dataset if swap.source is None else swap.source
        return source[swap.pairs[_plain(index)]]

    def _read_one_by_one(self, indices: Sequence[Any], hits: dict[int, list[int]]) -> Bundle:
        """Each replacement gets the draws that the example in its place gets."""
        items = []
        replacements: dict[int, dict[int, Any]] = {position: {} for position in hits}
        for place, index in enumerate(indices):
            for position in self._swaps_of.get(_plain(index), ()):
                replacements[position][place] = self._attempt(self._replacement, position, index)
            items.append(self.dataset[index])
        return self._bundle(items, hits, lambda at: _substitute(items, replacements[at]))

    def _read_at_once(
        self, indices: Any, hits: dict[int, list[int]], read: Callable[[Any, Any], Any]
    ) -> Bundle:
        def read_swapped(position: int) -> Any:
            swap = self.swaps[position]
            if swap.source is None:
                return read(self.dataset, [swap.pairs.get(k, k) for k in map(_plain, indices)])
            places = hits[position]
            fresh = {at: self._attempt(self._replacement, position, indices[at]) for at in places}
            return _substitute(read(self.dataset, indices), fresh)

        swapped = {position: self._attempt(read_swapped, position) for position in hits}
        return self._bundle(read(self.dataset, indices), hits, lambda at: _unwrap(swapped[at]))


@dataclass
class SwappingCollate(_Builder):
    """Stands in for a stream's collate function, and returns `Bundle`s."""

    example_key: ExampleKey
    known: Mapping[Key, Any]

    def __call__(self, data: Any) -> Bundle:
        items = data if self.batched else [data]
        keys = [key_of(self.example_key, item) for item in items]
        hits = self._hits(keys)

        def swapped(position: int) -> list[Any]:
            swap = self.swaps[position]
            source = self.known if swap.source is None else swap.source
            places = [
                place
                for place in hits[position]
                if swap.source is not None or swap.pairs[keys[place]] != keys[place]
            ]
            read = source.__getitem__
            return _substitute(items, {p: self._attempt(read, swap.pairs[keys[p]]) for p in places})

        return self._bundle(items, hits, swapped)


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
