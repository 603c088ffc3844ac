"""A shadow is a copy of the whole Trainer, so Lightning's own loops do its training."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from greenlet import getcurrent, greenlet
from torchmetrics import Metric

from torchstab import tags
from torchstab.callbacks.lightning.internals import Internals, forget_metric_ids
from torchstab.callbacks.lightning.namespaces import DualCheckpoint, both
from torchstab.callbacks.lightning.stand_ins import (
    SilentTrainer,
    off_rank_zero,
    share_bulk,
    silence,
)
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.shadows.original import State
from torchstab.shadows.shadow import Shadow

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

_DDP = both("strategies.DDPStrategy")
_MODULES = both("LightningModule")


class ShadowTrainer:
    """A `Replica` whose loops the engine calls, one phase at a time.

    Args:
        users: The user's trainer, between two phases.
        forker: Knows what not to copy.
        patches: The engine's patches, which the copy must not have.
        mirrored: The callbacks to copy.
        stand_in: Gives what takes the place of any other callback, or None.
        reads_metrics: Whether training can depend on what it logs.
    """

    def __init__(
        self,
        users: Internals,
        forker: Forker,
        patches: Patches,
        mirrored: Sequence[Callback],
        stand_in: Callable[[Callback], Callback | None],
        reads_metrics: bool,
    ) -> None:
        self._users = users
        self._pause = _Pause()
        self._paused: greenlet | None = None
        self._weakly_held = forker.weakly_held
        is_ddp = isinstance(users.trainer.strategy, _DDP)
        users.exclude_from(forker, is_ddp, patches)
        share_bulk(forker, users.trainer, mirrored)
        self.trainer = trainer = silence(forker(users.trainer), users.trainer)
        self.model = trainer.lightning_module
        self.mirrored = forker(list(mirrored))
        callbacks = [forker(c) if c in mirrored else stand_in(c) for c in trainer.users_callbacks]
        trainer.callbacks = [*filter(None, callbacks), self._pause]
        if isinstance(trainer.strategy, _DDP):
            trainer.strategy.configure_ddp()
        for part in self.model.modules():
            if isinstance(part, _MODULES):
                forget_metric_ids(part)
        if not (reads_metrics or "log" in vars(self.model)):
            trainer.skips_logging = True
            vars(self.model)["log"] = partial(_log_only_metrics, self.model.log)
        self.internals = Internals(trainer)
        self.internals.disown_decisions()

    @classmethod
    def of(cls, shadow: Shadow) -> ShadowTrainer:
        """The trainer of a shadow that is awake."""
        replica = shadow.replica
        assert isinstance(replica, cls)
        return replica

    @property
    def step_asked_rank(self) -> bool:
        """Whether the last phase read `is_global_zero` before the point of checkpoints."""
        return self._pause.step_asked_rank

    def run(self, phase: Callable[[], object], pause: bool = False) -> None:
        """Run a phase. With `pause`, only as far as the point where checkpoints are saved.

        The rest of the phase can change the model (the module's `on_train_batch_end`, a plateau
        scheduler), and a checkpoint must hold the shadow as it holds the model: before that.
        """
        self.internals.take_decisions(self._users)
        self.trainer.asked_rank = self._pause.step_asked_rank = False
        if self.trainer.lr_scheduler_configs:  # A plateau scheduler may follow a reading.
            readings = self._users.readings.items()
            self.internals.readings.update(item for item in readings if tags.is_ours(item[0]))
        if not pause:
            phase()
            return
        self._paused = self._pause.inside = greenlet(phase)
        try:
            self._paused.switch()
        finally:
            self._pause.inside = None
            if self._paused.dead:
                self._paused = None

    def resume(self) -> None:
        """Run the rest of a paused phase."""
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.switch()

    def state_dict(self) -> State:
        """The checkpoint that a run of its own would save."""
        with off_rank_zero():
            checkpoint = self.internals.dump_checkpoint()
        if "state_dict" not in checkpoint:  # A hook took it out, having saved it some other way.
            checkpoint["state_dict"] = self.model.state_dict()
        return checkpoint

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint. The loops' progress is the user's trainer's already."""
        with off_rank_zero():  # An optimizer keeps the tensors that it is given.
            self.internals.load_checkpoint(Forker()(dict(state)))

    def release(self) -> None:
        """Free all but the model at once: a trainer's cycles would wait for the collector."""
        if self._paused is not None:
            self._paused.throw()
            self._paused = None
        self.model.zero_grad()
        self.model.trainer = None
        if getattr(self.model.log, "func", None) is _log_only_metrics:
            del self.model.log
        for optimizer in self.trainer.optimizers:
            optimizer.state = type(optimizer.state)()
        self.mirrored.clear()
        vars(self.trainer.strategy).clear()
        vars(self.trainer).clear()


def _log_only_metrics(
    log: Callable[..., None], name: str, value: object, *args: object, **kwargs: object
) -> None:
    """Logging takes a fifth of a small model's step. But it also resets a torchmetrics metric."""
    if isinstance(value, Metric):
        log(name, value, *args, **kwargs)


class _Pause(DualCheckpoint):
    inside: greenlet | None = None
    step_asked_rank = False

    def _pause(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        assert isinstance(trainer, SilentTrainer)
        self.step_asked_rank, trainer.asked_rank = trainer.asked_rank, False
        if getcurrent() is self.inside:
            getcurrent().parent.switch()

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = _pause
