"""The training set, as the studies plan their swaps on it."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, IterableDataset, Subset

from torchstab.data.description import DataDescription
from torchstab.data.digests import digest
from torchstab.data.fetching import DataState, ExampleStore, read_alike, reads_in_batches
from torchstab.data.loaders import has_stages, source_of
from torchstab.data.samplers import Draws, batch_size_of, draws_of, index_sampler, possible_indices
from torchstab.data.streams import STREAM_SEARCH, ExampleKey, Stream, batch_of, rows_of
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import DataChange, Key, Swap

_LISTS_OF_NAMES = ("names", "samples", "imgs", "files", "filenames", "paths", "image_paths")


class TrainingData:
    """Random access to the examples behind a loader.

    Args:
        loader: The training loader.
        example_key: For an IterableDataset, the function that identifies an example.
        description: What the user says about the data.
        named: The keys that the user's swaps name, to look for in a stream.
        batches: How many batches an epoch takes, if not all.
        gather: Collects a value from every process of a distributed run.

    Attributes:
        outer_loader: The loader that training iterates.
        loader: The DataLoader that builds its batches: itself, or the one inside it.
        dataset: That DataLoader's data set.
        examples: What a key indexes: the dataset, or the examples read from a stream.
        candidates: The keys that training can meet.
        collate: Makes a batch of examples.
        stream: If the data set is a stream, what has been read of it.
    """

    def __init__(
        self,
        loader: Any,
        example_key: ExampleKey | None = None,
        *,
        description: DataDescription | None = None,
        named: Collection[Key] = (),
        batches: int | None = None,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        self.outer_loader, self.loader = loader, source_of(loader)
        self.description = description or DataDescription()
        self.dataset: Any = self.loader.dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.gather = gather
        self.surveys: dict[int, Any] = {}
        self._stores: dict[int, ExampleStore] = {}
        self.stream = None
        self.candidates: Sequence[Key]
        sampler = index_sampler(self.loader)
        if self.is_stream and example_key:
            self.stream = Stream(loader, example_key, set(named), gather)
            self.examples: Any = self.stream.examples
            self.candidates, self.draws = list(self.examples), Draws()
        else:
            self.examples = self.dataset
            own = possible_indices(sampler, len(self.examples), batches)
            everyone = gather(own)
            agree = all(other == own for other in everyone)
            self.candidates = own if agree else sorted(set().union(*everyone))
            self.draws = draws_of(sampler, len(self.examples), self.candidates)
        self.size = len(self.examples)
        self.collate: Callable[[Any], Any] = self.loader.collate_fn
        pattern = self.stream.batch if self.stream else None
        is_unbatched = self.loader.batch_sampler is None and pattern is None
        self.indexed_by_lists = is_unbatched and isinstance(sampler, BatchSampler)
        self.items_are_batches = is_unbatched and not self.indexed_by_lists
        if pattern is not None:
            collate, joined = self.collate, partial(batch_of, pattern=pattern)
            self.collate = joined if has_stages(loader) else lambda rows: collate(joined(rows))
            self.batch_size = len(rows_of(pattern))
        else:  # The 8 stands where each item is a whole batch already.
            self.batch_size = 8 if self.items_are_batches else batch_size_of(sampler)

    @property
    def scored(self) -> Any:
        """The examples as they are scored: `eval_dataset`, or else `examples`."""
        plain = self.description.eval_dataset
        if plain is None:
            return self.examples
        if len(plain) != len(self.examples):
            raise ValueError(
                f"eval_dataset= has {len(plain)} examples and the training set has "
                f"{len(self.examples)}. It must hold the same examples in the same order."
            )
        return plain

    def read_whole_stream(self) -> None:
        """Make `examples` and `candidates` cover all of a stream, and not just its head."""
        if self.stream and not self.stream.is_whole:
            self.candidates = self.stream.read_whole()
            self.surveys.clear()

    def name_of(self, key: Key, dataset: Any = None) -> str | None:
        """The file or name that the training set, or else `dataset`, lists for an example."""
        dataset = self.examples if dataset is None else dataset
        return _name_in(dataset, key) if isinstance(key, int) else None

    def require_several(self) -> None:
        """Raise if there is no other example to put in the place of one."""
        if len(self.candidates) < 2:
            raise UnsupportedSetupError(
                f"The training set ({type(self.dataset).__name__}) has only one example, so none "
                f"can be swapped or held out. If that example is a whole series or graph, from "
                f"which the model cuts its own windows, train on several series, or use a data "
                f"set with one window for each index, and pass gap=."
            )

    @property
    def sampling_obstacle(self) -> str | None:
        """Why the theory's bounds do not hold, as a clause. None if examples come at random."""
        if self.is_stream or not self.draws.is_uniform:
            return "examples may not be drawn equally often"
        if self.draws.is_shuffled or self.batch_size >= len(self.candidates):
            return None
        return (
            "the examples come in a fixed order, and the theorem needs random draws "
            "(pass shuffle=True)"
        )

    def store(self, dataset: Any) -> ExampleStore:
        """The run's one store for `dataset`. It keeps that alive, and so its id unique."""
        return self._stores.setdefault(id(dataset), self._store_of(dataset))

    def reads_rows_alone(self, dataset: Any) -> bool:
        """As `ExampleStore.reads_rows_alone`, without keeping a reloaded data set alive."""
        return self._store_of(dataset).reads_rows_alone

    def _store_of(self, dataset: Any) -> ExampleStore:
        return self._stores.get(id(dataset)) or ExampleStore(dataset, self.collate, self.spread(32))

    def spread(self, count: int) -> list[Key]:
        """Up to `count` candidates, from all over the training set."""
        size = len(self.candidates)
        return [self.candidates[int(i)] for i in np.linspace(0, size - 1, min(size, count))]

    def spread_examples(self, dataset: Any, count: int) -> list[Any]:
        """The examples at `spread(count)`, each read with the same random draws."""
        return list(self.read(dataset, self.spread(count)))

    def read(self, dataset: Any, keys: Sequence[Key]) -> Iterator[Any]:
        """Yield the examples at `keys`, each read with the same draws. Keep those for scoring."""
        is_scored = dataset is self.dataset or dataset is self.description.eval_dataset
        if self.is_stream or self.indexed_by_lists or not is_scored:
            return read_alike(dataset, keys)
        store = self.store(dataset)
        return read_alike(dataset, keys, store if store.reads_rows_alone else None)

    def require_distinct(self) -> None:
        """Raise if the dataset ignores its index, so that any swap would read 0."""
        try:
            digests = [digest(example) for example in self.spread_examples(self.examples, 16)]
        except Exception:  # It may need a worker's set-up.
            return
        if len(digests) > 3 and len(set(digests)) == 1:
            raise UnsupportedSetupError(
                "This dataset gives the same example for every index, given the same random "
                "draws, so no swap would change it. If it samples patches or windows at random, "
                "let the index choose the image or the position."
            )

    def validate(self, swap: DataChange) -> None:
        """Raise if `swap` names an example that does not exist, or that cannot be put in."""
        self.require(swap.indices, f"{swap} takes out")
        if not isinstance(swap, Swap):
            if set(swap.indices).issuperset(self.candidates):
                raise ValueError(f"{swap} leaves its shadow nothing to train on. Leave out less.")
            return
        if swap.source is None:
            self.require(swap.replacements, f"{swap} puts in")
            return
        _require_indices(swap.replacements, len(swap.source), f"{swap} puts in", "its source")
        if self.indexed_by_lists:
            raise UnsupportedSetupError(
                f"{swap} has a source, but this loader asks its dataset for whole batches, which "
                f"cannot mix two datasets. Swap in training examples, or give it a batch_size."
            )
        if not (self.items_are_batches or reads_in_batches(self.examples)):
            self._require_collates(swap)

    def _require_collates(self, swap: Swap) -> None:
        collate = self.collate
        with DataState(self.examples, swap.source, collate).preserved():
            try:
                own = self.examples[swap.indices[0]]
                collate([copy_batch(own), copy_batch(own)])
            except Exception:  # It may need a worker's set-up. That is not the replacement's fault.
                return
            try:
                collate(copy_batch([own, swap.source[swap.replacements[0]]]))
            except Exception as error:
                raise ValueError(
                    f"The replacement of {swap} does not fit in a batch ({describe(error)}). "
                    f"Replacements must have the form of the training examples."
                ) from error

    def require(self, keys: Sequence[Key], subject: str) -> None:
        """Raise unless all `keys` are training examples. `subject` starts the message."""
        if not self.is_stream:
            _require_indices(keys, len(self.examples), subject, "the training set")
        elif missing := [key for key in keys if key not in self.examples]:
            raise ValueError(
                f"{subject} example {missing[0]!r}, but example_key gives that for none of the "
                f"stream's first {STREAM_SEARCH:,} examples. Use a key such as "
                f"{self.candidates[0]!r}."
            )


def _name_in(dataset: Any, index: int) -> str | None:
    """The path or name of an example, as `ImageFolder` and its like list them."""
    if isinstance(dataset, Subset):
        return _name_in(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        part = bisect_right(starts, index) - 1
        return _name_in(dataset.datasets[part], index - starts[part])
    for attribute in _LISTS_OF_NAMES:
        entries = getattr(dataset, attribute, None)
        if isinstance(entries, Sequence | np.ndarray) and len(entries) == len(dataset):
            entry = entries[index]
            entry = list(entry.values()) if isinstance(entry, Mapping) else entry
            entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
            if isinstance(entry, str | os.PathLike):
                return str(entry)
    return None


def _require_indices(keys: Sequence[Key], size: int, subject: str, where: str) -> None:
    for key in keys:
        if not isinstance(key, int) or not 0 <= key < size:
            raise ValueError(
                f"{subject} example {key!r}, which is out of range: {where} has {size} examples. "
                f"Use indices from 0 to {size - 1}."
            )
