"""Tapping the trainer's loaders, and putting together each shadow's version of a batch."""

from __future__ import annotations

from typing import Any

from torchstab.callbacks.lightning.internals import Internals
from torchstab.data.loaders import dataset_of
from torchstab.data.tap import Tap
from torchstab.data.variants import Variant
from torchstab.isolation.copying import copy_batch
from torchstab.studies.session import Session


class Feeder:
    """Has a tap on every training loader that reads the swapped data set.

    Args:
        internals: Of the user's trainer.
        session: Has the swaps.
        position: Of the loader to swap in, among the training loaders.
    """

    def __init__(self, internals: Internals, session: Session, position: int) -> None:
        self._internals = internals
        self._session = session
        self._position = position
        self._taps: dict[int, Tap] = {}

    def tap(self) -> None:
        """Tap the loaders that Lightning has just built, and is about to iterate."""
        self.remove()
        combined = self._internals.loaders
        assert combined.limits is not None
        loaders = combined.flattened
        if self._position >= len(loaders):
            raise ValueError(
                f"loader={self._position} is out of range: training has {len(loaders)} loader(s)."
            )
        chosen = loaders[self._position]
        limit = None if self._internals.trainer.fast_dev_run else combined.limits[self._position]
        taps = {id(chosen): self._session.tap(chosen, limit if isinstance(limit, int) else None)}
        # A swap changes the dataset, and so every loader that reads it.
        for position, loader in enumerate(loaders):
            if dataset_of(loader) is dataset_of(chosen):
                if id(loader) not in taps:
                    taps[id(loader)] = self._session.tap(loader)
                self._taps[position] = taps[id(loader)]

    def remove(self) -> None:
        """Leave the loaders as they were."""
        while self._taps:
            self._taps.popitem()[1].remove()

    def variants(self, batch: Any) -> dict[int, Variant]:
        """The variants of a whole training batch, by the position of their swap."""
        parts = self._internals.split_batch(batch)
        found: dict[int, dict[int, Variant]] = {}
        for place, tap in self._taps.items():
            if parts[place] is not None or len(parts) == 1:  # None pads a loader that has ended.
                for position, variant in tap.variants(parts[place]).items():
                    found.setdefault(position, {})[place] = variant
        if parts[0] is batch and len(parts) == 1:
            return {position: own[0] for position, own in found.items()}
        return {position: self._joined(parts, own) for position, own in found.items()}

    def _joined(self, parts: list[Any], own: dict[int, Variant]) -> Variant:
        batches = [
            own[i].of(part) if i in own else copy_batch(part) for i, part in enumerate(parts)
        ]
        fault = next((variant.fault for variant in own.values() if variant.fault), None)
        hits = sum(variant.hits for variant in own.values())
        share, filled = sum(variant.share for variant in own.values()) / len(own), None
        if any(variant.filled for variant in own.values()):
            filled = self._joined(parts, {i: one.filled or one for i, one in own.items()})
        return Variant(hits, self._internals.join_batch(batches), fault, None, share, filled)
