"""A shadow is a copy of the whole Trainer, so Lightning's own loops do its training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from torchstab import tags
from torchstab.callbacks.lightning.internals import (
    Internals,
    forget_metric_ids,
    readings_of,
    running_hook,
    state_of,
)
from torchstab.callbacks.lightning.namespaces import DualCheckpoint, both
from torchstab.callbacks.lightning.stand_ins import off_rank_zero, share_bulk, silence
from torchstab.callbacks.lightning.watched import WatchedCallbacks
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.shadows.original import State
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule

_DDP = both("strategies.DDPStrategy")
_MODULES = both("LightningModule")


class ShadowTrainer:
    """A `Replica` whose loops the engine calls, one phase at a time.

    Args:
        users: The user's trainer, between two phases.
        forker: Knows what not to copy.
        patches: The engine's patches, which the copy must not have.
        watched: Says which callbacks to copy, and which of the copies to run.
    """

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
        for part in self.model.modules():
            if isinstance(part, _MODULES):
                forget_metric_ids(part)
        self.internals = Internals(trainer)
        self.internals.disown_decisions()
        if "log" not in vars(self.model):
            vars(self.model)["log"] = partial(_log_quickly, self.model, self.model.log)
        self._copies = watched.mirroring.copy(watched.copied, forker)
        self.mirrored: list[Callback] = []
        self._choose_callbacks()

    @classmethod
    def of(cls, shadow: Shadow) -> ShadowTrainer:
        """The trainer of a shadow that is awake."""
        replica = shadow.replica
        assert isinstance(replica, cls)
        return replica

    @property
    def state(self) -> TrainingState:
        """See `Replica`."""
        return state_of(self.trainer)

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
        for callback in self._watched.copied:  # It was mirrored by the time of the checkpoint.
            if callback.state_key in state.get("callbacks", ()):
                self._watched.mirroring.add(callback)
        self._choose_callbacks()
        with off_rank_zero():  # An optimizer keeps the tensors that it is given.
            self.internals.load_checkpoint(Forker()(dict(state)))

    def release(self) -> None:
        """Free all but the model at once: a trainer's cycles would wait for the collector."""
        if self._paused is not None:
            self._paused.throw()
            self._paused = None
        self.model.zero_grad()
        self.model.trainer = None
        if getattr(self.model.log, "func", None) is _log_quickly:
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


def _log_quickly(
    module: LightningModule,
    log: Callable[..., None],
    name: str,
    value: Any,
    *args: Any,
    **options: Any,
) -> None:
    """A shadow's `self.log`. It only stores a step's value, which saves a fifth of a small step."""
    is_for_step = options.get("on_step") is not False and not (args or options.get("on_epoch"))
    is_number = type(value) is Tensor and value.ndim == 0 and not options.get("sync_dist")
    if is_for_step and is_number and running_hook(module) == "training_step":
        readings_of(module.trainer)[name] = value.detach().to(torch.get_default_dtype(), copy=True)
    else:
        log(name, value, *args, **options)


class _Pause(DualCheckpoint):
    inside: greenlet | None = None

    def _pause(self, *args: object, **kwargs: object) -> None:
        if getcurrent() is self.inside:
            getcurrent().parent.switch()

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = _pause
