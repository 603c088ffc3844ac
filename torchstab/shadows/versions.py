"""One batch, as each shadow should get it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchstab.isolation.copying import copy_batch
from torchstab.shadows.shadow import Shadow


class Versions:
    """Make it before the model's turn, which may change the batch in place.

    Args:
        batch: The model's batch.
        swapped: The batches of the shadows whose swap it meets.
        shadows: All that will ask for their version.
    """

    def __init__(
        self, batch: Any, swapped: Mapping[Shadow, Any], shadows: Sequence[Shadow]
    ) -> None:
        self._swapped = swapped
        self._waiting = sum(shadow not in swapped for shadow in shadows)
        self._unswapped = copy_batch(batch) if self._waiting else None

    def take(self, shadow: Shadow) -> Any:
        """`shadow`'s batch, which is then its own to change. Each shadow takes it once."""
        if shadow in self._swapped:
            return self._swapped[shadow]
        self._waiting -= 1
        return copy_batch(self._unswapped) if self._waiting else self._unswapped

    def peek(self, shadow: Shadow) -> Any:
        """`shadow`'s batch, to read only, before it is taken."""
        return self._swapped.get(shadow, self._unswapped)
