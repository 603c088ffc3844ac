"""The callbacks that each shadow runs a copy of from the start. `watched` finds the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchstab.callbacks.lightning.internals import callbacks_of
from torchstab.callbacks.lightning.namespaces import both
from torchstab.callbacks.solution import UseSolution

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

AVERAGING: tuple[type, ...] = (UseSolution, *both("callbacks.WeightAveraging"))
STOCHASTIC_AVERAGING = both("callbacks.StochasticWeightAveraging")
_CHANGE_TRAINING: tuple[type, ...] = (
    *AVERAGING,
    *STOCHASTIC_AVERAGING,
    *both(
        "callbacks.BaseFinetuning",
        "callbacks.GradientAccumulationScheduler",
        "callbacks.ModelPruning",
    ),
)
_CHECKPOINTS = both("callbacks.Checkpoint")


def mirrored_callbacks(
    trainer: Trainer, named: Sequence[object], ours: Sequence[Callback]
) -> list[Callback]:
    """Those that `mirror=` names, and those known to change the model, in the trainer's order."""
    callbacks = callbacks_of(trainer)
    for name in named:
        found = [callback for callback in callbacks if _matches(callback, name)]
        if not found:
            raise ValueError(f"mirror= names {name!r}, which is not among the Trainer's callbacks.")
        if any(isinstance(callback, _CHECKPOINTS) or callback in ours for callback in found):
            raise ValueError(f"mirror= names {name!r}, which must run only once. Leave it out.")
    return [
        callback
        for callback in callbacks
        if isinstance(callback, _CHANGE_TRAINING) or any(_matches(callback, name) for name in named)
    ]


def _matches(callback: Callback, name: object) -> bool:
    if isinstance(name, str):
        return any(cls.__name__ == name for cls in type(callback).__mro__)
    return isinstance(callback, name) if isinstance(name, type) else callback is name
