"""The device on which each tensor of a batch is given to the user's `loss=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, combinations, islice
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from torchstab.data.batches import BatchContents, Path, map_leaves
from torchstab.isolation.copying import copy_batch

Devices = dict[Path, torch.device]

_MOST_TRIES = 32


class Placement:
    """Moves each tensor of a batch to where the user's step gets it, if `loss=` works there.

    Otherwise, as before the first step or where the step moves the batch itself, the tensors go to
    the model's device. Those that `loss=` cannot take there stay behind: an RNN's lengths, say.
    """

    def __init__(self) -> None:
        self._in_step: Devices | None = None
        self._chosen: Devices | None = None

    def note_step(self, batch: Any) -> None:
        """The user's step is about to get `batch`."""
        if self._in_step is None:
            self._in_step, self._chosen = _devices(batch), None

    def move(self, batch: Any, device: torch.device, loss: Callable[[Any], Any]) -> Any:
        """A batch from the loader, ready for the `loss` of a model on `device`."""
        if self._chosen is None:
            choices = list(islice(self._choices(_devices(batch), device), _MOST_TRIES))
            is_settled = all(choice == choices[0] for choice in choices)
            working = (choice for choice in choices if is_settled or _works(loss, batch, choice))
            self._chosen = next(working, None)
        return _moved(batch, self._chosen or dict.fromkeys(_devices(batch), device))

    def _choices(self, loaded: Devices, device: torch.device) -> Iterator[Devices]:
        if self._in_step and self._in_step.keys() & loaded.keys():
            yield self._in_step
        elsewhere = [path for path in loaded if loaded[path] != device]
        few = chain.from_iterable(combinations(elsewhere, count) for count in (1, 2, 3))
        for behind in chain([[], elsewhere], few):
            yield {path: loaded[path] if path in behind else device for path in loaded}


def _devices(batch: Any) -> Devices:
    leaves = BatchContents(batch).leaves.items()
    return {path: leaf.device for path, leaf in leaves if isinstance(leaf, Tensor)}


def _moved(batch: Any, devices: Devices) -> Any:
    if not devices:
        return batch
    usual = mode(devices.values())  # For the tensors of a list that is longer in this batch.

    def move(path: Path, leaf: Any) -> Any:
        return leaf.to(devices.get(path, usual)) if isinstance(leaf, Tensor) else leaf

    return map_leaves(batch, move)


def _works(loss: Callable[[Any], Any], batch: Any, devices: Devices) -> bool:
    with suppress(Exception):
        loss(_moved(copy_batch(batch), devices))
        return True
    return False
