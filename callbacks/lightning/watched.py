"""Lightning's side of `Mirroring`: which hooks to watch, and what stands in for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchstab.callbacks.lightning.internals import Internals, callbacks_of, state_of
from torchstab.callbacks.lightning.namespaces import DualCallback, both, overridden_hooks
from torchstab.isolation.fingerprint import Fingerprint
from torchstab.isolation.patches import Patches, Wrapped
from torchstab.isolation.torch_internals import version_of
from torchstab.isolation.walk import reachable
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.mirroring import CallbackCopies, Mirroring

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer

_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_", "on_train_batch_", "on_validation_")
_NOT_USERS = ("lightning.", "pytorch_lightning.", "torchstab.callbacks.")
_CHECKPOINTS = both("callbacks.Checkpoint")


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
        callbacks = callbacks_of(internals.trainer)
        self._hooks = {id(each): _users_hooks(each) for each in callbacks if each not in named}
        users = [c for c in callbacks if self._hooks.get(id(c)) and not isinstance(c, _CHECKPOINTS)]
        self.copied = [*named, *users]
        self.starting = [each for each in users if "on_fit_start" in self._hooks[id(each)]]
        self.mirroring = Mirroring(lockstep, users, named, both("Trainer"))
        for callback in callbacks:
            for hook in set(self._hooks.get(id(callback), ())) - {"on_fit_start"}:
                patches.wrap(callback, hook, partial(self._call, callback, hook))

    def callbacks_for(self, copies: CallbackCopies) -> list[Callback]:
        """What a shadow's trainer calls: its own copies, and stand-ins for the others."""
        own = []
        for callback in callbacks_of(self._internals.trainer):
            if self.mirroring.is_mirrored(callback):
                own.append(copies.by_id[id(callback)])
            elif hooks := self._hooks.get(id(callback)):
                own.append(stand_in := DualCallback())
                for hook in hooks:
                    setattr(stand_in, hook, partial(_replay, copies, callback, hook))
        return own

    def _call(
        self, callback: Callback, hook: str, call: Callable[..., object], *a: object, **k: object
    ) -> object:
        if self.mirroring.is_mirrored(callback):
            return call(*a, **k)
        with self.mirroring.watch(callback, hook, partial(self._fingerprint, hook, a[2:])):
            return call(*a, **k)

    def _fingerprint(self, hook: str, arguments: tuple[Any, ...]) -> Fingerprint:
        trainer = self._internals.trainer
        summary = state_of(trainer).fingerprint(gradients=hook in _GRADIENT_HOOKS)
        summary["the schedulers"] = [id(c.scheduler) for c in trainer.lr_scheduler_configs]
        monitors = tuple(f".{c.monitor}" for c in trainer.lr_scheduler_configs if c.monitor)
        logged = self._internals.logged_names
        summary["the scheduler's metric"] = [name for name in logged if name.endswith(monitors)]
        if hook in ("on_train_batch_start", "on_before_backward"):
            tensors = [part for part in reachable(*arguments[:1]) if isinstance(part, Tensor)]
            summary["the batch or its loss"] = [(id(t), version_of(t)) for t in tensors]
        return summary


def _replay(
    copies: CallbackCopies,
    callback: Callback,
    hook: str,
    trainer: Trainer,
    module: LightningModule,
    *_: object,
) -> None:
    copies.replay(callback, hook, module)


def _users_hooks(callback: Callback) -> list[str]:
    found = []
    for hook in overridden_hooks(callback, *_HOOKS, *_GRADIENT_HOOKS):
        method = getattr(callback, hook, None)
        method = method.args[-1] if isinstance(method, Wrapped) else method
        home = getattr(method, "__module__", None) or ""
        if hasattr(DualCallback, hook) and not home.startswith(_NOT_USERS):
            found.append(hook)
    return found
