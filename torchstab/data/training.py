"""The training set, as the studies plan their swaps on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
)

from torchstab.data.digests import digest
from torchstab.data.fetching import DataState, reads_in_batches
from torchstab.data.names import name_of
from torchstab.data.samplers import Draws, draws_of, index_sampler, possible_indices
from torchstab.data.streams import STREAM_SEARCH, ExampleKey, read_all, read_head
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.isolation.copying import copy_batch
from torchstab.swaps import Key, Swap

__all__ = ["ExampleKey", "TrainingData", "dataset_of"]


def dataset_of(loader: Any) -> Any:
    """The data set behind `loader`, or None."""
    return getattr(loader, "dataset", None)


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
        self.dataset = dataset_of(loader)
        self.surveys: dict[int, Any] = {}
        self._gather = gather
        self._is_whole = False
        self.draws = Draws()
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
            heads = gather(read_head(loader.dataset, example_key, set(named)))
            self.examples = {key: example for head in heads for key, example in head.items()}
            self.candidates = list(self.examples)
        else:
            own = possible_indices(sampler, len(self.examples), batches)
            everyone = gather(own)
            agree = all(other == own for other in everyone)
            self.candidates = own if agree else sorted(set().union(*everyone))
            self.draws = draws_of(sampler, len(self.examples), self.candidates)

    def read_whole_stream(self) -> None:
        """Make `examples` and `candidates` cover all of a stream, and not just its head."""
        if self.example_key is not None and not self._is_whole:
            parts = self._gather(read_all(self.dataset, self.example_key))
            whole = {key: example for part in parts for key, example in part.items()}
            self.examples.update(whole | self.examples)
            self.candidates = list(self.examples)
            self.surveys.clear()
            self._is_whole = True

    def name_of(self, key: Key) -> str | None:
        """The file or name that the data set has for an example, if it lists any."""
        return name_of(self.dataset, key) if isinstance(key, int) and not self.is_stream else None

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
        """A clause for the bounds, unless every example is known to be drawn equally often."""
        is_uniform = self.draws.is_uniform and not self.is_stream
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
