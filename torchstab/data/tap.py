"""The tap on a loader: it yields what it always did, and the shadows' variants arrive beside."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import (
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from torchstab.data.training import TrainingData
from torchstab.data.variants import Bundle, SwappingCollate, SwappingDataset, Variant
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.patches import Patches
from torchstab.swaps import Swap


def require_tappable(loader: object, who: str, has_example_key: bool) -> None:
    """Raise unless examples can be swapped in what `loader` yields."""
    if not isinstance(loader, DataLoader):
        raise UnsupportedSetupError(
            f"{who} cannot swap an example in a {type(loader).__name__}, which does not say which "
            f"examples a batch holds. Train from a torch.utils.data.DataLoader."
        )
    if type(loader)._get_iterator is not DataLoader._get_iterator:
        raise UnsupportedSetupError(
            f"{who} cannot swap an example in a {type(loader).__name__}, which brings its own "
            f"iterator. Train from a plain torch.utils.data.DataLoader."
        )
    if isinstance(loader.dataset, IterableDataset) and not has_example_key:
        raise UnsupportedSetupError(
            f"{who} cannot swap an example in an IterableDataset, which has no indices. "
            f"Pass example_key= to say how an example is identified, or use a map-style Dataset."
        )
    if loader._iterator is not None and not isinstance(loader._iterator, _Unbundling):
        raise UnsupportedSetupError(
            f"{who} cannot reach this loader's persistent workers, which started before training "
            f"did. Train from a new DataLoader that has not been iterated."
        )


class Tap:
    """Makes one loader build the variants for `swaps`, until `remove`."""

    def __init__(self, loader: DataLoader[Any], swaps: Sequence[Swap], data: TrainingData) -> None:
        self.loader = loader
        self._swaps = swaps
        self._data = data
        self._iterators: weakref.WeakSet[_Unbundling] = weakref.WeakSet()
        self._newest: deque[Bundle] = deque()  # Outlives `next(iter(loader))`'s iterator.
        self._patches = Patches()
        self._patches.set(loader, "_get_iterator", self._iterate)

    def variants(self, batch: object) -> dict[int, Variant]:
        """The variants that were built with `batch`, by the position of their swap."""
        for bundles in (self._newest, *(iterator.bundles for iterator in self._iterators)):
            for waiting, bundle in enumerate(bundles):
                if bundle.batch is batch:
                    for _ in range(waiting + 1):
                        bundles.popleft()
                    return bundle.variants
        raise UnsupportedSetupError(
            f"This batch is not one that the {type(self.loader).__name__} built, so shadows cannot "
            f"get theirs the same way. Change batches in collate_fn or in the training step, not "
            f"between the loader and the step."
        )

    def remove(self) -> None:
        """Stop the tapped workers, and leave the loader as it was."""
        self._patches.undo()
        for iterator in self._iterators:
            if isinstance(iterator, _MultiProcessingDataLoaderIter):
                iterator._shutdown_workers()
        if isinstance(self.loader._iterator, _Unbundling):
            self.loader._iterator = None

    def _iterate(self) -> Any:
        loader, data = self.loader, self._data
        parts = (loader.dataset, loader.collate_fn, self._swaps, loader.batch_sampler is not None)
        tapped = copy.copy(loader)
        if data.example_key is not None:
            own = [swap for swap in self._swaps if swap.source is None]
            known = {key: data.examples[key] for swap in own for key in swap.replacements}
            tapped.collate_fn = SwappingCollate(*parts, data.example_key, known)
        else:
            vars(tapped)["dataset"] = SwappingDataset(*parts)
            tapped.collate_fn = _as_it_is
            tapped.worker_init_fn = partial(start_worker, loader.worker_init_fn)
        iterator = (_WorkersIterator if loader.num_workers else _InProcessIterator)(tapped)
        self._iterators.add(iterator)
        self._newest = iterator.bundles
        return iterator


class _Unbundling:
    def __init__(self, loader: DataLoader[Any]) -> None:
        # Trainers read one batch ahead. A consumer that never asks for variants must not pile up.
        self.bundles: deque[Bundle] = deque(maxlen=3)
        super().__init__(loader)  # type: ignore[call-arg]

    def __next__(self) -> Any:
        self.bundles.append(super().__next__())  # type: ignore[misc]
        return self.bundles[-1].batch


class _InProcessIterator(_Unbundling, _SingleProcessDataLoaderIter):
    pass


class _WorkersIterator(_Unbundling, _MultiProcessingDataLoaderIter):
    pass


def _as_it_is(bundle: Any) -> Any:
    return bundle


def start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Put the user's dataset, not its wrapper, in `get_worker_info()`, then run their function."""
    worker: Any = get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)
    if user_init is not None:
        user_init(worker_id)
