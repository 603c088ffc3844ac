"""Giving a shadow its versions of the batches of one optimizer step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import accelerate.optimizer
from accelerate.utils import is_lomo_available

from torchstab.callbacks.huggingface.shadow_trainer import ShadowTrainer
from torchstab.isolation.patches import Patches
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.versions import Versions

_has_lomo = cache(is_lomo_available)
"""accelerate searches the disk for this package in every step of an optimizer."""


def take_step(shadow: Shadow, replica: ShadowTrainer, batches: Sequence[Versions]) -> None:
    """Have `replica`, which trains `shadow`, take one optimizer step on its own `batches`."""
    waiting, patches = iter(batches), Patches()

    def weighted(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with next(waiting).weighted(shadow):
            return training_step(*args, **kwargs)

    patches.wrap(replica.trainer, "training_step", weighted)
    patches.set(accelerate.optimizer, "is_lomo_available", _has_lomo)
    try:
        replica.step([batch.take(shadow) for batch in batches])
    finally:
        patches.undo()
