"""Bringing results back from `ddp_spawn`, which trains in other processes."""

from __future__ import annotations

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torchstab.callbacks.base import ShadowCallback

_callbacks: weakref.WeakValueDictionary[str, ShadowCallback] = weakref.WeakValueDictionary()


def register(callback: ShadowCallback) -> str:
    """An address at which this process's `callback` can be found from a child's copy of it."""
    address = uuid.uuid4().hex
    _callbacks[address] = callback
    return address


def send_home(trainer: Any, callbacks: Sequence[ShadowCallback]) -> None:
    """Add the callbacks' results to what Lightning's launcher returns to the parent process."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        collect: Callable[[Any], dict[str, Any]] = launcher.get_extra_results
        # A forked child can hold what cannot be pickled, so its models stay behind.
        parcel = _Parcel(callbacks, with_models=launcher._start_method == "spawn")
        launcher.get_extra_results = lambda trainer: collect(trainer) | {"torchstab": parcel}


class _Parcel:
    """Unpickling this delivers it. No hook runs in the parent, so nothing else could."""

    def __init__(self, callbacks: Sequence[ShadowCallback], with_models: bool) -> None:
        self._callbacks = callbacks
        self._with_models = with_models

    def __reduce__(self) -> tuple[Any, ...]:
        results = {
            callback.address: callback.results(self._with_models) for callback in self._callbacks
        }
        # The launcher's pipe is read only after this process ends, so it must carry little.
        with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
            torch.save(results, file)
        return _deliver, (file.name,)


def _deliver(path: str) -> None:
    results = torch.load(path, map_location="cpu", weights_only=False)
    os.remove(path)
    group = [_callbacks[address] for address in results if address in _callbacks]
    for callback in group:
        vars(callback).update(results[callback.address], companions=group)
