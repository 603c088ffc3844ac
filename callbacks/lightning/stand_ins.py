"""Trainers for copies of the user's module: they answer as the real one does, and write nothing."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from torchstab.callbacks.lightning.internals import LiveTrainer, do_nothing
from torchstab.callbacks.lightning.namespaces import CHECKPOINTS, STOPPERS
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import class_attribute
from torchstab.isolation.walk import BULK
from torchstab.shadows.guards import note_rank_question

LARGEST_COPIED_ARRAY = 2**26
"""In bytes. A larger NumPy array on the module is taken for data, which copies can only read."""


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="torchstab-")


class _SilentLogger(DummyLogger):
    @property
    def log_dir(self) -> str:
        return _scratch().name

    save_dir = root_dir = log_dir


class _WithoutValidation(dict[str, Tensor]):
    """The metrics of a shadow that has skipped a validation, and has dropped the older ones."""

    def __missing__(self, name: str) -> Tensor:
        raise UnsupportedSetupError(
            f"Training reads {name!r} from trainer.callback_metrics, and shadows have skipped "
            f"validation, since nothing had used it. Define on_validation_end on the module."
        )


class SilentTrainer(LiveTrainer):
    """Goes in front of the class of a copied trainer. See `silence`."""

    users_callbacks: list[Callback]
    missed_validation = False

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        metrics = super().callback_metrics
        return _WithoutValidation(metrics) if self.missed_validation else metrics

    @property
    def is_global_zero(self) -> bool:
        note_rank_question()
        return False  # What code does only on the first process, it does only once.

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [c for c in self.users_callbacks if isinstance(c, CHECKPOINTS)]

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return [c for c in self.users_callbacks if isinstance(c, STOPPERS)]

    @property
    def log_dir(self) -> str:
        return _scratch().name

    default_root_dir = log_dir
    save_checkpoint = print = do_nothing


@cache
def _silent_class(trainer_class: type) -> type:
    if issubclass(trainer_class, SilentTrainer):
        return trainer_class
    return type(f"Shadow{trainer_class.__name__}", (SilentTrainer, trainer_class), {})


def silence(copied: LiveTrainer, users: LiveTrainer) -> SilentTrainer:
    """Turn a copy of the user's trainer into one that logs and saves nothing."""
    trainer_class: type = copied.__class__
    copied.__class__ = _silent_class(trainer_class)
    assert isinstance(copied, SilentTrainer)
    copied.users_callbacks = users.callbacks
    copied.loggers = [_SilentLogger() for _ in copied.loggers]
    return copied


class _Rank(int):
    """A rank that reports each function for which `rank_zero_only` compares it with 0."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        if not torch.compiler.is_compiling() and (fn := sys._getframe(1).f_locals.get("fn")):
            note_rank_question(fn)
        return int(self) == other


@contextmanager
def off_rank_zero() -> Iterator[None]:
    """Run a copy's code without what is marked `rank_zero_only`."""
    marker = vars(rank_zero_only)
    rank, marker["rank"] = marker["rank"], _Rank(marker["rank"] or 1)
    try:
        yield
    finally:
        marker["rank"] = rank


@contextmanager
def questions_reported(trainer: LiveTrainer, saw_metrics: Callable[[], None]) -> Iterator[None]:
    """During the block, report code that asks the user's trainer for its rank or its metrics."""
    cls: Any = type(trainer)
    marker = vars(rank_zero_only)
    is_first, metrics, rank = cls.is_global_zero, cls.callback_metrics, marker["rank"]

    def is_global_zero(self: LiveTrainer) -> Any:
        if self is trainer:
            note_rank_question()
        return is_first.__get__(self)

    def callback_metrics(self: LiveTrainer) -> Any:
        if self is trainer and not torch.compiler.is_compiling():
            saw_metrics()
        return metrics.__get__(self)

    marker["rank"] = _Rank(rank)
    try:
        with (
            class_attribute(cls, "is_global_zero", property(is_global_zero)),
            class_attribute(cls, "callback_metrics", property(callback_metrics)),
        ):
            yield
    finally:
        marker["rank"] = int(marker["rank"])


def share_bulk(forker: Forker, trainer: LiveTrainer) -> None:
    """Keep `forker` from copying a data module's tables and lists, or a module's large arrays."""
    for value in vars(trainer.datamodule).values() if trainer.datamodule is not None else ():
        is_sized = hasattr(type(value), "__len__") and getattr(value, "ndim", 1) > 0
        if is_sized and not hasattr(value, "dataset") and len(value) > BULK:
            forker.substitute(value, value)
    for value in vars(trainer.lightning_module).values():
        if isinstance(value, np.ndarray) and value.nbytes > LARGEST_COPIED_ARRAY:
            forker.substitute(value, value.view()).flags.writeable = False
