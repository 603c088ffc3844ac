"""A loader over swapped data, made the direct way.

It is what `verify` checks shadows against, and what a shadow gets if its own code reads the
training set.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from torchstab.data.fetching import fetch
from torchstab.data.streams import key_of
from torchstab.data.tap import start_worker
from torchstab.data.training import TrainingData
from torchstab.isolation.patches import Patches
from torchstab.swaps import Swap


def swap_loader(loader: DataLoader[Any], swap: Swap, data: TrainingData, patches: Patches) -> None:
    """Make `loader` yield data with `swap`, until `patches` are undone."""
    if data.example_key is None:
        patches.set(loader, "dataset", _Swapped(loader.dataset, swap))
        patches.set(loader, "worker_init_fn", partial(start_worker, loader.worker_init_fn))
    else:
        source = data.examples if swap.source is None else swap.source
        new = {old: source[key] for old, key in swap.pairs.items()}
        identify = partial(key_of, data.example_key)
        batched = loader.batch_sampler is not None
        patches.wrap(loader, "collate_fn", partial(_collate, new, identify, batched))


def private_loader(
    loader: DataLoader[Any], swap: Swap | None, data: TrainingData
) -> DataLoader[Any]:
    """A copy of `loader` with no tap and no lasting workers, and with `swap` if one is given."""
    own = copy.copy(loader)
    vars(own).pop("_get_iterator", None)
    vars(own).update(_iterator=None, persistent_workers=False)
    if swap is not None:
        swap_loader(own, swap, data, Patches())
    return own


class _Swapped:
    def __init__(self, dataset: Any, swap: Swap) -> None:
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


def _collate(
    new: dict[Any, Any], identify: Callable[[Any], Any], batched: bool, collate: Any, data: Any
) -> Any:
    items = [new.get(identify(item), item) for item in (data if batched else [data])]
    return collate(items if batched else items[0])
