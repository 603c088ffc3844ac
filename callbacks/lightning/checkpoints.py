"""What a checkpoint gives to whoever opens it: the kept model, the last step, or a shadow's own.

The checkpoint that `best_model_path` names holds the kept model, to load, test or predict.
Optimizers and shadows cannot go back to that step, so to `fit` it is a checkpoint of the last step:
it also holds whatever was different there.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from torchstab.callbacks.lightning.internals import Checkpoint, Internals, Method
from torchstab.callbacks.lightning.namespaces import SAVERS
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.weights import same_memory
from torchstab.shadows.group import ShadowGroup

LAST_STEP = "torchstab_last_step"
_PREFIX = "kept-"
_Edit = tuple[list[Any], Any]
"""The keys that lead to an entry of a checkpoint, and its value."""


class KeptCheckpoint:
    """Goes into the folder of the first of `savers`. Make it before the kept model is restored."""

    def __init__(self, internals: Internals, savers: list[ModelCheckpoint], step: int) -> None:
        self._internals, self._savers = internals, savers
        saver = savers[0]
        stem = os.path.join(saver.dirpath or "", f"{_PREFIX}step={step + 1}")
        names = (f"{stem}{f'-v{n}' if n else ''}{saver.FILE_EXTENSION}" for n in count())
        self._path = next(name for name in names if not saver.file_exists(name, internals.trainer))
        self._last = None if saver.save_weights_only else Forker()(internals.dump_checkpoint())

    def save(self) -> str:
        """Write the model as it stands, and return the path."""
        trainer = self._internals.trainer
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
                checkpoint = self._internals.dump_checkpoint()
                checkpoint[LAST_STEP] = _edits(checkpoint, self._last, [])
                trainer.strategy.save_checkpoint(checkpoint, self._path)
                trainer.strategy.barrier()
        except Exception:
            for saver, paths in zip(unranked, before, strict=True):
                saver.best_model_path, saver.last_model_path = paths
            raise
        for saver in unranked:
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.after_save_checkpoint(saver)  # Some loggers upload checkpoints.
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
    for saver in savers_of(trainer):
        if saver.monitor is None and os.path.basename(saver.best_model_path).startswith(_PREFIX):
            saver.best_model_path = "" if saver.save_last else saver.last_model_path
            saver.last_model_path = saver.last_model_path if saver.save_last else ""


def savers_of(trainer: Trainer) -> list[ModelCheckpoint]:
    """The trainer's `ModelCheckpoint` callbacks."""
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, SAVERS)]


def save_checkpoint(
    groups: dict[str, ShadowGroup],
    save: Method,
    checkpoint: Checkpoint,
    filepath: str | os.PathLike[str],
    *args: object,
    **kwargs: object,
) -> None:
    """Call the strategy's `save`. A shadow that opens the file will find its own state in it.

    `groups` are by their callbacks' `state_key`.
    """
    save(checkpoint, filepath, *args, **kwargs)
    path = os.fspath(filepath)
    for key, group in groups.items() if "://" not in path else ():
        for place, shadow in enumerate(group):
            if shadow.sandbox is not None:
                shadow.sandbox.disk.defer(path, partial(_extract, path, key, place))


def _extract(path: str, key: str, place: int, own_path: str) -> None:
    models = torch.load(path, weights_only=False)  # This very run has written it.
    shadows: Sequence[Checkpoint] = models.get("callbacks", {}).get(key, {}).get("shadows", ())
    if not shadows or "replica" not in shadows[place]:
        raise UnsupportedSetupError(
            f"Training reads {os.path.basename(path)}, which holds only the model's weights. A "
            f"shadow needs its own: save that checkpoint without save_weights_only."
        )
    own = shadows[place]["replica"]
    own["state_dict"].update({n: models["state_dict"][n] for n in shadows[place]["as_in_main"]})
    torch.save(own, own_path)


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
