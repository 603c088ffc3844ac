"""A shadow is a copy of the whole Trainer, so Lightning's own loops do its training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from lightning.pytorch import Callback

from torchstab import tags
from torchstab.callbacks.lightning.internals import Internals, log_quickly
from torchstab.callbacks.lightning.mirroring import WatchedCallbacks
from torchstab.callbacks.lightning.namespaces import CHECKPOINTS, both
from torchstab.callbacks.lightning.stand_ins import off_rank_zero, share_bulk, silence
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.isolation.signals import DeferredSignals
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.original import State
from torchstab.shadows.phase import Phase, Work
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState

TrainerWork = Callable[[Shadow, "ShadowTrainer"], object]
_DDP = both("strategies.DDPStrategy")


class ShadowTrainer:
    """A `Replica` whose loops the engine calls, one phase at a time.

    Args:
        users: The user's trainer, between two phases.
        forker: Knows what not to copy.
        patches: The engine's patches, which the copy must not have.
        watched: Says which callbacks to copy, and which of the copies to run.
    """

    mirrored: list[Callback]

    def __init__(
        self, users: Internals, forker: Forker, patches: Patches, watched: WatchedCallbacks
    ) -> None:
        self._watched = watched
        self._users = users
        self._pause = _Pause()
        self._paused: greenlet | None = None
        self._weakly_held = forker.weakly_held
        is_ddp = isinstance(users.trainer.strategy, _DDP)
        users.exclude_from(forker, is_ddp, patches)
        share_bulk(forker, users.trainer)
        self.trainer = trainer = silence(forker(users.trainer), users.trainer)
        self.model = trainer.lightning_module
        if isinstance(trainer.strategy, _DDP):
            trainer.strategy.configure_ddp()
        self.internals = Internals(trainer)
        self.internals.become_shadow()
        if "log" not in vars(self.model):
            vars(self.model)["log"] = partial(log_quickly, self.model, self.model.log)
        self._copies = watched.mirroring.copy(watched.copied, forker)
        self._choose_callbacks()

    @classmethod
    def of(cls, shadow: Shadow) -> ShadowTrainer:
        """The trainer of a shadow that is awake."""
        assert isinstance(shadow.replica, cls)
        return shadow.replica

    @property
    def state(self) -> TrainingState:
        """See `Replica`."""
        return self.internals.state

    def start_fit(self) -> None:
        """Call `on_fit_start` of its copies of the user's callbacks, and of its module."""
        for callback in self._watched.starting:
            self._copies.by_id[id(callback)].on_fit_start(self.trainer, self.model)
        self.model.on_fit_start()

    def run(self, phase: Callable[[], object], pause: bool = False) -> None:
        """Run a phase. With `pause`, only as far as the point where checkpoints are saved.

        The rest of the phase can change the model (the module's `on_train_batch_end`, a plateau
        scheduler), and a checkpoint must hold the shadow as it holds the model: before that.
        """
        self.internals.take_decisions(self._users)
        if len(self.mirrored) != len(self._watched.mirroring.mirrored):
            self._choose_callbacks()
        if self.trainer.lr_scheduler_configs:  # A plateau scheduler may follow a reading.
            readings = self._users.readings.items()
            self.internals.readings.update(item for item in readings if tags.is_ours(item[0]))
        if pause:
            self._paused = self._pause.inside = greenlet(phase)
            self._paused.switch()
        else:
            phase()

    def resume(self) -> None:
        """Run the rest of a paused phase."""
        if self._paused:  # A greenlet is false once it has ended.
            self._paused.switch()

    def state_dict(self) -> State:
        """The checkpoint that a run of its own would save."""
        with off_rank_zero():
            checkpoint = self.internals.dump_checkpoint()
        if "state_dict" not in checkpoint:  # A hook took it out, having saved it some other way.
            checkpoint["state_dict"] = self.model.state_dict()
        return checkpoint

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint. The loops' progress is the user's trainer's already."""
        for callback in self._watched.copied:  # It was mirrored by the time of the checkpoint.
            if callback.state_key in state.get("callbacks", ()):
                self._watched.mirroring.add(callback)
        self._choose_callbacks()
        with off_rank_zero():  # An optimizer keeps the tensors that it is given.
            self.internals.load_checkpoint(Forker()(dict(state)))

    def release(self) -> None:
        """Free all but the model at once: a trainer's cycles would wait for the collector."""
        if self._paused:
            self._paused.throw()
        self.model.zero_grad()
        self.model.trainer = None
        if getattr(self.model.log, "func", None) is log_quickly:
            del self.model.log
        for optimizer in self.trainer.optimizers:
            optimizer.state = type(optimizer.state)()
        self.mirrored.clear()
        self._copies.release()
        vars(self.trainer.strategy).clear()
        vars(self.trainer).clear()

    def _choose_callbacks(self) -> None:
        self.mirrored = [self._copies.by_id[id(c)] for c in self._watched.mirroring.mirrored]
        self.trainer.callbacks = [*self._watched.callbacks_for(self._copies), self._pause]


class _Pause(*CHECKPOINTS):  # type: ignore[misc]
    """Called where `ModelCheckpoint` is. It pauses the greenlet that is in `inside`, once."""

    inside: greenlet | None = None

    def _pause(self, *args: object, **kwargs: object) -> None:
        if getcurrent() is self.inside:
            self.inside = None
            getcurrent().parent.switch()

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = _pause


class LightningPhase(Phase):
    """A `Phase`, in the middle of which a checkpoint may need the shadows.

    `after_turns` is called each time that all the shadows have had a turn.
    """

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
