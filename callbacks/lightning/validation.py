"""Validating the shadows too, for as long as their training may depend on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torchstab.callbacks.lightning.internals import Method, Part
from torchstab.callbacks.lightning.namespaces import overridden_hooks
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer, TrainerWork
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.fingerprint import changes

_InPhase = Callable[[Part, TrainerWork], AbstractContextManager[object]]


class ValidationMirror:
    """Makes phases of the validation loop's parts, so that each batch is loaded once.

    Shadows always do the first validation. They skip the later ones if it left the model as it
    was, and they run no hook, callback or scheduler that could read its results.
    """

    def __init__(self, run: LightningRun, in_phase: _InPhase) -> None:
        self._run, self._internals, self._in_phase = run, run.internals, in_phase
        has_plateau = any(config.reduce_on_plateau for config in run.trainer.lr_scheduler_configs)
        has_hooks = bool(overridden_hooks(run.model, "on_train", "on_validation"))
        self._affects_training = has_plateau or has_hooks
        self._has_validated = self._is_skipped = False
        run.internals.wrap(Part.VALIDATION_START, self._start, run.patches)
        run.internals.wrap(Part.VALIDATION_BATCH, self._batch, run.patches)
        run.internals.wrap(Part.VALIDATION_OUTPUTS, self._store, run.patches)
        run.internals.wrap(Part.VALIDATION_END, self._end, run.patches)

    def _start(self, on_run_start: Method) -> None:
        self._affects_training |= bool(self._run.mirrored)
        self._is_skipped = self._has_validated and not self._affects_training
        if not self._affects_training:
            self._before = self._run.state.fingerprint(metrics=True), self._run.surroundings.mark()
        frees_gradients = not self._internals.is_accumulating

        def work(_: object, shadow: ShadowTrainer) -> None:
            if frees_gradients:
                shadow.model.on_validation_model_zero_grad()
            if not self._is_skipped:
                shadow.internals.start_validation(self._internals)

        with self._in_phase(Part.VALIDATION_START, work):
            on_run_start()

    def _batch(self, evaluation_step: Method, batch: Any, *position: object) -> None:
        if self._is_skipped or not self._run.lockstep.awake:
            evaluation_step(batch, *position)
            return
        pristine = copy_batch(batch)

        def work(_: object, shadow: ShadowTrainer) -> None:
            shadow.internals.validate_batch(self._internals, copy_batch(pristine), *position)

        with self._in_phase(Part.VALIDATION_BATCH, work):
            evaluation_step(batch, *position)

    def _store(self, store: Method) -> None:
        def work(_: object, shadow: ShadowTrainer) -> None:
            if not self._is_skipped:
                shadow.internals.do(Part.VALIDATION_OUTPUTS)

        with self._in_phase(Part.VALIDATION_OUTPUTS, work):
            store()

    def _end(self, on_run_end: Method) -> object:
        def work(_: object, shadow: ShadowTrainer) -> None:
            if self._is_skipped:
                for name in logged:
                    shadow.internals.readings.pop(name, None)
            else:
                shadow.internals.end_validation()
            shadow.trainer.missed_validation = self._is_skipped

        logged = [name.partition(".")[2] for name in self._internals.logged_names]
        with self._in_phase(Part.VALIDATION_END, work):
            outputs = on_run_end()
        if not self._affects_training:
            before, start = self._before
            changed = changes(before, self._run.state.fingerprint(metrics=True))
            changed += self._run.surroundings.written_since(start)
            if changed and self._is_skipped:
                self._run.lockstep.notice(
                    changed,
                    f"Validation changed {changed[0]}, which it had not done before, so shadows "
                    f"had skipped it. Define on_validation_end on the module to make them do it.",
                )
            self._affects_training, self._has_validated = bool(changed), True
        return outputs
