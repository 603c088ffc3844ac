"""Which of the user's callbacks each shadow runs a copy of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchstab.callbacks.lightning.dependence import sets_final_weights
from torchstab.callbacks.lightning.internals import callbacks_of
from torchstab.callbacks.lightning.namespaces import both, overrides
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
_FOLLOW_TRAINING = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_optimizer_step",
    "on_train_batch_end",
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
        if isinstance(callback, _CHANGE_TRAINING)
        or _is_an_average(callback)
        or any(_matches(callback, name) for name in named)
    ]


def _is_an_average(callback: Callback) -> bool:
    """Whether it follows every step, and puts in weights of its own at the end."""
    follows = any(overrides(callback, hook) for hook in _FOLLOW_TRAINING)
    return follows and bool(sets_final_weights(callback)) and not isinstance(callback, _CHECKPOINTS)


def _matches(callback: Callback, name: object) -> bool:
    if isinstance(name, str):
        return any(cls.__name__ == name for cls in type(callback).__mro__)
    return isinstance(callback, name) if isinstance(name, type) else callback is name
