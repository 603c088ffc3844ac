"""One batch, as each shadow should get it."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchstab.data.variants import Variant
from torchstab.isolation.copying import copy_batch
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.sizing import gradient_hooks


class Versions:
    """Each shadow's version of one batch. Make it before the model can change it in place.

    Args:
        batch: The model's batch.
        variants: Of the shadows that lack some of its examples.
        shadows: All that may ask for their version.
        weights: Under DDP, what each one's gradient counts for in this process, if not 1.
    """

    def __init__(
        self,
        batch: Any,
        variants: Mapping[Shadow, Variant],
        shadows: Collection[Shadow],
        weights: Mapping[Shadow, float],
    ) -> None:
        self._variants, self._weights = variants, weights
        is_needed = any(one not in variants or variants[one].batch is None for one in shadows)
        self._batch = copy_batch(batch) if is_needed else None

    def take(self, shadow: Shadow) -> Any:
        """`shadow`'s batch, which is then its own to change. Each shadow takes it once."""
        variant = self._variants.get(shadow)
        return copy_batch(self._batch) if variant is None else variant.of(self._batch)

    def weighted(self, shadow: Shadow) -> AbstractContextManager[None]:
        """`shadow` must train on its batch inside this, which scales its gradients."""
        if (weight := self._weights.get(shadow, 1)) == 1:
            return nullcontext()
        return gradient_hooks(shadow.model, lambda grad: None if grad is None else grad * weight)
