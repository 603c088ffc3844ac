"""Making a loader yield the batches of one shadow in the place of the model's.

It is what `verify` checks shadows against, and what a shadow gets if its own code reads the
training set.
"""

from __future__ import annotations

from functools import partial
from typing import Any, cast

from torch.utils.data import DataLoader

from torchstab.data.edits import Demand, Replacing
from torchstab.data.fetching import fetch, reads_in_batches
from torchstab.data.loaders import has_stages, source_of, untapped_copy
from torchstab.data.reloads import edits_for
from torchstab.data.tap import Tap, iterator_of_bundles, start_worker, unbundling
from torchstab.data.training import TrainingData
from torchstab.data.variants import Bundle, SwappingCollate
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.isolation.torch_internals import MAKES_LOADER_ITERATOR
from torchstab.swaps import DataChange, LeaveOut


def swap_loader(
    loader: Any, change: DataChange, data: TrainingData, patches: Patches, demand: Demand
) -> None:
    """Make `loader` yield data with `change`, until `patches` are undone.

    `demand` says when a batch that lacks rows is filled up.
    """
    source = source_of(loader)
    if has_stages(data.outer_loader):
        raise UnsupportedSetupError(
            f"A {type(data.outer_loader).__name__} with stages of its own is swapped only on "
            f"its way to the step. Move its stages into the data set."
        )
    if isinstance(change, LeaveOut):
        iterate = partial(_iterate, source, change, data, demand)
        patches.wrap(source, MAKES_LOADER_ITERATOR, iterate)
    elif data.is_stream:
        # The collate function is replaced, which leaves the iterator free for a study to patch.
        build = SwappingCollate(source, [change], data, demand)
        patches.set(source, "collate_fn", partial(_collate, build))
    else:
        (replacing,) = edits_for(source.dataset, [change], data)
        patches.set(source, "dataset", _Swapped(source.dataset, cast(Replacing, replacing)))
        patches.set(source, "worker_init_fn", partial(start_worker, source.worker_init_fn))


def private_loader(
    loader: Any, change: DataChange | None, data: TrainingData, demand: Demand
) -> DataLoader[Any]:
    """A copy of `loader`'s DataLoader with no tap and no lasting workers, and with any `change`."""
    own = untapped_copy(source_of(loader))
    if change is not None:
        swap_loader(own, change, data, Patches(), demand)
    return own


class SubstitutingTap(Tap):
    """Makes a loader yield its one shadow's batches in the place of its own, until `remove`.

    Unlike `swap_loader`, it is safe where a thread reads from the loader while training runs.
    """

    def _unbundle(self, own: object, bundle: Bundle) -> Any:
        return _shadows_batch(bundle)


def _iterate(
    source: DataLoader[Any], change: LeaveOut, data: TrainingData, demand: Demand, make: Any
) -> Any:
    iterator = iterator_of_bundles(source, make, [change], data, demand)
    return unbundling(iterator, lambda fetch: _shadows_batch(fetch()))


def _collate(build: SwappingCollate, examples: Any) -> Any:
    return _shadows_batch(build(examples))


def _shadows_batch(bundle: Bundle) -> Any:
    variant = bundle.variants.get(0)
    if variant is not None and variant.fault is not None:
        raise ValueError(f"A shadow's batch cannot be built ({variant.fault}).")
    return bundle.batch if variant is None else variant.of(bundle.batch)


class _Swapped:
    """A data set with a swap. Hooks that get or set its attributes reach the data set's own."""

    dataset: Any
    _swap: Replacing

    def __init__(self, dataset: Any, swap: Replacing) -> None:
        # A loader uses `__getitems__` only if it is not None.
        read_batch = self._read_batch if reads_in_batches(dataset) else None
        vars(self).update(dataset=dataset, _swap=swap, __getitems__=read_batch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.dataset, name, value)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if self._swap.source is not None and int(index) in self._swap.pairs:
            return self._swap.source[self._swap.pairs[int(index)]]
        return self.dataset[self._moved(index)]

    def _read_batch(self, indices: Any) -> Any:
        if self._swap.source is not None:
            return [self[index] for index in indices]
        return fetch(self.dataset, self._moved(indices))

    def _moved(self, index: Any) -> Any:
        if isinstance(index, list):
            return [self._moved(one) for one in index]
        return self._swap.pairs.get(int(index), index)
