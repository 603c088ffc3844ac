"""What training can depend on, read from the names that the user's methods use."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING

from torchstab.callbacks.lightning.internals import datamodule_of
from torchstab.callbacks.lightning.namespaces import overrides
from torchstab.isolation.code import names_in, own_methods
from torchstab.isolation.walk import reachable

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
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
_METRIC_NAMES = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
_SET_UP = ("__init__", "prepare_data", "setup", "train_dataloader", "val_dataloader")
_WRITES_WEIGHTS = frozenset({"load_state_dict", "copy_to", "copy_", "update_bn"})


def mentions(objects: Iterable[object], *names: str) -> bool:
    """Whether the methods that users wrote for `objects` use any of `names`."""
    classes: list[type] = [item.__class__ for item in objects]
    return any(not _names_used(cls).isdisjoint(names) for cls in classes)


def training_reads(module: object, attribute: str) -> bool:
    """Whether any of the module's methods uses `attribute`, but for those that build and load."""
    cls: type = module.__class__
    return attribute.startswith("_") or attribute in _names_used(cls, _SET_UP)


def uses_datamodule(trainer: Trainer) -> bool:
    """Whether a step can depend on the data module's attributes."""
    datamodule = datamodule_of(trainer)
    return datamodule is not None and (
        any(overrides(datamodule, hook) for hook in TRANSFER_HOOKS)
        or training_reads(trainer.lightning_module, "datamodule")
    )


def training_reads_metrics(trainer: Trainer, mirrored: Sequence[Callback]) -> bool:
    """Whether any code could carry what `self.log` is given into training."""
    has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    return has_plateau or names_metrics([trainer.lightning_module, *mirrored])


def names_metrics(objects: Sequence[object]) -> bool:
    """Whether any code that `objects` can reach names the trainer's logged metrics."""
    functions = (found for found in reachable(*objects) if type(found) is FunctionType)
    return any(not names_in(function.__code__).isdisjoint(_METRIC_NAMES) for function in functions)


def training_reads_validation(trainer: Trainer, mirrored: Sequence[Callback]) -> bool:
    """Whether any code could carry a result of validation into training."""
    readers = [trainer.lightning_module, *mirrored]
    return training_reads_metrics(trainer, mirrored) or any(
        overrides(reader, hook) for reader in readers for hook in VALIDATION_HOOKS
    )


def sets_final_weights(item: object) -> list[str]:
    """The last hooks in which a module or callback puts in other weights, as an average does."""
    cls: type = item.__class__
    hooks = ("on_train_end", "on_fit_end")
    return [hook for hook in hooks if _WRITES_WEIGHTS & _names_reached(cls, hook)]


@cache
def _names_used(cls: type, left_out: tuple[str, ...] = ()) -> frozenset[str]:
    methods = [inspect.unwrap(m) for m in own_methods(cls) if m.__name__ not in left_out]
    return frozenset(name for method in methods for name in names_in(method.__code__))


@cache
def _names_reached(cls: type, start: str) -> frozenset[str]:
    """The names that the method `start` uses, and the class's own methods that it calls."""
    reached = {start}
    methods = [inspect.unwrap(method) for method in own_methods(cls)]
    while called := [method for method in methods if method.__name__ in reached]:
        methods = [method for method in methods if method not in called]
        reached.update(name for method in called for name in names_in(method.__code__))
    return frozenset(reached)
