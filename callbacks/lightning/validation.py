"""Validating the shadows too, for as long as their training may depend on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torchstab.callbacks.lightning.phases import Phase, Work
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.support import training_reads_validation
from torchstab.isolation.copying import copy_batch
from torchstab.isolation.fingerprint import Fingerprint, changes, fingerprint
from torchstab.isolation.patches import Patches
from torchstab.shadows.lockstep import Lockstep

Method = Callable[..., Any]


class ValidationMirror:
    """Makes phases of the validation loop's parts, so that each batch is loaded once.

    Shadows always do the first validation. They skip the later ones if no code reads its results
    and it left the main model as it was.
    """

    def __init__(
        self,
        trainer: Any,
        lockstep: Lockstep,
        in_phase: Callable[[Work], AbstractContextManager[Phase]],
    ) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._lockstep = lockstep
        self._in_phase = in_phase
        self._matters: bool | None = None
        self._before: Fingerprint = {}

    def follow(self, patches: Patches, mirrored: Sequence[Any]) -> None:
        """Patch the validation loop."""
        self._matters = training_reads_validation(self._trainer, mirrored) or None
        patches.wrap(self._loop, "on_run_start", self._start)
        patches.wrap(self._loop, "_evaluation_step", self._batch)
        patches.wrap(self._loop, "_store_dataloader_outputs", self._store)
        patches.wrap(self._loop, "on_run_end", self._end)

    def _start(self, on_run_start: Method) -> None:
        if not self._matters:
            self._before = self._fingerprint()
        frees_gradients = not self._trainer.fit_loop._should_accumulate()

        def work(_: Any, shadow: ShadowTrainer) -> None:
            if frees_gradients:
                shadow.trainer.lightning_module.on_validation_model_zero_grad()
            if self._matters is not False:
                shadow.first_loop_iter = shadow.trainer._logger_connector._first_loop_iter
                shadow.val_loop.batch_progress.load_state_dict(progress)
                shadow.val_loop.on_run_start()

        progress = self._loop.batch_progress.state_dict()
        with self._in_phase(work):
            on_run_start()

    def _batch(self, evaluation_step: Method, batch: Any, *position: Any) -> None:
        if self._matters is False or not self._lockstep.awake:
            evaluation_step(batch, *position)
            return
        pristine = copy_batch(batch)

        def work(_: Any, shadow: ShadowTrainer) -> None:
            shadow.val_loop.batch_progress.is_last_batch = self._loop.batch_progress.is_last_batch
            shadow.val_loop._evaluation_step(copy_batch(pristine), *position)

        with self._in_phase(work):
            evaluation_step(batch, *position)

    def _store(self, store: Method) -> None:
        def work(_: Any, shadow: ShadowTrainer) -> None:
            if self._matters is not False:
                shadow.val_loop._store_dataloader_outputs()

        with self._in_phase(work):
            store()

    def _end(self, on_run_end: Method) -> Any:
        def work(_: Any, shadow: ShadowTrainer) -> None:
            if self._matters is not False:
                shadow.val_loop.on_run_end()
                shadow.trainer._logger_connector._first_loop_iter = shadow.first_loop_iter

        with self._in_phase(work):
            outputs = on_run_end()
        if not self._matters:
            changed = changes(self._before, self._fingerprint())
            if changed and self._matters is False:
                self._lockstep.report_trouble(
                    f"Validation changed {changed[0]}, which it had not done before, so shadows "
                    f"had skipped it. Define on_validation_end on the module to make them validate."
                )
            self._matters = bool(changed)
        return outputs

    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self._trainer.lightning_module, self._trainer.optimizers, metrics=True)
