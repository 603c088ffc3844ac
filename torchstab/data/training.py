"""The training set, as the studies plan their swaps on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
)

from torchstab.data.description import DataDescription
from torchstab.data.digests import digest
from torchstab.data.fetching import DataState, KeptExamples, fetch, reads_in_batches
from torchstab.data.loaders import has_stages, source_of
from torchstab.data.names import name_of
from torchstab.data.rows import Rows
from torchstab.data.samplers import Draws, batch_size_of, draws_of, index_sampler, possible_indices
from torchstab.data.streams import STREAM_HEAD, STREAM_SEARCH, ExampleKey, KeyOf, StreamReader
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.equality import are_equal
from torchstab.swaps import DataChange, Key, Swap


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
        self.key_of = KeyOf(example_key) if self.is_stream and example_key else None
        self.surveys: dict[int, Any] = {}
        self._kept: dict[int, KeptExamples] = {}
        self.rows: Rows | None = None
        self.candidates: Sequence[Key]
        self._states: list[tuple[Any, DataState]] = []
        self.gather = gather
        self._reader = StreamReader(loader, self.key_of) if self.key_of else None
        sampler = index_sampler(self.loader)
        if self._reader is not None:
            self.examples: Any = _joined(gather(self._reader.head(set(named))))
            self.candidates, self.rows, self.draws = list(self.examples), self._reader.rows, Draws()
        else:
            self.examples = self.dataset
            own = possible_indices(sampler, len(self.examples), batches)
            everyone = gather(own)
            agree = all(other == own for other in everyone)
            self.candidates = own if agree else sorted(set().union(*everyone))
            self.draws = draws_of(sampler, len(self.examples), self.candidates)
        self.size = len(self.examples)
        self.collate: Callable[[Any], Any] = self.loader.collate_fn
        if (rows := self.rows) is not None:
            collate = self.collate
            self.collate = rows if has_stages(loader) else lambda items: collate(rows(items))
        is_unbatched = self.loader.batch_sampler is None and self.rows is None
        self.indexed_by_lists = is_unbatched and isinstance(sampler, BatchSampler)
        self.items_are_batches = is_unbatched and not self.indexed_by_lists
        self.batch_size = 8  # Stands where each item is a whole batch already.
        if self.rows is not None:
            self.batch_size = len(Rows.of(self.rows.pattern))
        elif not self.items_are_batches:
            self.batch_size = batch_size_of(sampler)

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
        reader, self._reader = self._reader, None
        if reader is None:
            return
        parts = self.gather(reader.whole())
        whole = _joined(parts)
        self.examples.update(whole | self.examples)
        start = list(islice(parts[0], STREAM_HEAD))
        # A stream that shuffles by the clock has no order, and runs must agree on their folds.
        has_order = start == self.candidates[: len(start)]
        keys = list(whole | self.examples)
        self.candidates = (
            keys if has_order else sorted(keys, key=lambda key: (isinstance(key, str), key))
        )
        self.surveys.clear()

    def name_of(self, key: Key, dataset: Any = None) -> str | None:
        """The file or name that the training set, or else `dataset`, lists for an example."""
        if dataset is None or dataset is self.examples:
            dataset = None if self.is_stream else self.dataset
        return name_of(dataset, key) if isinstance(key, int) and dataset is not None else None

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

    def state_of(self, dataset: Any) -> DataState:
        """All that reading and collating `dataset` can advance. It is found only once."""
        if not any(known is dataset for known, _ in self._states):
            self._states.append((dataset, DataState(dataset, self.collate)))
        return next(state for known, state in self._states if known is dataset)

    def spread(self, count: int) -> list[Key]:
        """Up to `count` candidates, from all over the training set."""
        size = len(self.candidates)
        return [self.candidates[int(i)] for i in np.linspace(0, size - 1, min(size, count))]

    def spread_examples(self, dataset: Any, count: int) -> list[Any]:
        """The examples at `spread(count)`, each read with the same random draws."""
        return list(self.read(dataset, self.spread(count)))

    def read(self, dataset: Any, keys: Sequence[Key]) -> Iterator[Any]:
        """Yield the examples at `keys`, each read with the same draws, and add to `kept`."""
        is_worth_keeping = not self.is_stream and self.reads_rows_alone(dataset)
        kept = self.kept(dataset) if is_worth_keeping else None
        return DataState(dataset).read_alike(dataset, keys, kept)

    def kept(self, dataset: Any) -> KeptExamples:
        """The examples of `dataset` that need not be read again."""
        return self._kept.setdefault(id(dataset), KeptExamples(dataset))

    def reads_rows_alone(self, dataset: Any) -> bool:
        """Whether the examples that are read together are as they would be if read one by one.

        A `__getitems__` may pad, mix or collate them instead.
        """
        if self.indexed_by_lists or not reads_in_batches(dataset):
            return not self.indexed_by_lists
        if (kept := self.kept(dataset)).are_read_alone is None:
            keys, state, kept.are_read_alone = self.spread(32), DataState(dataset), False
            with suppress(Exception):  # It may need a worker's set-up.
                with state.preserved(seed=0):
                    together = fetch(dataset, keys)
                with state.preserved(seed=0):
                    kept.are_read_alone = are_equal(together, [dataset[key] for key in keys])
        return bool(kept.are_read_alone)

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


def _joined(parts: Sequence[dict[Key, Any]]) -> dict[Key, Any]:
    return {key: example for part in parts for key, example in part.items()}


def _require_indices(keys: Sequence[Key], size: int, subject: str, where: str) -> None:
    for key in keys:
        if not isinstance(key, int) or not 0 <= key < size:
            raise ValueError(
                f"{subject} example {key!r}, which is out of range: {where} has {size} examples. "
                f"Use indices from 0 to {size - 1}."
            )
