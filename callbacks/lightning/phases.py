"""Running one phase of Lightning's loop for the model, and then for each shadow."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stacking import Stacking
from torchstab.callbacks.lightning.stand_ins import off_rank_zero
from torchstab.isolation.signals import DeferredSignals
from torchstab.isolation.surroundings import Mark
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.versions import Versions

Work = Callable[[Shadow, ShadowTrainer], object]


class Reach(Enum):
    """How far the shadows have come in a phase."""

    NOT_BEGUN = auto()
    SOME = auto()
    """They are on their way, or an exception has left them scattered."""
    CHECKPOINT = auto()
    """All wait at the point where checkpoints are saved."""
    END = auto()


class Phase:
    """A stretch of the loop that the model is in, and that the shadows still have to do.

    Args:
        lockstep: Has the shadows.
        work: Does the stretch for one shadow.
    """

    def __init__(self, lockstep: Lockstep, work: Work) -> None:
        self._lockstep = lockstep
        self._work = work
        self._start: Mark | None = None
        self.reach = Reach.NOT_BEGUN

    @property
    def is_in_step(self) -> bool:
        """Whether the shadows have got at least as far as the point where checkpoints are saved."""
        return self.reach in (Reach.CHECKPOINT, Reach.END)

    def mark(self) -> None:
        """The shadows start the phase from the surroundings of this instant."""
        self._start = self._lockstep.mark()

    def catch_up(self) -> None:
        """Bring the shadows to the point where checkpoints are saved."""
        if self.reach is Reach.NOT_BEGUN:
            self._advance(partial(self._run, pause=True), Reach.CHECKPOINT)

    def complete(self) -> None:
        """Bring the shadows to the end of the phase."""
        if self.reach is Reach.NOT_BEGUN:
            self._advance(partial(self._run, pause=False), Reach.END)
        elif self.reach is Reach.CHECKPOINT:
            self._advance(lambda shadow: ShadowTrainer.of(shadow).resume(), Reach.END)

    def _advance(self, work: Callable[[Shadow], None], goal: Reach) -> None:
        def turn(shadow: Shadow) -> None:
            # A hook ends an epoch early with StopIteration. The user's loop decides that.
            with suppress(StopIteration):
                work(shadow)

        with DeferredSignals(), off_rank_zero():
            has_begun, self.reach = self.reach is not Reach.NOT_BEGUN, Reach.SOME
            self._follow(turn, has_begun)
            self.reach = goal

    def _follow(self, turn: Callable[[Shadow], None], has_begun: bool) -> None:
        self._start = self._lockstep.follow(self._start, turn)

    def _run(self, shadow: Shadow, pause: bool) -> None:
        trainer = ShadowTrainer.of(shadow)
        trainer.run(partial(self._work, shadow, trainer), pause)


class StepPhase(Phase):
    """One training batch, which a stack may take for the folds."""

    versions: Versions

    def __init__(self, lockstep: Lockstep, work: Work, stacking: Stacking) -> None:
        super().__init__(lockstep, work)
        self._stacking = stacking

    def _follow(self, turn: Callable[[Shadow], None], has_begun: bool) -> None:
        if has_begun or self._start is None:
            super()._follow(turn, has_begun)
            return
        self._start = self._lockstep.follow(self._start, turn)
        self._stacking.finish()
