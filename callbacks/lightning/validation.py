"""Validating the shadows too, for as long as their training may depend on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any

from torchstab.callbacks.lightning.internals import Method, Part
from torchstab.callbacks.lightning.namespaces import overridden_hooks
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.phases import TrainerWork
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.fingerprint import Fingerprint, changes
from torchstab.isolation.patches import Patches
from torchstab.shadows.lockstep import Lockstep


class _EffectOnTraining(Enum):
    """Whether validation has been seen to change anything that training depends on."""

    UNKNOWN = auto()
    SOME = auto()
    NONE = auto()


class ValidationMirror:
    """Makes phases of the validation loop's parts, so that each batch is loaded once.

    Shadows always do the first validation. They skip the later ones if it left the model as it
    was, and they run no hook, callback or scheduler that could read its results.
    """

    def __init__(
        self,
        run: LightningRun,
        lockstep: Lockstep,
        in_phase: Callable[[TrainerWork, Part], AbstractContextManager[object]],
    ) -> None:
        self._run = run
        self._internals = run.internals
        self._lockstep = lockstep
        self._in_phase = in_phase
        has_plateau = any(config.reduce_on_plateau for config in run.trainer.lr_scheduler_configs)
        is_read = has_plateau or overridden_hooks(run.model, "on_train", "on_validation")
        self._effect = _EffectOnTraining.SOME if is_read else _EffectOnTraining.UNKNOWN

    def follow(self, patches: Patches) -> None:
        """Patch the validation loop."""
        self._internals.wrap(Part.VALIDATION_START, self._start, patches)
        self._internals.wrap(Part.VALIDATION_BATCH, self._batch, patches)
        self._internals.wrap(Part.VALIDATION_OUTPUTS, self._store, patches)
        self._internals.wrap(Part.VALIDATION_END, self._end, patches)

    def _start(self, on_run_start: Method) -> None:
        if self._run.mirrored:
            self._effect = _EffectOnTraining.SOME
        if self._effect is not _EffectOnTraining.SOME:
            self._before = self._fingerprint(), self._run.surroundings.mark()
        frees_gradients = not self._internals.is_accumulating
        progress = self._internals.validation_progress

        def work(_: object, shadow: ShadowTrainer) -> None:
            if frees_gradients:
                shadow.model.on_validation_model_zero_grad()
            if self._effect is not _EffectOnTraining.NONE:
                shadow.internals.start_validation(progress)

        with self._in_phase(work, Part.VALIDATION_START):
            on_run_start()

    def _batch(self, evaluation_step: Method, batch: Any, *position: object) -> None:
        if self._effect is _EffectOnTraining.NONE or not self._lockstep.awake:
            evaluation_step(batch, *position)
            return
        pristine = copy_batch(batch)

        def work(_: object, shadow: ShadowTrainer) -> None:
            shadow.internals.validate_batch(self._internals, copy_batch(pristine), *position)

        with self._in_phase(work, Part.VALIDATION_BATCH):
            evaluation_step(batch, *position)

    def _store(self, store: Method) -> None:
        def work(_: object, shadow: ShadowTrainer) -> None:
            if self._effect is not _EffectOnTraining.NONE:
                shadow.internals.do(Part.VALIDATION_OUTPUTS)

        with self._in_phase(work, Part.VALIDATION_OUTPUTS):
            store()

    def _end(self, on_run_end: Method) -> object:
        def work(_: object, shadow: ShadowTrainer) -> None:
            if self._effect is not _EffectOnTraining.NONE:
                shadow.internals.end_validation()
            shadow.trainer.missed_validation = self._effect is _EffectOnTraining.NONE
            for name in logged if shadow.trainer.missed_validation else ():
                shadow.internals.readings.pop(name, None)

        logged = [name.partition(".")[2] for name in self._internals.logged_names]
        with self._in_phase(work, Part.VALIDATION_END):
            outputs = on_run_end()
        if self._effect is not _EffectOnTraining.SOME:
            before, start = self._before
            changed = changes(before, self._fingerprint())
            changed += self._run.surroundings.written_since(start)
            if changed and self._effect is _EffectOnTraining.NONE:
                self._lockstep.notice(
                    changed,
                    f"Validation changed {changed[0]}, which it had not done before, so shadows "
                    f"had skipped it. Define on_validation_end on the module to make them do it.",
                )
            self._effect = _EffectOnTraining.SOME if changed else _EffectOnTraining.NONE
        return outputs

    def _fingerprint(self) -> Fingerprint:
        return self._run.state.fingerprint(metrics=True)
