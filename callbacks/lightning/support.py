"""Which set-ups shadows can follow, and what following a given one takes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

from torchstab.callbacks.lightning.namespaces import both, overrides
from torchstab.callbacks.solution import UseSolution
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.walk import names_in, own_methods

_CHANGE_TRAINING = (
    UseSolution,
    *both(
        "callbacks.BaseFinetuning",
        "callbacks.GradientAccumulationScheduler",
        "callbacks.ModelPruning",
        "callbacks.StochasticWeightAveraging",
        "callbacks.WeightAveraging",
    ),
)
_SUPPORTED_STRATEGIES = both("strategies.SingleDeviceStrategy", "strategies.DDPStrategy")
_SHARDED_STRATEGIES = both(
    "strategies.DeepSpeedStrategy", "strategies.SingleDeviceXLAStrategy", "strategies.XLAStrategy"
)
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_SET_UP = ("__init__", "prepare_data", "setup", "train_dataloader", "val_dataloader")
VALIDATION_HOOKS = tuple(
    f"on_validation_{event}"
    for event in (
        "start",
        "epoch_start",
        "batch_start",
        "batch_end",
        "epoch_end",
        "end",
        "model_eval",
        "model_train",
    )
)


def require_supported_trainer(trainer: Any, who: str) -> None:
    """Refuse what is known at `setup`."""
    strategy = trainer.strategy
    if not isinstance(strategy, _SUPPORTED_STRATEGIES) or isinstance(strategy, _SHARDED_STRATEGIES):
        raise UnsupportedSetupError(
            f"{who} does not support {type(strategy).__name__}: a shadow is a whole copy of the "
            f'model, on CPU or GPU. Train on one device, or with strategy="ddp".'
        )
    for hook in ("training_step", "validation_step"):
        if (
            "dataloader_iter"
            in inspect.signature(getattr(trainer.lightning_module, hook)).parameters
        ):
            raise UnsupportedSetupError(
                f"{who} cannot follow {hook}(dataloader_iter), which fetches its own batches. "
                f"Write it as {hook}(batch, batch_idx)."
            )
    if trainer.fit_loop._combined_loader is not None:
        raise UnsupportedSetupError(
            f"{who} came too late to swap examples: the training loader was started before any "
            f"callback, as trainer.estimated_stepping_batches does in a DataModule's setup. Read "
            f"that in configure_optimizers."
        )


def require_supported_optimizers(trainer: Any, who: str) -> None:
    """Refuse optimizers whose state is spread over processes."""
    for optimizer in trainer.optimizers:
        if type(optimizer).__module__.startswith("torch.distributed"):
            raise UnsupportedSetupError(
                f"{who} does not support {type(optimizer).__name__}, whose state is spread over "
                f"processes. Use the optimizer that it wraps."
            )


def mirrored_callbacks(trainer: Any, named: Sequence[Any]) -> list[Any]:
    """The callbacks that each shadow runs a copy of, in the trainer's order."""

    def matches(callback: Any, name: Any) -> bool:
        if isinstance(name, str):
            return any(cls.__name__ == name for cls in type(callback).__mro__)
        return isinstance(callback, name) if isinstance(name, type) else callback is name

    for name in named:
        found = [callback for callback in trainer.callbacks if matches(callback, name)]
        if not found:
            raise ValueError(f"mirror= names {name!r}, which is not among the Trainer's callbacks.")
        if any(isinstance(c, both("callbacks.Checkpoint")) or hasattr(c, "lanes") for c in found):
            raise ValueError(f"mirror= names {name!r}, which must run only once. Leave it out.")
    return [
        callback
        for callback in trainer.callbacks
        if isinstance(callback, _CHANGE_TRAINING) or any(matches(callback, n) for n in named)
    ]


def mentions(objects: Sequence[Any], *names: str) -> bool:
    """Whether the methods that users wrote for `objects` use any of `names`."""
    return any(not _names_used(item.__class__).isdisjoint(names) for item in objects)


def training_reads(module: Any, attribute: str) -> bool:
    """Whether any of the module's methods uses `attribute`, but for those that build and load."""
    return attribute.startswith("_") or attribute in _names_used(module.__class__, _SET_UP)


def uses_datamodule(trainer: Any) -> bool:
    """Whether a step can depend on the data module's attributes."""
    return trainer.datamodule is not None and (
        any(overrides(trainer.datamodule, hook) for hook in _TRANSFER_HOOKS)
        or training_reads(trainer.lightning_module, "datamodule")
    )


@cache
def _names_used(cls: type, left_out: tuple[str, ...] = ()) -> frozenset[str]:
    methods = [inspect.unwrap(m) for m in own_methods(cls) if m.__name__ not in left_out]
    return frozenset(name for method in methods for name in names_in(method.__code__))


def training_reads_validation(trainer: Any, mirrored: Sequence[Any]) -> bool:
    """Whether any code could carry a result of validation into training."""
    readers = [trainer.lightning_module, *mirrored]
    return (
        any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        or any(overrides(reader, hook) for reader in readers for hook in VALIDATION_HOOKS)
        or mentions(readers, "callback_metrics", "logged_metrics", "progress_bar_metrics")
    )


def check_waits_for_epoch_end(trainer: Any, mirrored: Sequence[Any]) -> bool:
    """Whether an epoch's check comes after its end hooks, and not right after its last step.

    It waits only if those hooks could change the weights, and nothing reads it before them.
    """
    late_hooks = ("on_train_batch_end", "on_train_epoch_end", *VALIDATION_HOOKS)
    if not mirrored and not any(overrides(trainer.lightning_module, hook) for hook in late_hooks):
        return False
    for callback in trainer.callbacks:
        if isinstance(callback, both("callbacks.ModelCheckpoint")):
            by_step = callback._every_n_train_steps > 0 or callback._train_time_interval
            if by_step or not callback._should_save_on_train_epoch_end(trainer):
                return False
    readers = [*trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs]
    return not any((r.monitor or "").startswith(("stability", "early_stopping/")) for r in readers)
