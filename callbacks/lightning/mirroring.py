"""Lightning's side of `Mirroring`: which callbacks each shadow runs, and what stands in for others.

Some are mirrored from the start. The hooks of the user's other callbacks are watched.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from torchstab.callbacks.lightning.internals import Internals, Method
from torchstab.callbacks.lightning.namespaces import (
    CHECKPOINTS,
    DualCallback,
    both,
    overridden_hooks,
)
from torchstab.callbacks.solution import UseSolution
from torchstab.isolation.fingerprint import Fingerprint
from torchstab.isolation.patches import Patches, Wrapped
from torchstab.isolation.torch_internals import version_of
from torchstab.isolation.walk import reachable
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.mirroring import CallbackCopies, Mirroring

SWA = both("callbacks.StochasticWeightAveraging")
AVERAGING: tuple[type, ...] = (UseSolution, *SWA, *both("callbacks.WeightAveraging"))
_CHANGE_TRAINING = AVERAGING + both(
    "callbacks.BaseFinetuning", "callbacks.GradientAccumulationScheduler", "callbacks.ModelPruning"
)
_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_", "on_train_batch_", "on_validation_")
_NOT_USERS = ("lightning.", "pytorch_lightning.", "torchstab.callbacks.")


def mirrored_callbacks(
    callbacks: Sequence[Callback], named: Sequence[object], ours: Sequence[Callback]
) -> list[Callback]:
    """Those that `mirror=` names, and those known to change the model, in the trainer's order."""
    for name in named:
        found = [callback for callback in callbacks if _matches(callback, name)]
        if not found:
            raise ValueError(f"mirror= names {name!r}, which is not among the Trainer's callbacks.")
        if any(isinstance(callback, CHECKPOINTS) or callback in ours for callback in found):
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


class WatchedCallbacks:
    """Wraps the hooks that users wrote on their callbacks.

    Args:
        internals: Of the user's trainer.
        lockstep: Has the shadows.
        named: The callbacks to mirror from the start.
        patches: Gets the wrappers.

    Attributes:
        copied: The callbacks of which each shadow holds a copy, idle or not.
        starting: Those of the user's own that have `on_fit_start`.
    """

    def __init__(
        self, internals: Internals, lockstep: Lockstep, named: Sequence[Callback], patches: Patches
    ) -> None:
        self._internals = internals
        callbacks = internals.trainer.callbacks
        self._hooks = {id(each): _users_hooks(each) for each in callbacks if each not in named}
        users = [c for c in callbacks if self._hooks.get(id(c)) and not isinstance(c, CHECKPOINTS)]
        self.copied = [*named, *users]
        self.starting = [each for each in users if "on_fit_start" in self._hooks[id(each)]]
        self.mirroring = Mirroring(lockstep, users, named, both("Trainer"))
        for callback in callbacks:
            for hook in set(self._hooks.get(id(callback), ())) - {"on_fit_start"}:
                patches.wrap(callback, hook, partial(self._call, callback, hook))

    def callbacks_for(self, copies: CallbackCopies) -> list[Callback]:
        """What a shadow's trainer calls: its own copies, and stand-ins for the others."""

        def replay(callback: Callback, hook: str, _: Trainer, module: nn.Module, *a: Any) -> None:
            copies.replay(callback, hook, module)

        own = []
        for callback in self._internals.trainer.callbacks:
            if self.mirroring.is_mirrored(callback):
                own.append(copies.by_id[id(callback)])
            elif hooks := self._hooks.get(id(callback)):
                own.append(stand_in := DualCallback())
                for hook in hooks:
                    setattr(stand_in, hook, partial(replay, callback, hook))
        return own

    def _call(self, callback: Callback, hook: str, call: Method, *a: object, **k: object) -> object:
        if self.mirroring.is_mirrored(callback):
            return call(*a, **k)
        with self.mirroring.watch(callback, hook, partial(self._fingerprint, hook, a[2:])):
            return call(*a, **k)

    def _fingerprint(self, hook: str, arguments: tuple[Any, ...]) -> Fingerprint:
        configs = self._internals.trainer.lr_scheduler_configs
        summary = self._internals.state.fingerprint(gradients=hook in _GRADIENT_HOOKS)
        summary["the schedulers"] = [id(c.scheduler) for c in configs]
        monitors = tuple(f".{c.monitor}" for c in configs if c.monitor)
        logged = self._internals.logged_names
        summary["the scheduler's metric"] = [name for name in logged if name.endswith(monitors)]
        if hook in ("on_train_batch_start", "on_before_backward"):
            tensors = [part for part in reachable(*arguments[:1]) if isinstance(part, Tensor)]
            summary["the batch or its loss"] = [(id(t), version_of(t)) for t in tensors]
        return summary


def _users_hooks(callback: Callback) -> list[str]:
    found = []
    for hook in overridden_hooks(callback, *_HOOKS, *_GRADIENT_HOOKS):
        method = getattr(callback, hook)
        method = method.args[-1] if isinstance(method, Wrapped) else method
        if not (getattr(method, "__module__", None) or "").startswith(_NOT_USERS):
            found.append(hook)
    return found
