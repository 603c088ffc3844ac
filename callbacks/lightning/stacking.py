"""Choosing, for each batch of each shadow, the quickest way that gives the right result.

Every shadow runs the user's step on its own module, in its own sandbox, so nothing that the step
does can be lost. The choice is made anew for each batch, from the shadow's hooks and optimizer as
they then stand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from torchstab.callbacks.lightning.feeding import Fetcher
from torchstab.callbacks.lightning.internals import Part
from torchstab.callbacks.lightning.namespaces import overrides
from torchstab.callbacks.lightning.plain_step import plain_step_obstacle, take_plain_step
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.stack import Stack, optimizer_obstacle


class Stacking:
    """Trains shadows on their batches, and steps the optimizers of folds as one `Stack`."""

    def __init__(self, shadows: Sequence[Shadow]) -> None:
        self._stack = Stack()
        self._has_several = sum(shadow.may_stack for shadow in shadows) > 1

    def train(self, shadow: Shadow, batch: Any, is_last: bool) -> None:
        """Train `shadow` on `batch`, inside its turn. Call `finish` after all the turns.

        Args:
            shadow: It is awake.
            batch: Its own version, as the loader gave it.
            is_last: Whether the loader has nothing after it.
        """
        trainer = ShadowTrainer.of(shadow)
        obstacle = "the loader gave no batch" if batch is None else plain_step_obstacle(trainer)
        if obstacle:
            shadow.note_stacking(obstacle)
            trainer.internals.do(Part.BATCH, Fetcher(lambda: ((batch, 0, 0), is_last)))
        else:
            take_plain_step(trainer, batch, is_last, lambda own: self._step(shadow, own))

    def finish(self) -> None:
        """Take the optimizer steps that the folds have left to the stack."""
        self._stack.step()

    def _step(self, shadow: Shadow, optimizer: Optimizer) -> None:
        trainer = ShadowTrainer.of(shadow)
        # A scheduler warns unless it has seen its own optimizer take the first step.
        if not (self._has_several and shadow.may_stack and trainer.trainer.global_step):
            optimizer.step()
            return
        obstacle = optimizer_obstacle(optimizer) or _needs_new_weights(trainer)
        shadow.note_stacking(obstacle)
        if obstacle:
            optimizer.step()
        else:
            self._stack.add(optimizer)


def _needs_new_weights(shadow: ShadowTrainer) -> str | None:
    """What may look at the weights in the rest of the batch, before the stack has stepped."""
    if any(overrides(owner, "on_train_batch_end") for owner in (shadow.model, *shadow.mirrored)):
        return "on_train_batch_end runs at every step"
    for config in shadow.trainer.lr_scheduler_configs:
        kind = type(config.scheduler)
        if not kind.__module__.startswith(("torch.", "torchstab.")):
            return f"{kind.__name__} runs after the step"
    if overrides(shadow.model, "lr_scheduler_step"):
        return "lr_scheduler_step runs after the step"
    return None
