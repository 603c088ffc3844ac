"""Giving a batch to a copy of the trainer, by the quickest way that gives the right result.

Every shadow runs the user's step on its own module, in its own sandbox, so nothing that the step
does can be lost. The choice is made anew for each batch, from the shadow's hooks and optimizer as
they then stand.

A *plain step* leaves out the calls that Lightning's loop makes to empty hooks, which take as long
as a small model does. Its result is the same bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

from torchstab.callbacks.lightning.internals import Method, Part
from torchstab.callbacks.lightning.namespaces import both, overridden_hooks
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stand_ins import off_rank_zero
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.stack import Stack, optimizer_obstacle

_SKIPPED_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_train_batch_start",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
)
_STRATEGIES = both("strategies.SingleDeviceStrategy")
_PRECISIONS = both(*(f"plugins.{kind}Precision" for kind in ("", "Double", "Half", "Mixed")))


class Fetcher:
    """As much of Lightning's data fetcher as one training step uses."""

    def __init__(self, fetch: Callable[[], tuple[Any, bool]]) -> None:
        self._fetch = fetch
        self.done = False

    def __next__(self) -> Any:
        fetched, self.done = self._fetch()
        return fetched


def train_on(shadow: Shadow, batch: Any) -> None:
    """Have a throw-away shadow train on one batch, outside any phase of the model's."""
    trainer, fetcher = ShadowTrainer.of(shadow), Fetcher(lambda: ((batch, 0, 0), False))
    with off_rank_zero():
        trainer.run(lambda: trainer.internals.do(Part.BATCH, fetcher))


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
            _take_plain_step(trainer, batch, is_last, lambda own: self._step(shadow, own))

    def finish(self) -> None:
        """Take the optimizer steps that the folds have left to the stack."""
        self._stack.step()

    def _step(self, shadow: Shadow, optimizer: Optimizer) -> None:
        trainer = ShadowTrainer.of(shadow)
        # A scheduler warns unless it has seen its own optimizer take the first step.
        if self._has_several and shadow.may_stack and trainer.trainer.global_step:
            obstacle = optimizer_obstacle(optimizer) or _needs_new_weights(trainer)
            shadow.note_stacking(obstacle)
            if not obstacle:
                self._stack.add(optimizer)
                return
        optimizer.step()


def _needs_new_weights(shadow: ShadowTrainer) -> str | None:
    """What may look at the weights in the rest of the batch, before the stack has stepped."""
    owners = (shadow.model, *shadow.mirrored)
    if any(overridden_hooks(owner, "on_train_batch_end") for owner in owners):
        return "on_train_batch_end runs at every step"
    for config in shadow.trainer.lr_scheduler_configs:
        kind = type(config.scheduler)
        if not kind.__module__.startswith(("torch.", "torchstab.")):
            return f"{kind.__name__} runs after the step"
    if overridden_hooks(shadow.model, "lr_scheduler_step"):
        return "lr_scheduler_step runs after the step"
    return None


def plain_step_obstacle(shadow: ShadowTrainer) -> str | None:
    """Why the next batch needs Lightning's own loop, as a clause; or None if it does not."""
    trainer, module = shadow.trainer, shadow.model
    plugin, optimizers = trainer.precision_plugin, trainer.optimizers
    if type(trainer.strategy) not in _STRATEGIES:
        return f"the strategy is {type(trainer.strategy).__name__}"
    if type(plugin) not in _PRECISIONS:
        return f"the precision plugin is {type(plugin).__name__}"
    if getattr(plugin, "scaler", None) is not None:
        return "each has its own gradient scaler"
    if not module.automatic_optimization or len(optimizers) != 1:
        return "optimization is manual"
    if not shadow.internals.has_usual_loop:
        return "the training loop was changed"
    for owner in (module, trainer.datamodule, *trainer.callbacks):
        if owner is not None and (hooks := overridden_hooks(owner, *_SKIPPED_HOOKS)):
            return f"{hooks[0]} runs at every step"
    return optimizer_obstacle(optimizers[0])


def _take_plain_step(
    shadow: ShadowTrainer, batch: Any, is_last: bool, step: Callable[[Optimizer], object]
) -> None:
    """Train on `batch`, in the order of Lightning's loop.

    Args:
        shadow: Has no `plain_step_obstacle`.
        batch: As the loader gave it.
        is_last: Whether the loader has nothing after it.
        step: Steps the optimizer, whose gradients are ready.
    """
    trainer, module, internals = shadow.trainer, shadow.model, shadow.internals
    plugin, (optimizer,) = trainer.precision_plugin, trainer.optimizers
    batch = move_data_to_device(plugin.convert_input(batch), trainer.strategy.root_device)
    index = internals.start_batch(batch, is_last)
    accumulated, is_accumulating = trainer.accumulate_grad_batches, internals.is_accumulating
    with torch.enable_grad():
        with internals.logging_from("training_step"):
            output = call_training_step(module, batch, index)
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if starts_afresh := index % accumulated == 0:
            # As `optimizer.zero_grad()`, without its calls to the profiler and the compiler.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        if (loss := outputs.pop("loss")) is not None:
            loss = loss / accumulated if accumulated > 1 else loss
            loss.backward()
            outputs["loss"] = loss.detach().clone()
    if not is_accumulating:
        if trainer.gradient_clip_val:
            module.clip_gradients(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        step(optimizer)
    internals.end_batch(outputs, batch, starts_afresh, not is_accumulating)


def call_training_step(module: LightningModule, batch: Any, index: int = 0) -> Any:
    """What `training_step` returns, in the trainer's precision, for a batch on its device."""
    step: Method = module.training_step
    if isinstance(step, MethodType) and "training_step" not in vars(module):
        takes_index = _takes_index(step.__func__)
    else:  # It belongs to this copy of the module, which the cache would keep alive.
        takes_index = _takes_index.__wrapped__(step)
    with module.trainer.precision_plugin.train_step_context():
        return step(batch, index) if takes_index else step(batch)


@lru_cache(maxsize=8)
def _takes_index(training_step: Method) -> bool:
    return is_param_in_hook_signature(training_step, "batch_idx", min_args=2)
