"""A Trainer's run, as a `Session` needs to see it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.events import Events, call_idly
from torchstab.callbacks.huggingface.internals import LiveTrainer, is_built_in
from torchstab.callbacks.huggingface.shadow_trainer import ShadowTrainer, silent_copy
from torchstab.callbacks.huggingface.watching import state_of
from torchstab.isolation.copying import Forker, ScoringForker
from torchstab.isolation.patches import Patches
from torchstab.isolation.surroundings import Surroundings
from torchstab.measures.losses import Scorer
from torchstab.shadows.processes import Processes
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState
from torchstab.studies.run import Progress, Stage


class TrainerRun:
    """See `Original` and `Optimization`. The engine sets `events` before the first fork.

    Args:
        trainer: The user's trainer, with its model and optimizer prepared.
        mirror: The kinds of callback that shadows run from the start.
        patches: The engine's patches, which copies must not have.
        is_resumed: Whether it was loaded from a checkpoint.
    """

    events: Events

    def __init__(
        self, trainer: LiveTrainer, mirror: tuple[type, ...], patches: Patches, is_resumed: bool
    ) -> None:
        self.trainer, self.mirror, self.patches = trainer, mirror, patches
        self.model: nn.Module = trainer.model
        self.is_resumed = is_resumed
        self.processes = Processes(trainer.args.world_size, trainer.args.process_index)
        self.batches_per_update = trainer.args.gradient_accumulation_steps * self.processes.count
        devices = {parameter.device for parameter in self.model.parameters()}
        if isinstance(trainer.model_wrapped, nn.DataParallel):
            kind = trainer.args.device.type
            devices |= {torch.device(kind, index) for index in trainer.model_wrapped.device_ids}
        owners = (trainer, self.model, trainer.optimizer, *self.optimizers, *self.schedulers)
        mirrored = [c for c in trainer.callback_handler.callbacks if isinstance(c, mirror)]
        self.surroundings = Surroundings(*owners, *mirrored, devices=devices)

    @property
    def state(self) -> TrainingState:
        return state_of(self.trainer)

    @property
    def optimizers(self) -> list[Optimizer]:
        return internals.optimizer_layers(self.trainer)[-1:]

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [self.trainer.lr_scheduler]

    @property
    def bound_obstacle(self) -> str | None:
        if self.trainer.args.max_grad_norm:
            return "gradients are clipped"
        return "a callback may change the updates" if self.events.mirroring.mirrored else None

    def fork(self, forker: Forker) -> ShadowTrainer:
        self.leave_out(forker)
        return ShadowTrainer(self.trainer, forker, self.events)

    def copy_model(self, forker: Forker) -> nn.Module:
        forker.substitute(self.trainer, self.trainer)
        return forker(self.model)

    def leave_out(self, forker: Forker) -> None:
        """Keep `forker` from copying the engine's patches."""
        for patched in self.patches.owners:
            forker.use_attributes(patched, self.patches.originals(patched))

    def progress(self, stage: Stage, is_logged: bool = False) -> Progress:
        """Steps count as in the Trainer's logs and in its checkpoints' names: the first is 1."""
        state = self.trainer.state
        position = state.epoch or 0.0
        epoch = max(math.ceil(position) - 1, 0)
        if has_length(self.trainer.callback_handler.train_dataloader):
            fraction = position - epoch
        else:
            fraction = 1.0 if stage is Stage.EPOCH else state.global_step / state.max_steps
        return Progress(
            step=state.global_step,
            epoch=epoch,
            batches=state.global_step * self.trainer.args.gradient_accumulation_steps,
            updates=state.global_step,
            stage=stage,
            is_logged=is_logged,
            epoch_fraction=fraction,
            planned_epochs=state.max_steps / self._steps_per_epoch(),
            may_stop=stage is not Stage.TRAINING,
        )

    def is_at_epoch_end(self) -> bool:
        """Whether the step just taken is known to be its epoch's last."""
        control, position = self.trainer.control, float(self.trainer.state.epoch or 0.0)
        return position.is_integer() or control.should_epoch_stop or control.should_training_stop

    def is_last_step(self) -> bool:
        """Whether the step about to be taken is known to end an epoch, or the run."""
        step = self.trainer.state.global_step + 1
        return step == self.trainer.state.max_steps or step % self._steps_per_epoch() == 0

    def _steps_per_epoch(self) -> int:
        loader = self.trainer.callback_handler.train_dataloader
        if not has_length(loader):  # A stream counts as one epoch, which `max_steps` ends.
            return self.trainer.state.max_steps
        return max(math.ceil(len(loader) / self.trainer.args.gradient_accumulation_steps), 1)


@dataclass
class TrainerScoring:
    """The trainer's own `compute_loss`, on throw-away copies: see `Scoring`."""

    run: TrainerRun
    loss_advice: str = (
        "Make the Trainer's compute_loss work on a batch of training examples in eval mode."
    )

    def averagers(self, shadow: Shadow | None) -> list[TrainerCallback]:
        mirroring = self.run.events.mirroring
        return [
            callback if shadow is None else ShadowTrainer.of(shadow).callbacks.by_id[id(callback)]
            for callback in mirroring.mirrored
            if not is_built_in(callback.on_train_end) and mirroring.keeps_weights(callback)
        ]

    @contextmanager
    def copy(
        self, shadow: Shadow | None, forker: ScoringForker, for_loss: bool
    ) -> Iterator[Scorer]:
        own = self.run.trainer if shadow is None else ShadowTrainer.of(shadow).trainer
        self.run.leave_out(forker)
        forker.substitute(own.state.log_history, [])
        if own.model_wrapped is not own.model:
            forker.substitute(own.model_wrapped, None)
        trainer = silent_copy(own, forker)
        trainer.model_wrapped = trainer.model
        for callback in forker(self.averagers(shadow)):
            call_idly(trainer, callback, "on_train_end")
        # Each process scores by itself.
        trainer.args.average_tokens_across_devices = False
        trainer.accelerator.gather = trainer.accelerator.gather_for_metrics = _as_it_is
        trainer.current_gradient_accumulation_steps = 1
        prepare = partial(internals.prepare_inputs, trainer)
        yield Scorer(trainer.model, prepare, partial(_loss, trainer))


def _loss(trainer: LiveTrainer, batch: Any) -> Any:
    """The batch's own mean. The Trainer's count can include tokens that are never predicted."""
    with trainer.compute_loss_context_manager():
        try:  # `compute_loss` may take the labels out.
            return trainer.compute_loss(trainer.model, copy(batch), num_items_in_batch=None)
        except TypeError:  # The user's loss divides by the count.
            count = internals.count_items(trainer, batch)
            return trainer.compute_loss(trainer.model, copy(batch), num_items_in_batch=count)


def _as_it_is(value: Any, **_: Any) -> Any:
    return value
