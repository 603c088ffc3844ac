"""A shadow's training batch without the calls that Lightning's loop makes to empty hooks.

Those calls take as long as a small model does. The step itself is still the user's own code on the
shadow's own module and optimizer, so the result is the same bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

from torchstab.callbacks.lightning.internals import callbacks_of, datamodule_of
from torchstab.callbacks.lightning.namespaces import both
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.shadows.stack import optimizer_obstacle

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
_DEFAULT_HOOKS = {
    base: [(hook, getattr(base, hook)) for hook in _SKIPPED_HOOKS if hasattr(base, hook)]
    for base in both("LightningModule", "Callback", "LightningDataModule")
}
_STRATEGIES = both("strategies.SingleDeviceStrategy")
_PRECISIONS = both(*(f"plugins.{kind}Precision" for kind in ("", "Double", "Half", "Mixed")))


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
    for owner in (module, datamodule_of(trainer), *callbacks_of(trainer)):
        if owner is not None and (hook := _skipped_hook_of(owner)):
            return f"{hook} runs at every step"
    return optimizer_obstacle(optimizers[0])


def take_plain_step(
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
    arguments = (batch, index) if _takes_index(module.training_step) else (batch,)
    with torch.enable_grad():
        with internals.logging_from("training_step"), plugin.train_step_context():
            output = module.training_step(*arguments)
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if starts_afresh := index % accumulated == 0:
            _zero_gradients(optimizer)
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


def _zero_gradients(optimizer: Optimizer) -> None:
    """As `optimizer.zero_grad()`, without its calls to the profiler and the compiler."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _skipped_hook_of(owner: object) -> str | None:
    """The first of the skipped hooks that a module, data module or callback has its own of."""
    cls, own = type(owner), vars(owner)
    defaults = next(hooks for base, hooks in _DEFAULT_HOOKS.items() if isinstance(owner, base))
    for hook, default in defaults:
        if getattr(cls, hook) is not default or hook in own:
            return hook
    return None


def _takes_index(training_step: Callable[..., Any]) -> bool:
    if isinstance(training_step, MethodType):
        return _function_takes_index(training_step.__func__)
    return _function_takes_index.__wrapped__(training_step)


@lru_cache(maxsize=8)
def _function_takes_index(training_step: Callable[..., Any]) -> bool:
    return is_param_in_hook_signature(training_step, "batch_idx", min_args=2)
