"""The training set, as the studies plan their swaps on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from torchstab.data.digests import digest
from torchstab.data.fetching import DataState, reads_in_batches
from torchstab.data.samplers import index_sampler, possible_indices
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.copying import Forker, copy_batch
from torchstab.swaps import Key, Swap

ExampleKey = Callable[[Any], Any]

STREAM_HEAD = 2048
"""Swaps, blocks and probes of a stream are drawn from this many of its first examples."""
STREAM_SEARCH = 100_000
"""How far into a stream to look for an example that a `Swap` names."""


def key_of(example_key: ExampleKey, example: Any) -> Key:
    """The example's key as a plain value: tensors hash by identity, and would never match."""
    key = example_key(example)
    return key.item() if hasattr(key, "item") else key  # type: ignore[no-any-return]


class TrainingData:
    """Random access to the examples behind a loader.

    Args:
        loader: The training loader.
        example_key: For an IterableDataset, the function that identifies an example.
        named: The keys that the user's swaps name, to look for in a stream.
        batches: How many batches an epoch takes, if not all.
        gather: Collects a value from every process of a distributed run.

    Attributes:
        examples: What a key indexes: the dataset, or the examples read from a stream.
        candidates: The keys that training can meet.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        example_key: ExampleKey | None = None,
        *,
        named: Collection[Key] = (),
        batches: int | None = None,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.example_key = example_key if self.is_stream else None
        self.examples: Any = cast(Any, loader.dataset)
        self.candidates: Sequence[Key]
        sampler = index_sampler(loader)
        self.indexed_by_lists = loader.batch_sampler is None and isinstance(sampler, BatchSampler)
        self.items_are_batches = loader.batch_sampler is None and not self.indexed_by_lists
        self.batch_size: int = getattr(sampler, "batch_size", None) or 8
        if self.is_stream:
            assert example_key is not None
            heads = gather(_read_head(loader.dataset, example_key, set(named)))
            self.examples = {key: example for head in heads for key, example in head.items()}
            self.candidates = list(self.examples)
        else:
            own = possible_indices(sampler, len(self.examples), batches)
            everyone = gather(own)
            agree = all(other == own for other in everyone)
            self.candidates = own if agree else sorted(set().union(*everyone))

    @property
    def sampling_obstacle(self) -> str | None:
        """A clause for the bounds, unless every example is known to be drawn equally often."""
        sampler = index_sampler(self.loader)
        uniform = (RandomSampler, SequentialSampler, SubsetRandomSampler, DistributedSampler)
        is_uniform = type(getattr(sampler, "sampler", None)) in uniform
        return None if is_uniform else "examples may not be drawn equally often"

    def spread(self, count: int) -> list[Key]:
        """Up to `count` candidates, from all over the training set."""
        size = len(self.candidates)
        return [self.candidates[int(i)] for i in np.linspace(0, size - 1, min(size, count))]

    def spread_examples(self, dataset: Any, count: int) -> list[Any]:
        """The examples at `spread(count)`, each read with the same random draws."""
        state = DataState(dataset)
        examples = []
        for key in self.spread(count):
            with state.preserved(seed=0):
                examples.append(dataset[key])
        return examples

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

    def validate(self, swap: Swap) -> None:
        """Raise if `swap` names an example that does not exist, or that cannot be put in."""
        self.require(swap.indices, f"{swap} takes out")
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
        collate = self.loader.collate_fn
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


def _require_indices(keys: Sequence[Key], size: int, subject: str, where: str) -> None:
    for key in keys:
        if not isinstance(key, int) or not 0 <= key < size:
            raise ValueError(
                f"{subject} example {key!r}, which is out of range: {where} has {size} examples. "
                f"Use indices from 0 to {size - 1}."
            )


def _read_head(stream: Any, example_key: ExampleKey, named: set[Key]) -> dict[Key, Any]:
    state = DataState(stream)
    # Read from a copy, in case the stream keeps its place or a buffer between passes.
    try:
        reader = Forker(state.streams.generators).by_attributes(stream)
    except UnsupportedSetupError as error:
        raise UnsupportedSetupError(
            "This IterableDataset wraps a running iterator, so reading ahead would use up its "
            "examples. Start the iterator inside __iter__."
        ) from error
    head: dict[Key, Any] = {}
    with state.preserved(seed=0):
        for position, example in enumerate(islice(reader, STREAM_SEARCH)):
            key = key_of(example_key, example)
            if not isinstance(key, int | str):
                raise ValueError(f"example_key must return an int or a str; it gave {key!r}.")
            if position < STREAM_HEAD or key in named:
                head.setdefault(key, example)
            named.discard(key)
            if position >= STREAM_HEAD and not named:
                break
    if not head:
        raise ValueError("The training stream is empty. Pass a dataset that yields examples.")
    return head
