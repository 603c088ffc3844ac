"""Trainers for copies of the user's module: they answer as the real one does, and write nothing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers.logger import DummyLogger
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from torchstab.callbacks.lightning.dependence import mentions, training_reads
from torchstab.callbacks.lightning.internals import callbacks_of, datamodule_of, replace_loggers
from torchstab.callbacks.lightning.namespaces import both
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.walk import BULK

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule, Trainer

    _Trainer = Trainer
else:
    _Trainer = object


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="torchstab-")


class _SilentLogger(DummyLogger):
    @property
    def log_dir(self) -> str:
        return _scratch().name

    save_dir = root_dir = log_dir


class SilentTrainer(_Trainer):
    """Goes in front of the class of a copied trainer. See `silence`."""

    callbacks: list[Callback]
    datamodule: LightningDataModule | None
    users_callbacks: list[Callback]
    asked_rank = False
    skips_logging = False

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        if self.skips_logging:
            raise UnsupportedSetupError(
                "Training reads trainer.callback_metrics inside another package, where torchstab "
                "did not see it. Name it in any method of the module, and shadows will log too."
            )
        return super().callback_metrics

    @property
    def is_global_zero(self) -> bool:
        self.asked_rank = True
        return False  # What code does only on the first process, it does only once.

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [c for c in self.users_callbacks if isinstance(c, both("callbacks.Checkpoint"))]

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return [c for c in self.users_callbacks if isinstance(c, both("callbacks.EarlyStopping"))]

    @property
    def log_dir(self) -> str:
        return _scratch().name

    default_root_dir = log_dir

    def save_checkpoint(self, filepath: str | os.PathLike[str], *a: object, **k: object) -> None:
        pass

    def print(self, *args: object, **kwargs: object) -> None:
        pass


@cache
def _silent_class(trainer_class: type) -> type:
    if issubclass(trainer_class, SilentTrainer):
        return trainer_class
    return type(f"Shadow{trainer_class.__name__}", (SilentTrainer, trainer_class), {})


def silence(copied: Trainer, users: Trainer) -> SilentTrainer:
    """Turn a copy of the user's trainer into one that logs and saves nothing."""
    trainer_class: type = copied.__class__
    copied.__class__ = _silent_class(trainer_class)
    assert isinstance(copied, SilentTrainer)
    copied.users_callbacks = callbacks_of(users)
    replace_loggers(copied, _SilentLogger)
    return copied


@contextmanager
def off_rank_zero() -> Iterator[None]:
    """Run a copy's code without what is marked `rank_zero_only`."""
    marker = vars(rank_zero_only)
    rank = marker["rank"]
    marker["rank"] = rank or 1
    try:
        yield
    finally:
        marker["rank"] = rank


def share_bulk(forker: Forker, trainer: Trainer, readers: Sequence[Callback]) -> None:
    """Keep `forker` from copying tables, arrays and lists of files that only loading uses.

    Args:
        forker: Will copy the trainer's module.
        trainer: The user's trainer or a shadow's.
        readers: The callbacks that will be copied with it.
    """
    module, datamodule = trainer.lightning_module, datamodule_of(trainer)
    values = list(vars(datamodule).values()) if datamodule is not None else []
    values += [
        value
        for name, value in vars(module).items()
        if not (
            isinstance(value, Tensor) or training_reads(module, name) or mentions(readers, name)
        )
    ]
    for value in values:
        is_sized = hasattr(type(value), "__len__") and getattr(value, "ndim", 1) > 0
        if is_sized and not hasattr(value, "dataset") and len(value) > BULK:
            forker.substitute(value, value)
