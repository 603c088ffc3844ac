"""Which indices a loader's sampler can yield, and how often."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Sampler, SequentialSampler, WeightedRandomSampler

from torchstab.data.description import as_plain
from torchstab.isolation.copying import Forker
from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.torch_internals import wrapped_sampler

_LIBRARIES = ("accelerate", "lightning", "pytorch_lightning", "torch", "torchdata", "transformers")
_REGROUPING = ("BatchSampler", "BatchSamplerShard", "SkipBatchSampler", "DistributedSamplerWrapper")
_SHUFFLING = ("RandomSampler", "SeedableRandomSampler", "SubsetRandomSampler")
_DISTRIBUTED = ("DistributedSampler", "StatefulDistributedSampler")
_BY_LENGTH = ("LengthGroupedSampler", "DistributedLengthGroupedSampler")
_MAX_PASSES = 30
_MEASURED_BATCHES = 1000


@dataclass
class Draws:
    """How a sampler treats the candidates, in their order.

    Attributes:
        is_uniform: Whether all are known to be drawn equally often, whatever they hold.
        is_shuffled: Whether they are also known to come in a random order.
        weights: How often each is drawn, if the sampler says so.
    """

    is_uniform: bool = True
    is_shuffled: bool = False
    weights: np.ndarray | None = None


def index_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler whose items the loader hands to its dataset."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def layers_of(sampler: Any) -> list[Any]:
    """`sampler` and those inside it, down to the first that does more than regroup indices."""
    if _kind(sampler) not in _REGROUPING:
        return [sampler]
    if _kind(sampler) == "DistributedSamplerWrapper":
        return [sampler, *layers_of(wrapped_sampler(sampler))]
    inner = sampler.sampler if _kind(sampler) == "BatchSampler" else sampler.batch_sampler
    return [sampler, *layers_of(inner)]


def batch_size_of(sampler: Any) -> int:
    """How many indices one process gets at a time from a sampler of batches.

    Where that varies, as under a budget of tokens, it is a size that fits the longest examples.
    """
    for layer in layers_of(sampler):
        if size := getattr(layer, "batch_size", None):
            return int(size // layer.num_processes if getattr(layer, "split_batches", 0) else size)
    streams = RandomStreams(sampler)
    with streams.preserved(seed=0):
        batches = _copied(layers_of(sampler)[-1], Forker(streams.generators))
        sizes = sorted(map(len, islice(batches, _MEASURED_BATCHES)))
    return max(sizes[len(sizes) // 10], 1) if sizes else 1  # The very smallest are leftovers.


def draws_of(sampler: Any, size: int, candidates: Sequence[Any]) -> Draws:
    """How `sampler`, on a dataset of `size` examples, treats `candidates`."""
    inner = layers_of(sampler)[-1]
    kind = _kind(inner)
    weights = _weights(inner, size)
    return Draws(
        is_uniform=kind in (*_SHUFFLING, *_DISTRIBUTED, "SequentialSampler"),
        is_shuffled=kind in _SHUFFLING or (kind in _DISTRIBUTED and inner.shuffle),
        weights=None if weights is None else weights[candidates],
    )


def possible_indices(sampler: Any, size: int, batches: int | None = None) -> Sequence[int]:
    """The indices that `sampler` can yield, in order, without advancing it.

    Args:
        sampler: A sampler of indices or of batches of them.
        size: The length of the dataset.
        batches: How many batches an epoch takes, if not all.
    """
    *outer, inner = layers_of(sampler)
    kind = _kind(inner)
    if type(inner) is SequentialSampler and list(map(_kind, outer)) == ["BatchSampler"]:
        taken = len(sampler) if batches is None else min(batches, len(sampler))
        return range(len(inner.data_source))[: taken * sampler.batch_size]
    if kind in ("SequentialSampler", "RandomSampler", "SeedableRandomSampler"):
        return range(len(inner.data_source))
    if type(inner) is WeightedRandomSampler:
        return list(map(int, np.flatnonzero(inner.weights.cpu().numpy())))
    return range(size) if kind in (*_DISTRIBUTED, *_BY_LENGTH) else _tried(inner, size)


def _kind(sampler: Any) -> str | None:
    """The name of a library's sampler class. A user's class of the same name may do anything."""
    library = type(sampler).__module__.partition(".")[0]
    return type(sampler).__name__ if library in _LIBRARIES else None


def _weights(sampler: Any, size: int) -> np.ndarray | None:
    values: Any = getattr(sampler, "weights", None)
    if not isinstance(values, Sized) or len(values) != size:
        return None
    column = np.array(as_plain(values))
    return column.astype(float) if column.ndim == 1 and column.dtype.kind in "iuf" else None


def _tried(sampler: Any, size: int) -> list[int]:
    """What a copy of `sampler` yields, in as many passes as keep finding more."""
    streams = RandomStreams(sampler)
    sampler = _copied(sampler, Forker(streams.generators))
    seen: set[int] = set()
    count = idle = 0
    with streams.preserved(seed=0):
        for _ in range(_MAX_PASSES):
            known = len(seen)
            for item in sampler:
                indices = [item] if type(item) is int else np.ravel(item).tolist()
                seen.update(indices)
                count += len(indices)
                if count >= _MAX_PASSES * size or len(seen) == size:  # It may be endless.
                    return sorted(seen)
            idle = idle + 1 if len(seen) == known else 0
            if idle == 3:
                break
    return sorted(seen)


def _copied(sampler: Any, fork: Forker) -> Any:
    # A fork shares samplers, and those inside this one may count their passes too.
    for inner in getattr(sampler, "__dict__", {}).values():
        if isinstance(inner, Sampler):
            _copied(inner, fork)
    return fork.by_attributes(sampler) if isinstance(sampler, Sampler) else fork(sampler)
