"""Reading a stream ahead of training, so that its examples can be looked up by key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torchstab.data.fetching import DataState, bytes_of, progress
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


def key_of(example_key: ExampleKey, example: Any) -> Any:
    """The example's key as a plain value: tensors hash by identity, and would never match."""
    key = example_key(example)
    return key.item() if hasattr(key, "item") else key


def read_head(stream: Any, example_key: ExampleKey, named: set[Key]) -> dict[Key, Any]:
    """The first examples of `stream` by key, and those in `named`."""
    head: dict[Key, Any] = {}
    with _reading(stream, example_key) as examples:
        for position, (key, example) in enumerate(islice(examples, STREAM_SEARCH)):
            if position < STREAM_HEAD or key in named:
                head.setdefault(key, example)
            named.discard(key)
            if position >= STREAM_HEAD and not named:
                break
    if not head:
        raise ValueError("The training stream is empty. Pass a dataset that yields examples.")
    return head


def read_all(stream: Any, example_key: ExampleKey) -> dict[Key, Any]:
    """Every example of `stream` by key. An endless one is read until it only repeats itself."""
    whole: dict[Key, Any] = {}
    size = repeats = 0
    with _reading(stream, example_key) as examples, progress("Reading the stream") as bar:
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
                    f"{MAX_STREAM_EXAMPLES:,} examples and {MAX_STREAM_BYTES / 2**30:g} GiB, and "
                    f"this stream holds more. Use a map-style Dataset, which has no such limit, or "
                    f"a part of the stream."
                )
    return whole


@contextmanager
def _reading(stream: Any, example_key: ExampleKey) -> Iterator[Iterator[tuple[Key, Any]]]:
    state = DataState(stream)
    # Read from a copy, in case the stream keeps its place or a buffer between passes.
    try:
        reader = Forker(state.streams.generators).by_attributes(stream)
    except UnsupportedSetupError as error:
        raise UnsupportedSetupError(
            "This IterableDataset wraps a running iterator, so reading ahead would use up its "
            "examples. Start the iterator inside __iter__."
        ) from error
    with state.preserved(seed=0):
        yield ((_checked(key_of(example_key, example)), example) for example in reader)


def _checked(key: object) -> Key:
    if not isinstance(key, int | str):
        raise ValueError(f"example_key must return an int or a str; it gave {key!r}.")
    return key
