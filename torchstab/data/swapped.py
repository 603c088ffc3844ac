"""A loader over swapped data, made the direct way.

It is what `verify` checks shadows against, and what a shadow gets if its own code reads the
training set.
"""

from __future__ import annotations

from functools import partial
from typing import Any, cast

from torch.utils.data import DataLoader

from torchstab.data.edits import Demand, Replacing
from torchstab.data.fetching import fetch
from torchstab.data.loaders import has_stages, source_of, untapped_copy
from torchstab.data.reloads import edits_for
from torchstab.data.tap import start_worker
from torchstab.data.training import TrainingData
from torchstab.data.variants import SwappingCollate, SwappingDataset
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.swaps import DataChange, Swap


def swap_loader(
    loader: Any, change: DataChange, data: TrainingData, patches: Patches, keeps_size: bool = False
) -> None:
    """Make `loader` yield data with `change`, until `patches` are undone.

    With `keeps_size`, a batch that lacks rows is filled up.
    """
    source, demand = source_of(loader), Demand(keeps_size)
    batched = source.batch_sampler is not None
    if data.key_of is None:
        if isinstance(change, Swap):
            (replacing,) = edits_for(source.dataset, [change], data)
            patches.set(source, "dataset", _Swapped(source.dataset, cast(Replacing, replacing)))
        else:
            patches.set(source, "dataset", SwappingDataset.of(source, [change], data, demand))
            patches.set(source, "collate_fn", _shadows_batch)
        patches.set(source, "worker_init_fn", partial(start_worker, source.worker_init_fn))
    elif has_stages(data.outer_loader):
        raise UnsupportedSetupError(
            f"A {type(data.outer_loader).__name__} with stages of its own is swapped only on "
            f"its way to the step. Move its stages into the data set."
        )
    else:
        build = SwappingCollate(source.collate_fn, batched, [change], data, demand)
        patches.set(source, "collate_fn", partial(_shadows_batch, build=build))


def private_loader(
    loader: Any, change: DataChange | None, data: TrainingData, keeps_size: bool = False
) -> DataLoader[Any]:
    """A copy of `loader`'s DataLoader with no tap and no lasting workers, and with any `change`."""
    own = untapped_copy(source_of(loader))
    if change is not None:
        swap_loader(own, change, data, Patches(), keeps_size)
    return own


def _shadows_batch(given: Any, build: SwappingCollate | None = None) -> Any:
    batch, variants = given if build is None else build(given)
    if variants and variants[0].fault is not None:
        raise ValueError(f"A shadow's batch cannot be built ({variants[0].fault}).")
    return variants[0].of(batch) if variants else batch


class _Swapped:
    def __init__(self, dataset: Any, swap: Replacing) -> None:
        self.dataset = dataset
        self._swap = swap

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if self._swap.source is not None and int(index) in self._swap.pairs:
            return self._swap.source[self._swap.pairs[int(index)]]
        return self.dataset[self._moved(index)]

    def __getitems__(self, indices: Any) -> Any:
        if self._swap.source is not None:
            return [self[index] for index in indices]
        return fetch(self.dataset, self._moved(indices))

    def _moved(self, index: Any) -> Any:
        if isinstance(index, list):
            return [self._moved(one) for one in index]
        return self._swap.pairs.get(int(index), index)
