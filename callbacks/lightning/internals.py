"""Every private name of Lightning's that the engine uses, for versions 2.4 to 2.6."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from lightning.pytorch.profilers import PassThroughProfiler
from torch import Tensor

from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.shadows.state import TrainingState

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.utilities import CombinedLoader

Method = Callable[..., Any]
Checkpoint = dict[str, Any]


class Part(Enum):
    """The parts of a fit, as paths from the Trainer to the method that does each."""

    LOAD_CHECKPOINT = "_checkpoint_connector.resume_start"
    AFTER_FIT_START = "_checkpoint_connector.restore_training_state"
    """The first thing that happens after every `on_fit_start`."""
    LOAD_DATA = "fit_loop.setup_data"
    LOADERS_READY = "fit_loop._load_combined_loader_states"
    """Called when the loaders are complete, and before their first `iter`, on every reload."""
    TRAIN_START = "fit_loop.on_run_start"
    EPOCH_START = "fit_loop.on_advance_start"
    EPOCH_RESET = "fit_loop.epoch_loop.reset"
    BATCH = "fit_loop.epoch_loop.advance"
    CHECK_SIGTERM = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
    AFTER_BATCH = "fit_loop.epoch_loop.on_advance_end"
    BATCH_DONE = "fit_loop.epoch_loop.on_iteration_done"
    EPOCH_END = "fit_loop.on_advance_end"
    EPOCH_DONE = "fit_loop.on_iteration_done"
    TRAIN_END = "fit_loop.on_run_end"
    LOAD_VALIDATION_DATA = "fit_loop.epoch_loop.val_loop.setup_data"
    VALIDATION_START = "fit_loop.epoch_loop.val_loop.on_run_start"
    VALIDATION_BATCH = "fit_loop.epoch_loop.val_loop._evaluation_step"
    VALIDATION_OUTPUTS = "fit_loop.epoch_loop.val_loop._store_dataloader_outputs"
    VALIDATION_END = "fit_loop.epoch_loop.val_loop.on_run_end"


class Internals:
    """The inside of one Trainer: the user's, or a shadow's copy of it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._places: dict[Part, tuple[object, str]] = {}
        self._first_loop_iter: bool | None = None

    def has(self, part: Part) -> bool:
        """Whether this version of Lightning has `part`."""
        return hasattr(*self._locate(part))

    def wrap(self, part: Part, wrapper: Method, patches: Patches) -> None:
        """Have `wrapper(original, *arguments)` called in the place of `part`."""
        patches.wrap(*self._locate(part), wrapper)

    def do(self, part: Part, *arguments: object) -> None:
        """Run `part`."""
        getattr(*self._locate(part))(*arguments)

    def _locate(self, part: Part) -> tuple[object, str]:
        if part not in self._places:
            path, _, name = part.value.rpartition(".")
            self._places[part] = attrgetter(path)(self.trainer), name
        return self._places[part]

    # Settings.

    @property
    def is_fast_dev_run(self) -> bool:
        return bool(vars(self.trainer)["fast_dev_run"])

    @property
    def log_every_n_steps(self) -> int:
        return int(vars(self.trainer)["log_every_n_steps"])

    @property
    def reloads_data(self) -> bool:
        return bool(vars(self.trainer)["reload_dataloaders_every_n_epochs"])

    # Progress.

    @property
    def logged_steps(self) -> int:
        """The axis of the user's metrics. It counts a step only after its validation."""
        return self._epoch_loop._batches_that_stepped

    @property
    def batches_done(self) -> int:
        """In the whole run."""
        return int(vars(self._epoch_loop.batch_progress.total)["processed"])

    @property
    def batches_begun_in_epoch(self) -> int:
        return self._epoch_loop.batch_progress.current.ready

    @property
    def is_accumulating(self) -> bool:
        """Whether the latest batch left its gradients for a later step."""
        return self._fit_loop._should_accumulate()

    @property
    def is_last_step(self) -> bool:
        """Whether the step just taken ends its epoch."""
        return self._epoch_loop._is_training_done

    # A batch that is trained on outside the loop.

    @property
    def has_usual_loop(self) -> bool:
        """False for a loop of the user's own, and while SWA skips the backward pass."""
        optimization = self._epoch_loop.automatic_optimization
        homes = (type(loop).__module__ for loop in (self._epoch_loop, optimization))
        is_lightnings = all(home.startswith(("lightning.", "pytorch_lightning.")) for home in homes)
        return is_lightnings and not optimization._skip_backward

    def start_batch(self, batch: Any, is_last: bool) -> int:
        """Do what the loop does before `training_step`, and return the batch's index."""
        loop = self._epoch_loop
        self._val_loop.restarting = False
        loop.batch_progress.is_last_batch = is_last
        loop.batch_progress.increment_ready()
        loop.batch_progress.increment_started()
        self.trainer._logger_connector.on_batch_start(batch)
        return loop.batch_idx

    @contextmanager
    def logging_from(self, hook: str) -> Iterator[None]:
        """Let the module call `self.log`, as it can inside `hook`."""
        attributes = vars(self.trainer.lightning_module)
        outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], hook
        try:
            yield
        finally:
            attributes["_current_fx_name"] = outer

    def end_batch(self, outputs: Any, batch: Any, has_zeroed: bool, has_stepped: bool) -> None:
        """Do what the loop does after the optimizer: counters, schedulers, hooks and metrics."""
        trainer, loop, module = self.trainer, self._epoch_loop, self.trainer.lightning_module
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        if has_zeroed:
            optimizer.zero_grad.increment_ready()
            optimizer.zero_grad.increment_started()
            optimizer.zero_grad.increment_completed()
        if has_stepped:
            optimizer.step.increment_ready()
            optimizer.step.increment_completed()
        loop.batch_progress.increment_processed()
        if trainer.lr_scheduler_configs:
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if loop._num_ready_batches_reached():
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        with self.logging_from("on_train_batch_end"):
            for callback in callbacks_of(trainer):
                callback.on_train_batch_end(trainer, module, outputs, batch, loop.batch_idx)
            module.on_train_batch_end(outputs, batch, loop.batch_idx)
        trainer._logger_connector.on_batch_end()
        loop.batch_progress.increment_completed()

    # Data.

    @property
    def loaders(self) -> CombinedLoader | None:
        """The training loaders, once they are built."""
        return self._fit_loop._combined_loader

    def split_batch(self, batch: Any) -> list[Any]:
        """Each loader's part of a training batch."""
        assert self.loaders is not None
        found = self.loaders._spec.flatten_up_to(batch)
        parts = list(found)
        found.clear()  # A reference cycle in torch holds that list, and so would hold the batch.
        return parts

    def join_batch(self, parts: Sequence[Any]) -> Any:
        """The training batch that is made of each loader's part."""
        assert self.loaders is not None
        return self.loaders._spec.unflatten(parts)

    # Metrics.

    @property
    def readings(self) -> dict[str, Tensor]:
        """See `readings_of`."""
        return readings_of(self.trainer)

    @property
    def logged_names(self) -> list[str]:
        """What `self.log` has been given in the present loop, as `hook.name`."""
        return list(self.trainer._results or ())

    def add_readings(self, readings: Mapping[str, Tensor], on_bar: Mapping[str, float]) -> None:
        """Show readings to callbacks and to the progress bar, as `self.log` would."""
        connector = self.trainer._logger_connector
        connector._callback_metrics.update(readings)
        connector._logged_metrics.update(readings)
        connector._progress_bar_metrics.update(on_bar)

    # Checkpoints.

    def dump_checkpoint(self) -> Checkpoint:
        """What `save_checkpoint` would write."""
        return self.trainer._checkpoint_connector.dump_checkpoint(False)

    @property
    def loaded_checkpoint(self) -> Checkpoint:
        """The checkpoint that is being resumed from, or an empty one."""
        return self.trainer._checkpoint_connector._loaded_checkpoint

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load all of a checkpoint but the loops' progress."""
        connector = self.trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}

    # Copies.

    def exclude_from(self, forker: Forker, is_ddp: bool, patches: Patches) -> None:
        """Tell `forker` which parts of the trainer to share, and which to replace."""
        trainer, strategy = self.trainer, self.trainer.strategy
        for shared in (
            trainer.state,
            trainer._signal_connector,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
            *trainer.loggers,
            strategy.accelerator,
            strategy.launcher,
            strategy._checkpoint_io,
            getattr(strategy, "cluster_environment", None),
            self._fit_loop._data_source,
            self._val_loop._data_source,
            self._val_loop._combined_loader,
            self._val_loop._data_fetcher,
        ):
            forker.substitute(shared, shared)
        forker.substitute(callbacks_of(trainer), [])
        forker.substitute(vars(trainer)["profiler"], PassThroughProfiler())
        forker.substitute(self._fit_loop._data_fetcher, None)
        forker.substitute(self.loaders, _LoaderView(self))
        if is_ddp:  # The wrapper cannot be copied. The shadow builds its own.
            forker.use_attributes(strategy, patches.originals(strategy) | {"_model": None})

    def disown_decisions(self) -> None:
        """In a shadow: the user's trainer loads the data, and says when to validate or stop."""
        vars(self._fit_loop).update(setup_data=_nothing)
        vars(self._val_loop).update(setup_data=_nothing)
        vars(self._epoch_loop).update(
            _should_check_val_fx=_nothing, _broadcast_sigterm_tensor=_nothing
        )

    def take_decisions(self, model: Internals) -> None:
        """In a shadow: read what the user's trainer has decided and loaded."""
        self.trainer.should_stop = model.trainer.should_stop
        self.trainer.val_check_batch = model.trainer.val_check_batch
        self._fit_loop.max_batches = model._fit_loop.max_batches
        self._fit_loop._restarting = model._fit_loop._restarting
        self._epoch_loop._restarting = model._epoch_loop._restarting
        for name in ("_combined_loader", "_max_batches", "_data_fetcher"):
            setattr(self._val_loop, name, getattr(model._val_loop, name))

    def view(self) -> Trainer:
        """A shallow copy of the trainer, whose strategy has nothing to step."""
        view, strategy = copy.copy(self.trainer), self.trainer.strategy
        connector = view._accelerator_connector = copy.copy(view._accelerator_connector)
        connector.strategy = object.__new__(type(strategy))
        vars(connector.strategy).update(vars(strategy))
        connector.strategy._reset_optimizers_and_schedulers()
        return view

    # Validation, in a shadow.

    @property
    def validation_progress(self) -> dict[str, Any]:
        return self._val_loop.batch_progress.state_dict()

    def start_validation(self, progress: dict[str, Any]) -> None:
        self._first_loop_iter = self.trainer._logger_connector._first_loop_iter
        self._val_loop.batch_progress.load_state_dict(progress)
        self.do(Part.VALIDATION_START)

    def validate_batch(self, model: Internals, *arguments: object) -> None:
        self._val_loop.batch_progress.is_last_batch = model._val_loop.batch_progress.is_last_batch
        self.do(Part.VALIDATION_BATCH, *arguments)

    def end_validation(self) -> None:
        self.do(Part.VALIDATION_END)
        self.trainer._logger_connector._first_loop_iter = self._first_loop_iter


class _LoaderView:
    """The user's loaders, to look at. With none to iterate, no sampler is advanced."""

    flattened = ()

    def __init__(self, model: Internals) -> None:
        self._model = model

    @property
    def iterables(self) -> object:
        assert self._model.loaders is not None
        return self._model.loaders.iterables

    def _state_dicts(self) -> list[object]:
        return []


def _nothing(*args: object) -> None:
    pass


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """`trainer.callbacks`, which Lightning sets where type checkers cannot see."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    """`trainer.datamodule`."""
    return vars(trainer).get("datamodule")


def state_of(trainer: Trainer) -> TrainingState:
    """The parts of a trainer that training depends on."""
    others = {"trainer": (trainer, ["accumulate_grad_batches", "gradient_clip_val"])}
    if (datamodule := datamodule_of(trainer)) is not None:
        others["datamodule"] = (datamodule, [*vars(datamodule).keys() - {"trainer"}])  # type: ignore[assignment]
    return TrainingState(trainer.lightning_module, trainer.optimizers, others)


def readings_of(trainer: Trainer) -> dict[str, Tensor]:
    """`trainer.callback_metrics`, without the synchronisation that asking for it can start."""
    return trainer._logger_connector._callback_metrics


def running_hook(module: LightningModule) -> str | None:
    """The hook that Lightning is calling at present."""
    return module._current_fx_name


def forget_metric_ids(module: LightningModule) -> None:
    """Clear a copied module's cache of its torchmetrics, which holds the original's ids."""
    module._metric_attributes = None


def replace_loggers(trainer: Trainer, make: Callable[[], Logger]) -> None:
    """Put a new logger in the place of each that a copy of a trainer has."""
    trainer._loggers = [make() for _ in trainer._loggers]


def logger_prefix(logger: Logger | None) -> str:
    """What a TensorBoardLogger puts before each tag."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}-" if prefix else ""


def spawns_afresh(launcher: object) -> bool:
    """Whether a launcher starts new interpreters, and so has pickled all that it gave them."""
    return getattr(launcher, "_start_method", None) == "spawn"


def average_in(swa: object) -> LightningModule | None:
    """The running average of a `StochasticWeightAveraging`, once it has taken in a model."""
    return vars(swa)["_average_model"] if vars(swa)["n_averaged"] else None


def saves_only_at_epoch_ends(saver: ModelCheckpoint, trainer: Trainer) -> bool:
    """Whether `saver` waits for all of an epoch's hooks."""
    by_step = saver._every_n_train_steps > 0 or saver._train_time_interval is not None
    return not by_step and saver._should_save_on_train_epoch_end(trainer)


def guard_saving(saver: ModelCheckpoint, is_fresh: Callable[[], bool], patches: Patches) -> None:
    """Have `saver` rank a checkpoint only when `is_fresh` says that its metric is."""

    def rank(original: Method, trainer: Trainer, _: object) -> None:
        if is_fresh():
            original(trainer, saver._monitor_candidates(trainer))

    patches.wrap(saver, "_save_topk_checkpoint", rank)


def guard_stopping(stopper: EarlyStopping, is_fresh: Callable[[], bool], patches: Patches) -> None:
    """Have Lightning's `stopper` judge only when `is_fresh` says so."""
    patches.wrap(stopper, "_run_early_stopping_check", lambda run, t: is_fresh() and run(t))


def announce_checkpoint(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Tell loggers that upload checkpoints that `saver` has a new one."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.after_save_checkpoint(saver)
