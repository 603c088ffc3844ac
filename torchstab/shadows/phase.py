"""A stretch of a training loop: the model does it first, and then each shadow catches up."""

from __future__ import annotations

from torchstab.isolation.signals import DeferredSignals
from torchstab.isolation.surroundings import Mark
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Work


class Phase:
    """Call `mark`, let the model work, and call `complete`.

    Args:
        lockstep: Has the shadows. Its `begin`, or for a batch its `meet`, comes before `mark`.
        work: Does the stretch for one shadow.

    Attributes:
        start: The surroundings that the shadows' next turns start from.
        is_in_step: Whether the shadows have come as far as the model.
    """

    def __init__(self, lockstep: Lockstep, work: Work) -> None:
        self.start: Mark | None = None
        self.is_in_step = False
        self._lockstep, self._work = lockstep, work

    def mark(self) -> None:
        """The model's turn begins."""
        self.start = self._lockstep.mark()

    def complete(self, is_needed: bool = True) -> None:
        """Bring the shadows to the end of the phase, unless they can do without it."""
        if is_needed:
            with DeferredSignals():  # A checkpoint that is saved on a signal finds them in step.
                self.is_in_step = False
                self._follow(self._work)
                self.is_in_step = True
        self._lockstep.end()

    def _follow(self, work: Work) -> None:
        self.start = self._lockstep.follow(self.start, work)
