"""Reading a stream ahead of training, so that its examples can be looked up by key."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import numpy as np
import torch
from torch import Tensor

from torchstab.data.fetching import DataState, bytes_of, progress
from torchstab.data.loaders import has_stages, source_of, untapped_copy
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.swaps import Key

ExampleKey = Callable[[Any], Any]

STREAM_HEAD = 2048
"""Swaps, blocks and probes of a stream are drawn from this many of its first examples."""
STREAM_SEARCH = 100_000
"""How far into a stream to look for an example that a `Swap` names."""
MAX_STREAM_EXAMPLES = 1_000_000
MAX_STREAM_BYTES = 2**32
"""Folds need every example of a stream in memory, and refuse one that is larger than these."""


_ENVELOPE = "__SAMPLES__"


def example_in(item: Any) -> Any:
    """The example that a stream yielded. litdata's joined streams put counters around it."""
    return item[_ENVELOPE] if type(item) is dict and _ENVELOPE in item else item


def in_place_of(item: Any, example: Any) -> Any:
    """`example`, with whatever is around the one in `item`."""
    return example if example_in(item) is item else item | {_ENVELOPE: example}


@dataclass
class KeyOf:
    """The user's `example_key`, which gives plain values and reaches spawned workers."""

    function: ExampleKey

    def __call__(self, example: Any) -> Any:
        """The key of `example`, never as a tensor: those hash by identity, and never match."""
        key = self.function(example_in(example))
        return key.item() if hasattr(key, "item") else key

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(self.function))  # It may be a lambda.

    def __setstate__(self, state: bytes) -> None:
        self.function = pickle.loads(state)


def rows_of(batch: Any) -> list[Any]:
    """The examples in a tuple, list or dict of columns, which are tensors, arrays or lists."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    return list(zip(*batch, strict=True))


def batch_of(rows: Sequence[Any], pattern: Any) -> Any:
    """The reverse of `rows_of`. The batch gets the containers of `pattern`."""
    if isinstance(pattern, Mapping):
        return {name: _column([row[name] for row in rows], like) for name, like in pattern.items()}
    pairs = zip(zip(*rows, strict=True), pattern, strict=True)
    return type(pattern)(_column(values, like) for values, like in pairs)


def _column(values: Sequence[Any], like: Any) -> Any:
    if isinstance(like, Tensor):
        return torch.stack([torch.as_tensor(value, dtype=like.dtype) for value in values])
    return np.stack(values) if isinstance(like, np.ndarray) else type(like)(values)


class Stream:
    """The examples of a loader's stream. They are read from copies, and it stays where it is.

    Args:
        loader: The training loader.
        example_key: Identifies an example.
        named: Keys to look for beyond the stream's head.
        gather: Collects a value from every process of a distributed run.

    Attributes:
        examples: By key, the first examples and those that were named, until `read_whole`.
        batch: If the stream makes its own batches, one of them. An example is then a row of one.
    """

    def __init__(
        self, loader: Any, example_key: ExampleKey, named: set[Key], gather: Callable[[Any], Any]
    ) -> None:
        self._loader, self._source, self._gather = loader, source_of(loader), gather
        self.key_of, self.is_whole = KeyOf(example_key), False
        self.batch: Any = None
        self.examples = _joined(gather(self._head(named)))

    def read_whole(self) -> list[Key]:
        """Add all the other examples, and return the keys in an order that every run finds."""
        parts, self.is_whole = self._gather(self._whole()), True
        start = list(islice(parts[0], STREAM_HEAD))
        has_order = start == list(self.examples)[: len(start)]
        whole = _joined([*parts, self.examples])
        self.examples.update(whole)
        # A stream that shuffles by the clock has no order, and runs must agree on their folds.
        return list(whole) if has_order else sorted(whole, key=lambda k: (isinstance(k, str), k))

    def _head(self, named: set[Key]) -> dict[Key, Any]:
        head: dict[Key, Any] = {}
        with self._reading() as examples:
            for position, (key, example) in enumerate(islice(examples, STREAM_SEARCH)):
                if position < STREAM_HEAD or key in named:
                    head.setdefault(key, example)
                named.discard(key)
                if position >= STREAM_HEAD and not named:
                    break
        if not head:
            raise ValueError("The training stream is empty. Pass a dataset that yields examples.")
        return head

    def _whole(self) -> dict[Key, Any]:
        """Every example by key. An endless stream is read until it only repeats itself."""
        whole: dict[Key, Any] = {}
        size = repeats = 0
        with self._reading() as examples, progress("Reading the stream") as bar:
            for key, example in examples:
                bar.update()
                repeats = repeats + 1 if key in whole else 0
                if repeats > max(10 * len(whole), STREAM_HEAD):
                    break
                if not repeats:
                    whole[key] = example
                    size += bytes_of(example)
                if len(whole) > MAX_STREAM_EXAMPLES or size > MAX_STREAM_BYTES:
                    raise UnsupportedSetupError(
                        f"Folds of a stream keep all its examples in memory, up to "
                        f"{MAX_STREAM_EXAMPLES:,} examples and {MAX_STREAM_BYTES / 2**30:g} GiB, "
                        f"and this stream holds more. Use a map-style Dataset, which has no such "
                        f"limit, or a part of the stream."
                    )
        return whole

    @contextmanager
    def _reading(self) -> Iterator[Iterator[tuple[Key, Any]]]:
        state = DataState(self._loader if has_stages(self._loader) else self._source.dataset)
        items = self._copy(Forker(state.generators))
        with state.preserved(seed=0):
            yield ((self._checked_key(example), example) for example in self._examples(items))

    def _copy(self, fork: Forker) -> Any:
        """A copy to read from, since the stream may keep its place or a buffer between passes."""
        try:
            stream = fork.by_attributes(self._source.dataset)
            if hasattr(stream, "reset_state_dict"):  # A resumed stream of litdata would skip ahead.
                stream.reset_state_dict()
            if not has_stages(self._loader):
                return stream
            source = fork.substitute(self._source, untapped_copy(self._source))
            vars(source).update(dataset=stream, num_workers=0, timeout=0, pin_memory=False)
            return fork.by_attributes(self._loader)
        except UnsupportedSetupError as error:
            raise UnsupportedSetupError(
                "This IterableDataset wraps a running iterator, so reading ahead would use up its "
                "examples. Start the iterator inside __iter__."
            ) from error

    def _examples(self, stream: Any) -> Iterator[Any]:
        items = (example_in(item) for item in stream)
        for first in items:
            every = chain([first], items)
            is_unbatched = self._source.batch_sampler is None
            if not (has_stages(self._loader) or (is_unbatched and self._is_batch(first))):
                return every
            self.batch = first
            return chain.from_iterable(map(rows_of, every))
        return items

    def _is_batch(self, item: Any) -> bool:
        """Whether `example_key` names the rows of `item`, and not `item` as a whole."""
        with suppress(Exception):
            if isinstance(self.key_of(item), int | str):
                return False
        with suppress(Exception):
            return isinstance(self.key_of(rows_of(item)[0]), int | str)
        return False

    def _checked_key(self, example: Any) -> Key:
        key = self.key_of(example)
        if not isinstance(key, int | str):
            raise ValueError(f"example_key must return an int or a str; it gave {key!r}.")
        return key


def _joined(parts: Sequence[dict[Key, Any]]) -> dict[Key, Any]:
    return {key: example for part in parts for key, example in part.items()}
