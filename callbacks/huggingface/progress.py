"""Where a Trainer's run stands."""

from __future__ import annotations

import math

from transformers.trainer_utils import has_length

from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.studies.run import Progress, Stage


def progress_of(trainer: LiveTrainer, stage: Stage, is_logged: bool = False) -> Progress:
    """Steps count as in the Trainer's logs and in its checkpoints' names: the first is 1."""
    state, loader = trainer.state, trainer.callback_handler.train_dataloader
    accumulated = trainer.args.gradient_accumulation_steps
    position = state.epoch or 0.0
    epoch = max(math.ceil(position) - 1, 0)
    if has_length(loader):
        fraction = position - epoch
        planned = state.max_steps / max(math.ceil(len(loader) / accumulated), 1)
    else:  # A stream counts as one epoch, which `max_steps` ends.
        fraction = 1.0 if stage is Stage.EPOCH else state.global_step / state.max_steps
        planned = 1.0
    return Progress(
        step=state.global_step,
        epoch=epoch,
        batches=state.global_step * accumulated,
        updates=state.global_step,
        stage=stage,
        is_logged=is_logged,
        epoch_fraction=fraction,
        planned_epochs=planned,
        may_stop=stage is not Stage.TRAINING,
    )


def is_at_epoch_end(trainer: LiveTrainer) -> bool:
    """Whether the step just taken is known to be its epoch's last."""
    control, position = trainer.control, float(trainer.state.epoch or 0.0)
    return bool(position.is_integer() or control.should_epoch_stop or control.should_training_stop)


def is_last_step(trainer: LiveTrainer) -> bool:
    """Whether the step about to be taken is known to end an epoch, or the run."""
    state, loader = trainer.state, trainer.callback_handler.train_dataloader
    steps = state.max_steps
    if has_length(loader):
        steps = math.ceil(len(loader) / trainer.args.gradient_accumulation_steps)
    return state.global_step + 1 == state.max_steps or (state.global_step + 1) % steps == 0
