"""Building each shadow's version of a batch, where the batch is built: inside the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate, get_worker_info

from torchstab.data.batches import has_rows, take_rows
from torchstab.data.edits import Demand, Selection, trial_selections
from torchstab.data.fetching import DataState, fetch, reads_in_batches, safe_to_collate, tensors_of
from torchstab.data.reloads import edits_for
from torchstab.data.streams import batch_of, in_place_of, rows_of
from torchstab.data.training import TrainingData
from torchstab.errors import describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import DataChange, Swap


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


@dataclass(kw_only=True)
class _Draft(Selection):
    """A selection on its way to becoming a `Variant`.

    Attributes:
        position: Of its shadow.
        items: What was read for it alone, if it does not take its rows of the model's items.
        examples: By place, what was read for its `others`.
        batch: What was collated for it, if anything.
        fault: The first error in reading or collating for it.
    """

    position: int
    items: Any = None
    examples: dict[int, Any] = field(default_factory=dict)
    batch: Any = None
    fault: str | None = None

    @property
    def is_models_rows(self) -> bool:
        """Whether it holds nothing but some of the items that were read for the model."""
        return self.items is None and not self.others

    def keys(self, models: Sequence[Any]) -> list[Any]:
        """The keys of its examples, given those of the model's."""
        return [self.others.get(place, models[row]) for place, row in enumerate(self.rows)]

    def read_others(self, dataset: Any, places: Iterable[int]) -> None:
        """Read those of `others` that go in `places`, from `dataset` unless it has a source."""
        source = dataset if self.source is None else self.source
        self.examples |= {place: source[self.others[place]] for place in places}


class _Builder:
    """Builds `Bundle`s in the place of the batches of `loader`. Subclasses read the examples.

    The loader's data set may have been reloaded since `changes` were planned on `data`.
    """

    def __init__(
        self, loader: Any, changes: Sequence[DataChange], data: TrainingData, demand: Demand
    ) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.is_batched = loader.batch_sampler is not None
        self.edits, self.demand = edits_for(self.dataset, changes, data), demand
        self._state: tuple[Any, DataState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}

    def _drafts(self, keys: Sequence[Any]) -> list[_Draft]:
        """For the batch of `keys`. Of a shadow that needs both, the filled one comes first."""
        keeps_size = self.demand.keeps_size
        selections = list(trial_selections(len(keys)).items()) if keeps_size is None else []
        for position, edit in enumerate(self.edits):
            if (own := edit.select(keys, self.demand.least_rows)) is None:
                continue
            if not own.others and keeps_size is not False:
                selections.append((position, own.filled(len(keys))))
            if own.others or not keeps_size:
                selections.append((position, own))
        return [_Draft(**vars(own), position=position) for position, own in selections]

    @contextmanager
    def _attempt(self, draft: _Draft, seed: int | None = None) -> Iterator[None]:
        """Note what the body raises as `draft`'s fault, and leave the data's state as it was."""
        # A worker_init_fn may have given the worker's dataset a generator of its own.
        worker = get_worker_info()
        if self._state is None or self._state[0] is not worker:
            sources = [edit.source for edit in self.edits]
            self._state = (worker, DataState(self.dataset, self.collate, *sources))
        with self._state[1].preserved(seed):
            try:
                yield
            except Exception as error:  # A shadow's bad example must not end the user's run.
                draft.fault = draft.fault or describe(error)

    def _bundle(self, drafts: Sequence[_Draft], items: Any, collate: Callable[[], Any]) -> Bundle:
        """Collate the drafts. The model's batch holds `items`, and `collate` makes it."""
        # `default_collate` only stacks, so a shadow's batch is some rows of the model's.
        only_stacks = self.is_batched and self.collate is default_collate
        batch = collate() if only_stacks else None
        can_slice = only_stacks and any(draft.is_models_rows for draft in drafts)
        can_slice = can_slice and has_rows(batch, len(items))
        for draft in drafts:
            if draft.fault is None and not (can_slice and draft.is_models_rows):
                with self._attempt(draft):
                    draft.batch = self._collate_draft(draft, items)
        return Bundle(batch if only_stacks else collate(), _variants(drafts))

    def _collate(self, items: Any) -> Any:
        return self.collate(items if self.is_batched else items[0])

    def _collate_draft(self, draft: _Draft, models: Any) -> Any:
        items = [models[row] for row in draft.rows] if draft.items is None else draft.items
        if draft.examples:
            if not isinstance(items, list):
                raise TypeError("__getitems__ must return a list for a Swap with a source")
            items = [draft.examples.get(place, item) for place, item in enumerate(items)]
        if draft.seed is None or not isinstance(items, list):
            return self._collate(safe_to_collate(items, self.collate, draft.rows))
        with suppress(Exception):
            return self._collate(copy_batch(items))
        # The sampler puts examples of one shape together, and those drawn have others.
        kept = (item for place, item in enumerate(items) if place not in draft.others)
        return self._collate([copy_batch(one) for one in [next(kept, items[0])] * len(items)])


class SwappingDataset(_Builder):
    """Stands in for a map-style dataset and its collate function."""

    def __init__(
        self, loader: Any, changes: Sequence[DataChange], data: TrainingData, demand: Demand
    ) -> None:
        super().__init__(loader, changes, data, demand)
        for name in ("state_dict", "load_state_dict"):  # torchdata looks for these two methods.
            if hasattr(self.dataset, name):
                setattr(self, name, partial(_call_method, self.dataset, name))
        # Whether a shadow can take examples that a `__getitems__` read for the model.
        self._shares_reads = (
            not all(isinstance(change, Swap) for change in changes)
            and reads_in_batches(self.dataset)
            and data.reads_rows_alone(self.dataset)
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Bundle:
        keys = [index if type(index) is int else _as_python(index) for index in indices]
        drafts = self._drafts(keys)
        if self.collate is default_collate and (bundle := self._index_tensors(keys, drafts)):
            return bundle
        if reads_in_batches(self.dataset):
            read = partial(fetch, self.dataset)
            return self._read_at_once(indices, drafts, read, self._shares_reads)
        return self._read_one_by_one(indices, drafts)

    def __getitem__(self, index: Any) -> Bundle:
        if isinstance(_as_python(index), list):  # `batch_size=None`, with a sampler of batches.
            drafts = self._drafts([_as_python(one) for one in index])
            return self._read_at_once(index, drafts, lambda keys: (self.dataset[keys],), False)
        return self._read_one_by_one([index], self._drafts([_as_python(index)]))

    def _index_tensors(self, keys: list[Any], drafts: list[_Draft]) -> Bundle | None:
        """A TensorDataset's batches are rows of its tensors, so nothing is read or collated."""
        has_source = any(draft.source is not None for draft in drafts)
        if has_source or (batch := tensors_of(self.dataset, keys)) is None:
            return None
        for draft in drafts:
            draft.batch = tensors_of(self.dataset, draft.keys(keys)) if draft.others else None
        return Bundle(batch, _variants(drafts))

    def _read_one_by_one(self, indices: Sequence[Any], drafts: list[_Draft]) -> Bundle:
        for draft in drafts:
            if draft.seed is not None:
                with self._attempt(draft, draft.seed):
                    draft.read_others(self.dataset, draft.others)
        swaps = [draft for draft in drafts if draft.others and draft.seed is None]
        items = []
        for place, index in enumerate(indices):
            # A replacement gets the draws that the example in its place gets.
            for draft in swaps:
                if place in draft.others:
                    with self._attempt(draft):
                        draft.read_others(self.dataset, [place])
            items.append(self.dataset[index])
        return self._bundle(drafts, items, partial(self._collate, items))

    def _read_at_once(
        self, indices: Any, drafts: list[_Draft], read: Callable[[Any], Any], shares_reads: bool
    ) -> Bundle:
        for draft in drafts:
            if draft.source is not None:
                with self._attempt(draft):
                    draft.read_others(self.dataset, draft.others)
                with self._attempt(draft):
                    draft.items = read(indices)
            elif draft.others or not shares_reads:
                with self._attempt(draft, draft.seed):
                    draft.items = read(draft.keys([_as_python(index) for index in indices]))
        items = read(indices)
        return self._bundle(drafts, items, partial(self._collate, items))


class SwappingCollate(_Builder):
    """Stands in for a stream's collate function."""

    def __init__(
        self, loader: Any, changes: Sequence[DataChange], data: TrainingData, demand: Demand
    ) -> None:
        super().__init__(loader, changes, data, demand)
        assert data.stream is not None
        self._key_of, self._pattern = data.stream.key_of, data.stream.batch
        self._known = data.examples
        swaps = [change for change in changes if isinstance(change, Swap)]
        if len(swaps) == len(changes):  # Spawned workers get a copy, so keep it small.
            needed = (key for swap in swaps if swap.source is None for key in swap.replacements)
            self._known = {key: data.examples[key] for key in needed}

    def __call__(self, given: Any) -> Bundle:
        items = given if self.is_batched else [given]
        if self._pattern is not None:
            items = rows_of(given)
        keys = list(map(self._key_of, items))
        drafts = self._drafts(keys)
        for draft in (draft for draft in drafts if draft.others):
            # A null swap keeps this reading of the example, whose draws may differ from the first.
            has_source = draft.source is not None
            new = [at for at, key in draft.others.items() if has_source or key != keys[at]]
            with self._attempt(draft):
                draft.read_others(self._known, new)
                draft.examples = {at: in_place_of(items[at], draft.examples[at]) for at in new}
        return self._bundle(drafts, items, partial(self.collate, given))

    def _collate(self, items: Any) -> Any:
        if self._pattern is None:
            return super()._collate(items)
        return self.collate(batch_of(items, self._pattern))


def _variants(drafts: Sequence[_Draft]) -> dict[int, Variant]:
    """By position. Where a shadow has two drafts, the first is the filled version of the second."""
    variants: dict[int, Variant] = {}
    for draft in drafts:
        filled = variants.get(at := draft.position)
        if draft.fault is None:
            rows = draft.rows if draft.is_models_rows else None
            variants[at] = Variant(draft.hits, draft.batch, None, rows, draft.share, filled)
        else:
            variants[at] = Variant(draft.hits, fault=draft.fault, filled=filled)
    return variants


def _call_method(owner: Any, name: str, *arguments: Any) -> Any:
    return getattr(owner, name)(*arguments)


def _as_python(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
