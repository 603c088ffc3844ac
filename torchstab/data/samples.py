"""Fixed sets of examples that losses are taken on: probes, blocks, the swapped examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch.utils.data import default_collate

from torchstab.data.fetching import bytes_of, fetch, reads_in_batches, safe_to_collate, tensors_of
from torchstab.data.training import TrainingData
from torchstab.data.unmixing import Unmixing
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.equality import are_equal
from torchstab.swaps import Key

CACHE_BYTES = 2**27
"""A sample keeps this much of its batches in memory, and reads the rest again each time."""
_CHECKED_ONE_IN = 64
_LARGE_BATCH = 2**20


class Sample:
    """The same examples, with the same augmentation, in the same batches, every time.

    Args:
        data: Gives the collate function and the batch size.
        dataset: What `keys` index.
        keys: The examples.
        batch_size: How many examples are in a batch. By default, as many as in training.
    """

    def __init__(
        self, data: TrainingData, dataset: Any, keys: Sequence[Key], batch_size: int | None = None
    ) -> None:
        self.data, self.dataset, self.keys = data, dataset, keys
        self.batch_size = 1 if data.items_are_batches else batch_size or data.batch_size
        self._store = data.store(dataset)
        self._state = self._store.state
        self._cache: dict[tuple[int, ...], Any] = {}
        self._cached_bytes = 0
        self._reading_draws = False

    def __len__(self) -> int:
        return len(self.keys)

    def is_augmented(self) -> bool:
        """Whether other random draws give other examples."""
        may_draw = self._reading_draws or reads_in_batches(self.dataset)
        if self.data.indexed_by_lists or not may_draw:
            return False
        versions = []
        for seed in (0, 1):
            with self._state.preserved(seed):
                versions.append([copy_batch(self.dataset[key]) for key in self.keys[:16]])
        return not are_equal(versions[0], versions[1])

    def batch(self, places: Sequence[int], unmixing: Unmixing | None = None) -> Any:
        """A fresh batch of the examples at `places` in this sample, collated under `unmixing`."""
        key = (unmixing is None, *places)
        if key not in self._cache:
            batch = self.read(places, places[0], unmixing)
            # Stacking large examples that are in memory anyway is as fast as copying their batch.
            is_cheap = self.data.collate is default_collate and bytes_of(batch) > _LARGE_BATCH
            is_cheap &= self._store.holds([self.keys[at] for at in places])
            if is_cheap or self._cached_bytes > CACHE_BYTES:
                return batch
            self._cache[key] = batch
            self._cached_bytes += bytes_of(batch)
        return copy_batch(self._cache[key])

    def read(self, places: Sequence[int], seed: int, unmixing: Unmixing | None = None) -> Any:
        """Build a batch. An example has the same draws in any batch; `seed` is for the rest."""
        data = self.data
        keys = [self.keys[place] for place in places]
        if data.collate is default_collate and (batch := tensors_of(self.dataset, keys)):
            return batch
        with self._state.preserved(seed):
            if self._are_kept(places, keys):
                items = [self._store.kept[key] for key in keys]
            elif data.indexed_by_lists:
                items = self.dataset[keys]
            elif reads_in_batches(self.dataset) and not data.items_are_batches:
                items = fetch(self.dataset, keys)
            else:
                found = self._read_each(dict(zip(places, keys, strict=True)), seed)
                items = [found[place] for place in places]
            items = items[0] if data.items_are_batches else items
            items = safe_to_collate(items, data.collate, places)
            with unmixing or nullcontext():
                return data.collate(items)

    def _are_kept(self, places: Sequence[int], keys: Sequence[Key]) -> bool:
        """Whether `keys` are kept. A few are read again, as a hook may have changed them."""
        kept = self._store.kept
        if not self._store.holds(keys):
            return False
        checked = {key for at, key in zip(places, keys, strict=True) if at % _CHECKED_ONE_IN == 0}
        checked = checked or set(keys[:1] if not self._cache else ())
        with self._state.preserved():
            if not all(are_equal(kept[key], self.dataset[key]) for key in checked):
                kept.clear()
        return bool(kept)

    def _read_each(self, keys: Mapping[int, Key], seed: int) -> dict[int, Any]:
        """The examples by their place, which seeds their draws. A repeated one is read once."""
        state = self._state
        if not self._reading_draws:  # Seeding costs more than reading a small example does.
            before = state.capture()
            items = {place: self.dataset[key] for place, key in keys.items()}
            if state.is_at(before):
                return items
            state.restore(before)
            self._reading_draws = True
        items = {}
        for place, key in keys.items():
            state.seed(place)
            items[place] = self.dataset[key]
        state.seed(seed)
        return items
