"""Which indices a loader's sampler can yield."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from torchstab.isolation.copying import Forker
from torchstab.isolation.randomness import RandomStreams


@dataclass
class Draws:
    """How a sampler treats the candidates, in their order.

    Attributes:
        is_uniform: Whether all are known to be drawn equally often, whatever they hold.
        weights: How often each is drawn, if the sampler says so.
        traits: A number by which the sampler tells them apart: a weight, or a length.
    """

    is_uniform: bool = True
    weights: np.ndarray | None = None
    traits: np.ndarray | None = None


def draws_of(sampler: Any, size: int, candidates: Sequence[Any]) -> Draws:
    """How `sampler`, on a dataset of `size` examples, treats `candidates`."""
    sampler = getattr(sampler, "sampler", sampler)
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        sampler = sampler.dataset._sampler
    uniform = (
        data.RandomSampler,
        data.SequentialSampler,
        data.SubsetRandomSampler,
        data.DistributedSampler,
    )
    found = {
        name: np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=float)[
            candidates
        ]
        for name in ("weights", "lengths")
        if isinstance(values := getattr(sampler, name, None), Sized) and len(values) == size
    }
    return Draws(type(sampler) in uniform, found.get("weights"), next(iter(found.values()), None))


def index_sampler(loader: data.DataLoader[Any]) -> Any:
    """The sampler whose items the loader hands to its dataset."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def possible_indices(sampler: Any, size: int, batches: int | None = None) -> Sequence[int]:
    """The indices that `sampler` can yield, in order, without advancing it.

    Args:
        sampler: A sampler of indices or of batches of them.
        size: The length of the dataset.
        batches: How many batches an epoch takes, if not all.
    """
    if type(sampler) is data.BatchSampler:
        indices = possible_indices(sampler.sampler, size)
        if type(sampler.sampler) is data.SequentialSampler:
            taken = len(sampler) if batches is None else min(batches, len(sampler))
            return indices[: taken * sampler.batch_size]
        return indices
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.WeightedRandomSampler:
        return list(map(int, np.flatnonzero(sampler.weights.cpu().numpy())))
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's, around the user's.
        return possible_indices(sampler.dataset._sampler, size)
    if type(sampler) is data.DistributedSampler:
        return range(size)
    return _one_pass(sampler, size)


def _one_pass(sampler: Any, size: int) -> list[int]:
    streams = RandomStreams(sampler)
    fork = Forker(streams.generators)
    sampler = fork.by_attributes(sampler) if isinstance(sampler, data.Sampler) else fork(sampler)
    seen: set[int] = set()
    count = 0
    with streams.preserved(seed=0):
        for item in sampler:
            indices = np.ravel(item).tolist()
            seen.update(indices)
            count += len(indices)
            if count >= 10 * size:  # The sampler may be endless.
                break
    return sorted(seen)
