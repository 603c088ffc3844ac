"""Tapping the trainer's loaders, and dealing each batch to the shadows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_unflatten

from torchstab.data.tap import Tap
from torchstab.data.variants import Variant
from torchstab.isolation.copying import copy_batch
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow


class Feeder:
    """Holds the batch of the step in progress, as each shadow should get it.

    Args:
        trainer: The user's trainer.
        lockstep: Has the swaps.
        position: Of the loader to swap in, among the training loaders.
    """

    def __init__(self, trainer: Any, lockstep: Lockstep, position: int) -> None:
        self._trainer = trainer
        self._lockstep = lockstep
        self._position = position
        self._taps: dict[int, Tap] = {}
        self._variants: dict[int, dict[int, Variant]] = {}
        self._pristine: list[Any] = []
        self._done = False

    def tap(self) -> None:
        """Tap the loaders that Lightning has just built, and is about to iterate."""
        self.remove()
        trainer = self._trainer
        combined = trainer.fit_loop._combined_loader
        loaders = combined.flattened
        if self._position >= len(loaders):
            raise ValueError(
                f"loader={self._position} is out of range: training has {len(loaders)} loader(s)."
            )
        chosen = loaders[self._position]
        limit = None if trainer.fast_dev_run else combined.limits[self._position]
        taps = {id(chosen): self._lockstep.tap(chosen, limit if isinstance(limit, int) else None)}
        # A swap changes the dataset, and so every loader that reads it.
        for position, loader in enumerate(loaders):
            if getattr(loader, "dataset", None) is chosen.dataset:
                if id(loader) not in taps:
                    taps[id(loader)] = self._lockstep.tap(loader)
                self._taps[position] = taps[id(loader)]

    def remove(self) -> None:
        """Leave the loaders as they were."""
        while self._taps:
            self._taps.popitem()[1].remove()
        self.clear()

    def take(self, batch: Any, done: bool) -> None:
        """The main model is about to get `batch`. `done` says that it is the epoch's last."""
        parts = self._spec.flatten_up_to(batch)
        self._variants, self._done = {}, done
        for place, tap in self._taps.items():
            if parts[place] is not None or len(parts) == 1:  # None pads a loader that has ended.
                for position, variant in tap.variants(parts[place]).items():
                    self._variants.setdefault(position, {})[place] = variant
        self._lockstep.deal({at: list(own.values()) for at, own in self._variants.items()})
        # Hooks and steps may change a batch in place.
        self._pristine = list(map(copy_batch, parts)) if self._lockstep.awake else []

    def fetcher(self, shadow: Shadow) -> Fetcher:
        """What gives `shadow`'s loop its version of the batch."""
        own = self._variants.get(self._lockstep.shadows.index(shadow), {})
        is_last = shadow is self._lockstep.awake[-1]
        parts = [
            own[place].batch if place in own else part if is_last else copy_batch(part)
            for place, part in enumerate(self._pristine)
        ]
        batch = tree_unflatten(parts, self._spec)
        return Fetcher(lambda: ((batch, 0, 0), self._done))

    def clear(self) -> None:
        """The step is over."""
        self._variants, self._pristine = {}, []

    @property
    def _spec(self) -> Any:
        return self._trainer.fit_loop._combined_loader._spec


class Fetcher:
    """As much of Lightning's data fetcher as one training step uses."""

    def __init__(self, fetch: Callable[[], tuple[Any, bool]]) -> None:
        self._fetch = fetch
        self.done = False

    def __next__(self) -> Any:
        fetched, self.done = self._fetch()
        return fetched
