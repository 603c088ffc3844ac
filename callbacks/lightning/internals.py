"""Every private name of Lightning's that the engine uses, for versions 2.4 to 2.6."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from torchstab.callbacks.lightning.namespaces import MODULES, SAVERS
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.shadows.state import TrainingState

if TYPE_CHECKING:

    class LiveTrainer(Trainer):
        """A Trainer with the attributes that Lightning sets where type checkers cannot see."""

        callbacks: list[Callback]
        datamodule: LightningDataModule | None
        profiler: Profiler
        fast_dev_run: int
        log_every_n_steps: int
        reload_dataloaders_every_n_epochs: int

else:
    LiveTrainer = object

Method = Callable[..., Any]
Checkpoint = dict[str, Any]


class Part(StrEnum):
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
        self.trainer = cast(LiveTrainer, trainer)
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._first_loop_iter: bool | None = None

    def has(self, part: Part) -> bool:
        """Whether this version of Lightning has `part`."""
        return hasattr(*self._locate(part))

    def wrap(self, part: Part, wrapper: Method, patches: Patches) -> None:
        """Have `wrapper(original, *arguments)` called in the place of `part`."""
        patches.wrap(*self._locate(part), wrapper)

    def do(self, part: Part, *arguments: object) -> None:
        """Run `part`."""
        attrgetter(part)(self.trainer)(*arguments)

    def _locate(self, part: Part) -> tuple[object, str]:
        path, _, name = part.rpartition(".")
        return attrgetter(path)(self.trainer), name

    @property
    def state(self) -> TrainingState:
        """The parts of the trainer that training depends on."""
        trainer, datamodule = self.trainer, self.trainer.datamodule
        others: dict[str, tuple[object, list[str]]] = {
            "trainer": (trainer, ["accumulate_grad_batches", "gradient_clip_val"])
        }
        if datamodule is not None:
            others["datamodule"] = (datamodule, [*vars(datamodule).keys() - {"trainer"}])
        return TrainingState(trainer.lightning_module, trainer.optimizers, others)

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
            for callback in trainer.callbacks:
                callback.on_train_batch_end(trainer, module, outputs, batch, loop.batch_idx)
            module.on_train_batch_end(outputs, batch, loop.batch_idx)
        trainer._logger_connector.on_batch_end()
        loop.batch_progress.increment_completed()

    # Data.

    @property
    def loaders(self) -> CombinedLoader:
        """The training loaders, once they are built."""
        return cast(CombinedLoader, self._fit_loop._combined_loader)

    def split_batch(self, batch: Any) -> list[Any]:
        """Each loader's part of a training batch."""
        found = self.loaders._spec.flatten_up_to(batch)
        parts = list(found)
        found.clear()  # A reference cycle in torch holds that list, and so would hold the batch.
        return parts

    def join_batch(self, parts: Sequence[Any]) -> Any:
        """The training batch that is made of each loader's part."""
        return self.loaders._spec.unflatten(parts)

    # Metrics.

    @property
    def readings(self) -> dict[str, Tensor]:
        """`trainer.callback_metrics`, without the synchronisation that asking for it can start."""
        return self.trainer._logger_connector._callback_metrics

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
        forker.substitute(trainer.callbacks, [])
        forker.substitute(trainer.profiler, PassThroughProfiler())
        forker.substitute(self._fit_loop._data_fetcher, None)
        forker.substitute(self.loaders, _LoaderView(self))
        if is_ddp:  # The wrapper cannot be copied. The shadow builds its own.
            forker.use_attributes(strategy, patches.originals(strategy) | {"_model": None})

    def become_shadow(self) -> None:
        """In a new copy: the user's trainer loads the data, and says when to validate or stop."""
        for part in self.trainer.lightning_module.modules():
            if isinstance(part, MODULES):
                part._metric_attributes = None  # It holds the ids of the original's torchmetrics.
        vars(self._fit_loop).update(setup_data=do_nothing)
        vars(self._val_loop).update(setup_data=do_nothing)
        vars(self._epoch_loop).update(
            _should_check_val_fx=do_nothing, _broadcast_sigterm_tensor=do_nothing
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

    def view(self) -> LiveTrainer:
        """A shallow copy of the trainer, whose strategy has nothing to step."""
        view, strategy = copy.copy(self.trainer), self.trainer.strategy
        connector = view._accelerator_connector = copy.copy(view._accelerator_connector)
        connector.strategy = object.__new__(type(strategy))
        vars(connector.strategy).update(vars(strategy))
        connector.strategy._reset_optimizers_and_schedulers()
        return view

    # Validation, in a shadow.

    def start_validation(self, model: Internals) -> None:
        self._first_loop_iter = self.trainer._logger_connector._first_loop_iter
        self._val_loop.batch_progress.load_state_dict(model._val_loop.batch_progress.state_dict())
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
        return self._model.loaders.iterables

    def _state_dicts(self) -> list[object]:
        return []


def do_nothing(*args: object, **kwargs: object) -> None:
    """Takes the place of a method that a copy must not run."""


def log_quickly(
    module: LightningModule, log: Method, name: str, value: Any, *args: Any, **options: Any
) -> None:
    """A shadow's `self.log`. It only stores a step's value, which saves a fifth of a small step."""
    is_for_step = options.get("on_step") is not False and not (args or options.get("on_epoch"))
    is_number = type(value) is Tensor and value.ndim == 0 and not options.get("sync_dist")
    if is_for_step and is_number and module._current_fx_name == "training_step":
        readings = module.trainer._logger_connector._callback_metrics
        readings[name] = value.detach().to(torch.get_default_dtype(), copy=True)
    else:
        log(name, value, *args, **options)


def logger_prefix(logger: object) -> str:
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


def act_only_if(is_fresh: Callable[[], bool], callback: Callback, patches: Patches) -> None:
    """Have a `ModelCheckpoint` rank, or an `EarlyStopping` judge, only if its metric `is_fresh`."""

    def rank(original: Method, trainer: Trainer, _: object) -> None:
        if is_fresh():
            original(trainer, cast(ModelCheckpoint, callback)._monitor_candidates(trainer))

    if isinstance(callback, SAVERS):
        patches.wrap(callback, "_save_topk_checkpoint", rank)
    else:
        patches.wrap(callback, "_run_early_stopping_check", lambda run, t: is_fresh() and run(t))
