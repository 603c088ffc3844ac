"""A Lightning Trainer as the host of shadows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_unflatten

from torchstab.callbacks.lightning.namespaces import both, overrides
from torchstab.callbacks.lightning.scoring import lightning_scorer
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.support import mentions
from torchstab.isolation.copying import Forker, Snapshotter
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.losses import Scorer
from torchstab.shadows.host import Moment

T = TypeVar("T")

_ON_PROGRESS_BAR = {
    "stability/parameter_distance": "distance",
    "early_stopping/heldout_loss": "heldout_loss",
    "early_stopping/stability": "stability",
}


class TrainerHost:
    """See `Host`. The engine sets `streams`, `mirrored` and `echo` when training starts."""

    loss_advice = "Define per_example_loss(batch) on the LightningModule, returning one loss each."
    streams: RandomStreams
    mirrored: Sequence[Any]
    echo: Callable[[Any], Any]

    def __init__(self, trainer: Any, patches: Patches, never_copied: Sequence[object]) -> None:
        self._trainer = trainer
        self._patches = patches
        self._never_copied = never_copied
        self.model: nn.Module = trainer.lightning_module
        self.processes: int = trainer.world_size

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self._trainer.optimizers)

    @property
    def can_fork_late(self) -> bool:
        # DDP's order of summation depends on a model's past, and iterators cannot be copied.
        return self.processes == 1 and not mentions([self.model], "iter", "next")

    @property
    def batches_per_update(self) -> int:
        return int(self._trainer.accumulate_grad_batches) * self.processes

    @property
    def is_resumed(self) -> bool:
        # A Tuner also loads a checkpoint: the one that it saved before its trials.
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        return self._trainer.ckpt_path is not None and progress.total.processed > 0

    @property
    def is_scheduled(self) -> bool:
        return bool(self._trainer.lr_scheduler_configs)

    @property
    def bound_obstacle(self) -> str | None:
        if self._trainer.gradient_clip_val or overrides(self.model, "configure_gradient_clipping"):
            return "gradients are clipped"
        if self.mirrored or not self.model.automatic_optimization:
            return "a callback or manual optimization may change the updates"
        return None

    @property
    def writer(self) -> Any:
        boards = both("loggers.TensorBoardLogger")
        loggers = self._trainer.loggers if self._trainer.is_global_zero else ()
        return next((logger.experiment for logger in loggers if isinstance(logger, boards)), None)

    def fork(self) -> ShadowTrainer:
        with self.streams.preserved():
            forker = Forker(self._shared())
            return ShadowTrainer(self._trainer, forker, self._patches, self.mirrored, self.echo)

    def copy_model(self) -> nn.Module:
        forker = Forker(self._shared())
        forker.substitute(self._trainer, None)
        return forker(self.model)

    def scorer(self, model: nn.Module) -> Scorer:
        combined = self._trainer.fit_loop._combined_loader

        def nest(batch: Any) -> Any:
            return tree_unflatten([batch], combined._spec)

        is_single = len(combined.flattened) == 1
        snapshotter = Snapshotter(self._shared())
        return lightning_scorer(model, self._trainer, snapshotter, nest if is_single else None)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.processes > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        if not readings:
            return
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(readings), step)
        connector = self._trainer._logger_connector
        tensors = {tag: torch.tensor(value) for tag, value in readings.items()}
        connector._callback_metrics.update(tensors)
        connector._logged_metrics.update(tensors)
        shown = next((tag for tag in _ON_PROGRESS_BAR if tag in readings), None)
        if shown is not None:
            connector._progress_bar_metrics[_ON_PROGRESS_BAR[shown]] = readings[shown]

    def request_stop(self) -> None:
        self._trainer.should_stop = True

    @property
    def is_last_step(self) -> bool:
        """Whether the step just taken ends its epoch."""
        return bool(self._trainer.fit_loop.epoch_loop._is_training_done)

    def moment(self, *, in_step: bool, epoch_end: bool = False, final: bool = False) -> Moment:
        """Where training stands. Lightning counts a step only once it is no longer `in_step`."""
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        step = max(loop._batches_that_stepped - (not in_step), 0)
        length = trainer.num_training_batches
        done = loop.batch_progress.current.ready / length if length else 0.0
        planned = [trainer.max_epochs] if trainer.max_epochs not in (None, -1) else []
        if trainer.max_steps > 0 and math.isfinite(length) and length:
            planned.append(trainer.max_steps / math.ceil(length / trainer.accumulate_grad_batches))
        elif trainer.max_steps > 0:  # A stream counts as one epoch, which `max_steps` ends.
            planned.append(1)
            done = trainer.global_step / trainer.max_steps
        every = trainer.log_every_n_steps
        return Moment(
            step=step,
            epoch=trainer.current_epoch - final,
            batches=loop.batch_progress.total.processed,
            updates=trainer.global_step,
            log=not final and every > 0 and (step + 1) % every == 0,
            epoch_end=epoch_end,
            final=final,
            epoch_fraction=1.0 if epoch_end else done,
            planned_epochs=min(planned, default=None),
            may_stop=not final
            and trainer.current_epoch + epoch_end >= (trainer.min_epochs or 0)
            and trainer.global_step >= (trainer.min_steps or 0),
        )

    def _shared(self) -> list[object]:
        loaders = self._trainer.fit_loop._combined_loader
        datasets = [getattr(loader, "dataset", None) for loader in loaders.flattened]
        return [*self._never_copied, *self.streams.generators, *datasets]
