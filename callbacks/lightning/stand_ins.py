"""Trainers for copies of the user's module: they answer as the real one does, and write nothing."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from torchstab.callbacks.lightning.namespaces import both
from torchstab.callbacks.lightning.support import mentions, training_reads
from torchstab.isolation.copying import Forker
from torchstab.isolation.muting import LoaderChoice, muted
from torchstab.isolation.walk import BULK
from torchstab.studies.study import Study


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="torchstab-")


class _SilentLogger(DummyLogger):
    @property
    def log_dir(self) -> str:
        return _scratch().name

    save_dir = root_dir = log_dir


class _Silent:
    users_callbacks: list[Any]
    asked_rank = False

    @property
    def is_global_zero(self) -> bool:
        self.asked_rank = True
        return False  # Code that writes files is expected to ask this first.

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

    def save_checkpoint(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        pass

    def print(self, *args: Any, **kwargs: Any) -> None:
        pass


@cache
def _silent_class(trainer_class: type) -> type:
    return type(f"Shadow{trainer_class.__name__}", (_Silent, trainer_class), {})


def silence(trainer: Any, main: Any) -> Any:
    """Turn a copy of the trainer `main` into one that logs and saves nothing."""
    trainer.__class__ = _silent_class(trainer.__class__)
    trainer.users_callbacks = main.callbacks
    trainer._loggers = [_SilentLogger() for _ in trainer._loggers]
    return trainer


def silent_view(trainer: Any) -> Any:
    """A silent trainer that reads its progress from `trainer`, and has nothing to step."""
    view = silence(copy.copy(trainer), trainer)
    connector = view._accelerator_connector = copy.copy(trainer._accelerator_connector)
    connector.strategy = object.__new__(type(trainer.strategy))
    vars(connector.strategy).update(vars(trainer.strategy))
    connector.strategy._reset_optimizers_and_schedulers()
    return view


@contextmanager
def quietly(choose_loader: LoaderChoice | None = None) -> Iterator[None]:
    """Run a copy's code without its prints, its saves, or what is marked `rank_zero_only`."""
    marker: Any = rank_zero_only
    rank, marker.rank = marker.rank, marker.rank or 1
    try:
        with muted(choose_loader):
            yield
    finally:
        marker.rank = rank


def share_bulk(forker: Forker, trainer: Any) -> None:
    """Keep `forker` from copying tables, arrays and lists of files that only loading uses."""
    module, datamodule = trainer.lightning_module, trainer.datamodule
    others = [callback for callback in trainer.callbacks if not isinstance(callback, Study)]
    values = list(vars(datamodule).values()) if datamodule is not None else []
    values += [
        value
        for name, value in vars(module).items()
        if not (isinstance(value, Tensor) or training_reads(module, name) or mentions(others, name))
    ]
    for value in values:
        is_sized = hasattr(type(value), "__len__") and getattr(value, "ndim", 1) > 0
        if is_sized and not hasattr(value, "dataset") and len(value) > BULK:
            forker.substitute(value, value)
