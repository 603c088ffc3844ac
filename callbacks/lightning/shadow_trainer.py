"""A shadow is a copy of the whole Trainer, so Lightning's own loops do its training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from greenlet import getcurrent, greenlet
from lightning.pytorch.profilers import PassThroughProfiler
from torch import nn

from torchstab.callbacks.lightning.namespaces import DualCheckpoint, both
from torchstab.callbacks.lightning.stand_ins import quietly, share_bulk, silence
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches


class ShadowTrainer:
    """A `Replica` whose loops the engine calls, one phase at a time.

    Args:
        main: The user's trainer, between two phases.
        forker: Knows what not to copy.
        patches: The engine's patches, which the copy must not have.
        mirrored: The callbacks to copy.
        echo: Gives the stand-in for any other callback, or None.
    """

    def __init__(
        self,
        main: Any,
        forker: Forker,
        patches: Patches,
        mirrored: Sequence[Any],
        echo: Callable[[Any], Any],
    ) -> None:
        self._main = main
        self._pause = _Pause()
        self._paused: greenlet | None = None
        self._weakly_held = forker.weakly_held
        _leave_out(main, forker, patches)
        self.trainer = trainer = silence(forker(main), main)
        self.model: nn.Module = trainer.lightning_module
        callbacks = [
            forker(c) if any(c is m for m in mirrored) else echo(c) for c in main.callbacks
        ]
        trainer.callbacks = [*filter(None, callbacks), self._pause]
        if _is_ddp(main):
            trainer.strategy.configure_ddp()
        for part in self.model.modules():
            if isinstance(part, both("LightningModule")):
                part._metric_attributes = None  # A cache, by the ids of the main model's metrics.
        self.fit_loop, self.epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.val_loop = self.epoch_loop.val_loop
        # The main trainer loads the data, and decides when to validate and when to stop.
        self.fit_loop.setup_data = self.val_loop.setup_data = _nothing
        self.epoch_loop._should_check_val_fx = self.epoch_loop._broadcast_sigterm_tensor = _nothing
        self.first_loop_iter: bool | None = None

    @property
    def step_asked_rank(self) -> bool:
        """Whether the last phase read `is_global_zero` before the point of checkpoints."""
        return self._pause.step_asked_rank

    def run(self, phase: Callable[[ShadowTrainer], Any], pause: bool = False) -> None:
        """Run a phase. With `pause`, only as far as the point where checkpoints are saved.

        The rest of the phase can change the model (the module's `on_train_batch_end`, a plateau
        scheduler), and a checkpoint must hold the shadow as it holds the main model: before that.
        """
        self._read_main()
        if not pause:
            phase(self)
            return
        self._pause.is_armed = True
        self._paused = greenlet(lambda: phase(self))
        try:
            self._paused.switch()
        finally:
            self._pause.is_armed = False
            if self._paused.dead:
                self._paused = None

    def resume(self) -> None:
        """Run the rest of a paused phase."""
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.switch()

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint that a run of its own would save."""
        with quietly():
            checkpoint: dict[str, Any] = self.trainer._checkpoint_connector.dump_checkpoint(False)
        if "state_dict" not in checkpoint:  # A hook took it out, having saved it some other way.
            checkpoint["state_dict"] = self.model.state_dict()
        return checkpoint

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a checkpoint. The loops' progress is the main trainer's already."""
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = copy.deepcopy(state)  # An optimizer keeps what it is given.
        with quietly():
            connector.restore_model()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}

    def release(self) -> None:
        """Free all but the model at once: a trainer's cycles would wait for the collector."""
        if self._paused is not None:
            self._paused.throw()
            self._paused = None
        self.model.zero_grad()
        self.trainer.lightning_module.trainer = None
        for optimizer in self.trainer.optimizers:
            optimizer.state = type(optimizer.state)()
        vars(self.trainer.strategy).clear()
        vars(self.trainer).clear()

    def _read_main(self) -> None:
        main, trainer = self._main, self.trainer
        trainer.should_stop = main.should_stop
        trainer.asked_rank = self._pause.step_asked_rank = False
        # A plateau scheduler may follow a reading.
        readings = main._logger_connector._callback_metrics.items()
        own = trainer._logger_connector._callback_metrics
        own.update((tag, value) for tag, value in readings if tag.startswith("early_stopping/"))
        trainer.val_check_batch = main.val_check_batch
        self.fit_loop.max_batches = main.fit_loop.max_batches
        theirs = main.fit_loop.epoch_loop.val_loop
        for name in ("_combined_loader", "_max_batches", "_data_fetcher"):
            setattr(self.val_loop, name, getattr(theirs, name))


class _Pause(DualCheckpoint):
    is_armed = step_asked_rank = False

    def _pause(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self.step_asked_rank, trainer.asked_rank = trainer.asked_rank, False
        if self.is_armed:
            getcurrent().parent.switch()

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = _pause


class _LoaderView:
    """The main trainer's loaders, to look at. With none to iterate, no sampler is advanced."""

    flattened = ()

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = fit_loop

    @property
    def iterables(self) -> Any:
        return self._fit_loop._combined_loader.iterables

    def _state_dicts(self) -> list[Any]:
        return []


def _leave_out(main: Any, forker: Forker, patches: Patches) -> None:
    """Tell `forker` which parts of a trainer to share, and which to replace."""
    strategy, fit_loop = main.strategy, main.fit_loop
    val_loop = fit_loop.epoch_loop.val_loop
    for shared in (
        main.state,
        main._signal_connector,
        main.validate_loop,
        main.test_loop,
        main.predict_loop,
        *main.loggers,
        strategy.accelerator,
        strategy.launcher,
        strategy._checkpoint_io,
        getattr(strategy, "cluster_environment", None),
        fit_loop._data_source,
        val_loop._data_source,
        val_loop._combined_loader,
        val_loop._data_fetcher,
    ):
        forker.substitute(shared, shared)
    forker.substitute(main.callbacks, [])
    forker.substitute(main.profiler, PassThroughProfiler())
    forker.substitute(fit_loop._data_fetcher, None)
    forker.substitute(fit_loop._combined_loader, _LoaderView(fit_loop))
    share_bulk(forker, main)
    for patched in patches.owners:
        forker.use_attributes(patched, patches.originals(patched))
    if _is_ddp(main):  # The wrapper cannot be copied. The shadow builds its own.
        forker.use_attributes(strategy, patches.originals(strategy) | {"_model": None})


def _is_ddp(trainer: Any) -> bool:
    return isinstance(trainer.strategy, both("strategies.DDPStrategy"))


def _nothing(*args: Any) -> None:
    pass
