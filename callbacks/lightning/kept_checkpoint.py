"""The checkpoint that `best_model_path` names.

To load, test or predict, it holds the kept model. Optimizers and shadows cannot go back to that
step, so to `fit` it is a checkpoint of the last step: it also holds whatever was different there.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchstab.callbacks.lightning.internals import Checkpoint, announce_checkpoint
from torchstab.callbacks.lightning.namespaces import both
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.errors import describe, warn
from torchstab.isolation.copying import Forker
from torchstab.isolation.weights import same_memory

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

LAST_STEP = "torchstab_last_step"
_PREFIX = "kept-"
_SAVERS = both("callbacks.ModelCheckpoint")
_Edit = tuple[list[Any], Any]
"""The keys that lead to an entry of a checkpoint, and its value."""


class KeptCheckpoint:
    """Goes into the folder of the user's `ModelCheckpoint`, and becomes its best."""

    def __init__(self, run: LightningRun, savers: list[ModelCheckpoint], step: int) -> None:
        self._run = run
        self._savers = savers
        saver = savers[0]
        stem = os.path.join(saver.dirpath or "", f"{_PREFIX}step={step + 1}")
        names = (f"{stem}{f'-v{n}' if n else ''}{saver.FILE_EXTENSION}" for n in count())
        self._path = next(name for name in names if not saver.file_exists(name, run.trainer))
        self._last: Checkpoint | None = None
        if not saver.save_weights_only:
            self._last = Forker()(run.internals.dump_checkpoint())

    @classmethod
    def before_restoring(cls, run: LightningRun, step: int) -> KeptCheckpoint | None:
        """Note the state of the last step, if this trainer saves checkpoints at all."""
        savers = [s for s in _savers(run.trainer) if s.save_top_k != 0 or s.save_last]
        if not savers or run.internals.is_fast_dev_run:
            return None
        try:
            return cls(run, savers, step)
        except Exception as error:  # Whatever broke training off must not cost the restore too.
            if not run.trainer.interrupted:
                raise
            warn(f"The kept model could not be saved ({describe(error)}).")
            return None

    def save(self) -> str:
        """Write the model as it stands, and return the path."""
        trainer = self._run.trainer
        # Loading a checkpoint sets `best_model_path` to the one in it, so that is set first.
        unranked = [
            s for s in self._savers if s.monitor is None and s.best_model_path != self._path
        ]
        before = [(saver.best_model_path, saver.last_model_path) for saver in unranked]
        for saver in unranked:
            saver.last_model_path = saver.last_model_path or saver.best_model_path
            saver.best_model_path = self._path
        try:
            if self._last is None:
                trainer.save_checkpoint(self._path, weights_only=True)
            else:
                checkpoint = self._run.internals.dump_checkpoint()
                checkpoint[LAST_STEP] = _edits(checkpoint, self._last, [])
                trainer.strategy.save_checkpoint(checkpoint, self._path)
                trainer.strategy.barrier()
        except Exception:
            for saver, paths in zip(unranked, before, strict=True):
                saver.best_model_path, saver.last_model_path = paths
            raise
        for saver in unranked:
            announce_checkpoint(saver, trainer)
        return self._path


def turn_to_last_step(checkpoint: Checkpoint) -> None:
    """Make a kept model's checkpoint one that training can go on from. Others stay as they are."""
    for (*path, key), value in checkpoint.pop(LAST_STEP, ()):
        entry: Any = checkpoint
        for parent in path:
            entry = entry[parent]
        entry[key] = value


def release_best(trainer: Trainer) -> None:
    """Before another `fit`: a `ModelCheckpoint` deletes what it takes for its own best."""
    for saver in _savers(trainer):
        if saver.monitor is None and os.path.basename(saver.best_model_path).startswith(_PREFIX):
            saver.best_model_path = "" if saver.save_last else saver.last_model_path
            saver.last_model_path = saver.last_model_path if saver.save_last else ""


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, _SAVERS)]


def _edits(now: Any, then: Any, path: list[Any]) -> list[_Edit]:
    """What turns `now` into `then`."""
    if isinstance(now, Mapping) and isinstance(then, Mapping):
        if now.keys() == then.keys() or not path:
            return [edit for key in then for edit in _edits(now.get(key), then[key], [*path, key])]
    elif isinstance(now, list | tuple) and type(then) is type(now) and len(now) == len(then):
        edits = [edit for i, item in enumerate(then) for edit in _edits(now[i], item, [*path, i])]
        if isinstance(now, list) or not edits:
            return edits
    elif isinstance(now, Tensor) and isinstance(then, Tensor):
        is_dense = now.layout is then.layout is torch.strided and now.device == then.device
        if is_dense and (same_memory(now, then) or torch.equal(now, then)):
            return []
    elif type(now) is type(then) and (not isinstance(now, int | float | str) or now == then):
        return []
    return [(path, then)]
