"""A loader over swapped data, made the direct way: what shadows are checked against."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from torchstab.data.fetching import fetch
from torchstab.data.tap import start_worker
from torchstab.data.training import TrainingData, key_of
from torchstab.patches import Patches
from torchstab.swaps import Swap


def swap_loader(loader: DataLoader[Any], swap: Swap, data: TrainingData, patches: Patches) -> None:
    """Make `loader` yield data with `swap`, which has no source, until `patches` are undone."""
    if data.example_key is None:
        patches.set(loader, "dataset", _Reindexed(loader.dataset, swap))
        patches.set(loader, "worker_init_fn", partial(start_worker, loader.worker_init_fn))
    else:
        new = {old: data.examples[key] for old, key in swap.pairs.items()}
        identify = partial(key_of, data.example_key)
        batched = loader.batch_sampler is not None
        patches.wrap(loader, "collate_fn", partial(_collate, new, identify, batched))


class _Reindexed:
    def __init__(self, dataset: Any, swap: Swap) -> None:
        self.dataset = dataset
        self._pairs = swap.pairs

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self._moved(index)]

    def __getitems__(self, indices: Any) -> Any:
        return fetch(self.dataset, self._moved(indices))

    def _moved(self, index: Any) -> Any:
        if isinstance(index, list):
            return [self._moved(one) for one in index]
        return self._pairs.get(int(index), index)


def _collate(
    new: dict[Any, Any], identify: Callable[[Any], Any], batched: bool, collate: Any, data: Any
) -> Any:
    items = [new.get(identify(item), item) for item in (data if batched else [data])]
    return collate(items if batched else items[0])
