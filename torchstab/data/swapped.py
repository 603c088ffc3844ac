"""A loader over swapped data, made the direct way.

It is what `verify` checks shadows against, and what a shadow gets if its own code reads the
training set.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from torchstab.data.fetching import fetch
from torchstab.data.loaders import has_stages, source_of, untapped_copy
from torchstab.data.reloads import Replacing, in_indices_of
from torchstab.data.rows import Rows
from torchstab.data.streams import KeyOf, example_in, in_place_of
from torchstab.data.tap import start_worker
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.swaps import Swap


def swap_loader(loader: Any, swap: Swap, data: TrainingData, patches: Patches) -> None:
    """Make `loader` yield data with `swap`, until `patches` are undone."""
    source = source_of(loader)
    if data.key_of is None:
        (replacing,) = in_indices_of(source.dataset, [swap], data)
        patches.set(source, "dataset", _Swapped(source.dataset, replacing))
        patches.set(source, "worker_init_fn", partial(start_worker, source.worker_init_fn))
    elif has_stages(data.outer_loader):
        raise UnsupportedSetupError(
            f"A {type(data.outer_loader).__name__} with stages of its own is swapped only on "
            f"its way to the step. Move its stages into the data set."
        )
    else:
        examples = data.examples if swap.source is None else swap.source
        new = {old: examples[key] for old, key in swap.pairs.items()}
        batched = source.batch_sampler is not None
        patches.wrap(source, "collate_fn", partial(_collate, new, data.key_of, batched, data.rows))


def private_loader(loader: Any, swap: Swap | None, data: TrainingData) -> DataLoader[Any]:
    """A copy of `loader`'s DataLoader with no tap and no lasting workers, and with any `swap`."""
    own = untapped_copy(source_of(loader))
    if swap is not None:
        swap_loader(own, swap, data, Patches())
    return own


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


def _collate(
    new: dict[Any, Any], key_of: KeyOf, batched: bool, rows: Rows | None, collate: Any, data: Any
) -> Any:
    items = rows.of(data) if rows else data if batched else [data]
    items = [in_place_of(item, new.get(key_of(item), example_in(item))) for item in items]
    return collate(rows(items) if rows else items if batched else items[0])
