"""Where a Lightning fit's results go: loggers, the module, and a checkpoint of the kept model."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from torchstab import tags
from torchstab.callbacks.lightning.checkpoints import KeptCheckpoint, savers_of
from torchstab.callbacks.lightning.internals import logger_prefix
from torchstab.callbacks.lightning.namespaces import both, overridden_hooks
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.scoring import last_hooks
from torchstab.callbacks.solution import UseSolution, hold_solutions
from torchstab.dashboard.folders import REPORT_FOLDER, Destination, join
from torchstab.errors import describe, warn
from torchstab.isolation.fingerprint import changes, fingerprint
from torchstab.isolation.weights import copy_weights, load_weights
from torchstab.studies.final_weights import FinalWeights

_BOARDS = both("loggers.TensorBoardLogger")


class LightningOutput:
    """See `Output`. The kept weights overrule other callbacks, and the module overrules both."""

    def __init__(self, run: LightningRun) -> None:
        self._run = run
        self._trainer = run.trainer
        self._restore: Callable[[], None] | None = None
        self._checkpoint: KeptCheckpoint | None = None

    @property
    def destination(self) -> Destination:
        board = next((each for each in self._trainer.loggers if isinstance(each, _BOARDS)), None)
        logger = board or self._trainer.logger
        if logger is None or self._trainer.fast_dev_run:
            return Destination()
        # Not `trainer.log_dir`: that waits for all processes, and may be shared by many runs.
        if not isinstance(folder := logger.log_dir, str):
            # Where ModelCheckpoint puts the run's checkpoints.
            root, version = logger.save_dir or self._trainer.default_root_dir, logger.version
            version = version if isinstance(version, str) else f"version_{version}"
            folder = join(root, str(logger.name), version)
        writer = None if board is None else board.experiment
        return Destination(writer, join(folder, REPORT_FOLDER), logger_prefix(board))

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(readings), step)
        shown = next((tag for tag in tags.ON_PROGRESS_BAR if tag in readings), None)
        on_bar = {} if shown is None else {tags.ON_PROGRESS_BAR[shown]: readings[shown]}
        tensors = {tag: torch.tensor(value) for tag, value in readings.items()}
        self._run.internals.add_readings(tensors, on_bar)

    def request_stop(self) -> None:
        self._trainer.should_stop = True

    def hand_over(self, restore: Callable[[], None], step: int) -> str | None:
        trainer, self._checkpoint = self._trainer, None
        savers = [saver for saver in savers_of(trainer) if saver.save_top_k != 0 or saver.save_last]
        if savers and not (trainer.fast_dev_run or self._run.may_be_alone):
            try:
                self._checkpoint = KeptCheckpoint(self._run.internals, savers, step)
            except Exception as error:  # What broke training off must not cost the restore too.
                if not trainer.interrupted:
                    raise
                warn(f"The kept model could not be saved ({describe(error)}).")
        if any(isinstance(callback, UseSolution) for callback in self._run.mirrored):
            hold_solutions(trainer)
        self._restore = restore
        restore()
        return self._save_kept()

    def end_training(self, run_last_hooks: Callable[[], None], final: FinalWeights) -> str | None:
        """Keep the restored weights through the callbacks' last hooks, but not the module's.

        Returns:
            The name of a weight that those hooks changed, and that scored copies had unchanged.
        """
        model, callbacks = self._run.model, self._trainer.callbacks
        if self._restore is not None:
            self._after_callbacks("on_train_end", self._restore)
        before, is_foreseen = fingerprint(model), final.are_other or last_hooks(model, model)
        names = set(self._run.state.weights())
        run_last_hooks()
        names &= self._run.state.weights().keys()
        changed = changes(before, fingerprint(model))
        if self._restore is not None and changed:
            final.overwrite_averages()
            self._save_kept()
        if self._restore is not None and any(overridden_hooks(c, "on_fit_end") for c in callbacks):
            weights = copy_weights(model)
            self._after_callbacks("on_fit_end", lambda: load_weights(model, weights))
        return None if is_foreseen else next((name for name in changed if name in names), None)

    def _save_kept(self) -> str | None:
        try:
            return None if self._checkpoint is None else self._checkpoint.save()
        except Exception as error:  # The model in memory is the kept one, and must reach the user.
            if self._run.processes.count > 1:
                raise
            warn(f"The kept model is restored, but could not be saved ({describe(error)}).")
            return None

    def _after_callbacks(self, hook: str, action: Callable[[], None]) -> None:
        def call(last: Callable[..., None], *args: object, **kwargs: object) -> None:
            last(*args, **kwargs)
            action()

        self._run.patches.wrap(self._trainer.callbacks[-1], hook, call)
