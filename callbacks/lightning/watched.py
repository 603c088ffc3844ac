"""The user's callbacks that shadows do not run: watched, and their side effects replayed."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchstab.callbacks.lightning.dependence import (
    VALIDATION_HOOKS,
    training_reads,
    uses_datamodule,
)
from torchstab.callbacks.lightning.internals import callbacks_of, datamodule_of
from torchstab.callbacks.lightning.namespaces import DualCallback, overrides
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.isolation.fingerprint import Fingerprint, changes, fingerprint, outline
from torchstab.isolation.patches import Patches
from torchstab.isolation.surroundings import Trace
from torchstab.isolation.torch_internals import version_of
from torchstab.isolation.walk import reachable

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer

_GRADIENT_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    *_GRADIENT_HOOKS,
    "on_train_batch_end",
    "on_train_epoch_end",
    *(hook for hook in VALIDATION_HOOKS if hasattr(DualCallback, hook)),
)

_Trace = tuple[Trace, dict[str, object]]
"""What a hook left behind: in the surroundings, and values for the module's attributes."""


class WatchedCallbacks:
    """Wraps the hooks that users wrote on the callbacks that are not mirrored.

    Args:
        run: The user's fit.
        on_change: Gets a sentence, when a hook has changed what training depends on.
    """

    def __init__(self, run: LightningRun, on_change: Callable[[str], None]) -> None:
        self._run = run
        self._on_change = on_change
        self._hooks: dict[int, list[str]] = {}
        self._traces: dict[tuple[int, str], list[_Trace]] = defaultdict(list)
        self._unplayed: dict[tuple[int, int, str], deque[_Trace]] = {}

    def watch(self, exempt: Sequence[Callback], patches: Patches) -> None:
        """Start to watch the trainer's callbacks, but for those that are `exempt`."""
        for callback in callbacks_of(self._run.trainer):
            if callback in exempt:
                continue
            hooks = [hook for hook in _HOOKS if _is_users(callback, hook)]
            self._hooks[id(callback)] = hooks
            for hook in hooks:
                patches.wrap(callback, hook, partial(self._observe, callback, hook))

    def stand_in(self, callback: Callback) -> DualCallback | None:
        """What takes `callback`'s place for one shadow, if anything has to."""
        if not self._hooks.get(id(callback)):
            return None
        stand_in = DualCallback()
        for hook in self._hooks[id(callback)]:
            setattr(stand_in, hook, partial(self._replay, id(callback), hook))
        return stand_in

    def forget(self) -> None:
        """All shadows have been through the hooks so far."""
        self._traces.clear()
        self._unplayed.clear()

    def _observe(
        self, callback: Callback, hook: str, call: Callable[..., object], *a: object, **k: object
    ) -> object:
        module = self._run.model
        before = self._fingerprint(hook, a[2:])
        with self._run.surroundings.witness() as trace:
            result = call(*a, **k)
        changed = []
        passed_on: dict[str, object] = {}
        for name in changes(before, self._fingerprint(hook, a[2:])):
            value = vars(module).get(name, module)
            if type(value) is list and not value:
                passed_on[name] = []  # Lightning's manual has callbacks clear outputs.
            elif value is module or name == "training" or training_reads(module, name):
                changed.append(name)
            elif isinstance(value, bool | int | float | str):
                passed_on[name] = value
        if changed:
            name = type(callback).__name__
            self._on_change(
                f"{name}.{hook} changed {changed[0]} for the model alone. Pass "
                f"mirror=[{name}], so that each shadow runs its own copy of that callback."
            )
        self._traces[id(callback), hook].append((trace, passed_on))
        return result

    def _replay(
        self, callback: int, hook: str, trainer: Trainer, module: LightningModule, *_: object
    ) -> None:
        traces = self._traces[callback, hook]
        unplayed = self._unplayed.setdefault((id(trainer), callback, hook), deque(traces))
        if unplayed:  # A shadow's line search can call a hook more often than the model's.
            trace, passed_on = unplayed.popleft()
            trace.replay()
            vars(module).update(copy.deepcopy(passed_on))

    def _fingerprint(self, hook: str, arguments: tuple[Any, ...]) -> Fingerprint:
        trainer = self._run.trainer
        summary = fingerprint(
            trainer.lightning_module, trainer.optimizers, gradients=hook in _GRADIENT_HOOKS
        )
        for name in ("accumulate_grad_batches", "gradient_clip_val"):
            summary[f"trainer.{name}"] = getattr(trainer, name)
        if uses_datamodule(trainer):
            summary["the data module"] = outline(datamodule_of(trainer))
        summary["the optimizers"] = [*map(id, trainer.optimizers)]
        summary["the schedulers"] = [id(c.scheduler) for c in trainer.lr_scheduler_configs]
        monitors = tuple(f".{c.monitor}" for c in trainer.lr_scheduler_configs if c.monitor)
        summary["the scheduler's metric"] = [
            k for k in self._run.internals.logged_names if k.endswith(monitors)
        ]
        if hook in ("on_train_batch_start", "on_before_backward"):
            tensors = [part for part in reachable(*arguments[:1]) if isinstance(part, Tensor)]
            summary["the batch or its loss"] = [(id(t), version_of(t)) for t in tensors]
        return summary


def _is_users(callback: Callback, hook: str) -> bool:
    home = getattr(getattr(callback, hook), "__module__", None) or ""
    is_lightnings = home.startswith(("lightning.", "pytorch_lightning."))
    return overrides(callback, hook) and not is_lightnings
