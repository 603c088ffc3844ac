"""A phase of Lightning's loop, in the middle of which a checkpoint may need the shadows."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stand_ins import off_rank_zero
from torchstab.isolation.signals import DeferredSignals
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.phase import Phase, Work
from torchstab.shadows.shadow import Shadow

TrainerWork = Callable[[Shadow, ShadowTrainer], object]


class LightningPhase(Phase):
    """See `Phase`. `after_turns` is called each time that all the shadows have had a turn."""

    def __init__(
        self, lockstep: Lockstep, work: TrainerWork, after_turns: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(lockstep, partial(_run, work, pause=False))
        self._until_saving: Work | None = partial(_run, work, pause=True)
        self._after_turns = after_turns

    def catch_up(self) -> None:
        """Bring the shadows to the point where checkpoints are saved, and have them wait there."""
        if (work := self._until_saving) is not None:
            with DeferredSignals():
                self._work = _resume
                self._follow(work)
                self.is_in_step = True

    def _follow(self, work: Work) -> None:
        self._until_saving = None
        with off_rank_zero():
            super()._follow(work)
            self._after_turns()


def _run(work: TrainerWork, shadow: Shadow, pause: bool) -> None:
    trainer = ShadowTrainer.of(shadow)
    # A hook ends an epoch early with StopIteration. The user's loop decides that.
    with suppress(StopIteration):
        trainer.run(partial(work, shadow, trainer), pause)


def _resume(shadow: Shadow) -> None:
    with suppress(StopIteration):
        ShadowTrainer.of(shadow).resume()
