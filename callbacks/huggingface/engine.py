"""The shadow engine: every patch on the user's trainer, and all that relies on its call order.

The Trainer's loop is cut into phases: a step, an event between two steps, a log, and an
evaluation. The model does a phase, and then each shadow's own Trainer does it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path
from typing import Any

from accelerate.utils.memory import should_reduce_batch_size

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.collating import complete_collator
from torchstab.callbacks.huggingface.events import Events, users_callbacks
from torchstab.callbacks.huggingface.output import TrainerOutput
from torchstab.callbacks.huggingface.run import TrainerRun, TrainerScoring
from torchstab.callbacks.huggingface.shadow_trainer import ShadowTrainer
from torchstab.callbacks.huggingface.watching import fingerprint_of, has_own_training_code
from torchstab.data.tap import Tap
from torchstab.errors import UnsupportedSetupError, warn
from torchstab.isolation.fingerprint import changes
from torchstab.isolation.surroundings import Mark
from torchstab.isolation.weights import copy_weights, load_weights
from torchstab.shadows.guards import note_rank_question
from torchstab.shadows.leaks import HookSpan
from torchstab.shadows.phase import Phase
from torchstab.shadows.shadow import Shadow
from torchstab.studies.run import Stage
from torchstab.studies.session import Session
from torchstab.studies.study import Study

Method = Callable[..., Any]

_BETWEEN_STEPS = ("on_epoch_begin", "on_step_end", "on_epoch_end", "on_save")


class _Step(Enum):
    """How far the model is into a step that the shadows have yet to take."""

    NONE = auto()
    BEGUN = auto()
    TAKEN = auto()


class Engine:
    """Trains the shadows of one run. Make it just after `on_train_begin`.

    Args:
        run: The user's. It takes the engine's patches, which the caller undoes.
        studies: What the shadows are for.
        trial: The search's trial, if any.
    """

    def __init__(self, run: TrainerRun, studies: Sequence[Study], trial: object) -> None:
        self._run = run
        self._trainer = trainer = run.trainer
        self._output = TrainerOutput(run, Path(internals.output_dir(trainer, trial)))
        self._session = Session(studies, run, run, TrainerScoring(run), self._output)
        self._lockstep = self._session.lockstep
        self._events = run.events = Events(trainer, self._lockstep, run.mirror)
        self._mirroring = self._events.mirroring
        self._phase: Phase | None = None
        self._step = _Step.NONE
        self._logged_step = trainer.state.global_step
        self._is_logged = False
        self._tap: Tap | None = None
        self._first_weights = copy_weights(run.model) if trainer.args.auto_find_batch_size else None

    def start(self, span: HookSpan) -> None:
        """Tap the loader, patch the loop, and wake the shadows. `span` is of `on_train_begin`."""
        trainer, wrap = self._trainer, self._run.patches.wrap
        loader = trainer.callback_handler.train_dataloader
        assert loader is not None
        complete_collator(trainer, loader, self._run.patches)
        self._tap = self._session.tap(loader)
        wrap(trainer.callback_handler, "call_event", self._call_event)
        wrap(trainer, internals.EPOCH, self._epoch)
        wrap(trainer, "get_batch_samples", self._fetch)
        wrap(trainer, internals.REPORT, self._log)
        wrap(trainer, internals.EVALUATE, self._evaluate)
        wrap(trainer, internals.SAVE, self._save)
        wrap(trainer, internals.END, self._end)
        wrap(trainer, internals.LOAD_BEST, self._load_best)
        for question in internals.RANK_QUESTIONS:
            wrap(trainer, question, _ask_rank)
        self._session.start(self._run.progress(Stage.STEP))
        self._lockstep.redo(span, lambda shadow: ShadowTrainer.of(shadow).begin_training())

    def close(self, error: BaseException | None = None) -> None:
        """Stop the tapped workers, and let the studies conclude."""
        tap, self._tap = self._tap, None
        if tap is None:
            return
        tap.remove()
        self._session.close(error, in_step=self._step is not _Step.TAKEN)
        if self._first_weights and isinstance(error, Exception) and should_reduce_batch_size(error):
            # A shadow runs out of memory after the model's step. The next try starts afresh.
            load_weights(self._run.model, self._first_weights)
            for optimizer in self._run.optimizers:
                optimizer.state.clear()
            self._session.forget()

    def point_to_kept(self) -> None:
        """Make the kept model the trainer's best, unless the user named a metric for that."""
        state, kept = self._trainer.state, self._output.kept
        if kept is not None and self._trainer.args.metric_for_best_model is None:
            state.best_global_step, state.best_model_checkpoint = kept

    def _epoch(self, run_epoch: Method, *args: Any, **kwargs: Any) -> None:
        # After the resume of a run that a study had stopped, the Trainer would take one more step.
        if not (self._output.has_stopped and self._trainer.control.should_training_stop):
            run_epoch(*args, **kwargs)

    def _fetch(
        self, get_batch_samples: Method, batches: Iterator[Any], count: int, device: object
    ) -> Any:
        """A step begins. Each shadow will count the tokens of its own batches."""
        if self._events.depth:
            return get_batch_samples(batches, count, device)
        assert self._tap is not None
        self._catch_up()
        fetched = [(batch, self._tap.variants(batch)) for batch in islice(batches, count)]
        if fetched:
            self._session.before_update(self._run.is_last_step())
            step = [self._lockstep.meet(batch, own, _train_on) for batch, own in fetched]
            self._phase = Phase(self._lockstep, lambda s: ShadowTrainer.of(s).follow_step(s, step))
            self._phase.mark()
            self._step = _Step.BEGUN
        return get_batch_samples(chain((batch for batch, _ in fetched), batches), count, device)

    def _call_event(self, _: Method, event: str, *args: Any, **more: Any) -> Any:
        if event == "on_train_end":  # Any earlier, and `save_total_limit` would delete the last.
            self.point_to_kept()
        if event not in _BETWEEN_STEPS or self._events.depth:
            control = self._events.call(event, *args, **more)
            if event == "on_pre_optimizer_step":
                self._step = _Step.TAKEN
            elif event == "on_train_end" and self._session.final_weights.are_other:
                self._output.restore_again()
            return control
        if event == "on_step_end" and self._phase is None:
            raise UnsupportedSetupError(
                f"torchstab cannot follow {type(self._trainer).__name__}, whose own training loop "
                f"does not fetch through get_batch_samples. Override training_step or "
                f"compute_loss, and leave the loop to the Trainer."
            )
        self._begin(lambda shadow: ShadowTrainer.of(shadow).call(event), event)
        self._trainer.control = self._events.call(event, *args, **more)
        self._catch_up(is_needed=bool(self._mirroring.mirrored))
        self._is_logged |= self._trainer.control.should_log
        # The readings of an epoch's last step wait for whatever callbacks do at its end.
        if event == "on_step_end" and not self._run.is_at_epoch_end():
            self._read(Stage.STEP)
        elif event == "on_epoch_end":
            self._read(Stage.EPOCH)
        return self._trainer.control

    def _log(self, report: Method, *args: Any, **kwargs: Any) -> None:
        if self._trainer.control.should_log:
            self._begin(lambda shadow: ShadowTrainer.of(shadow).log(), "on_log")
        report(*args, **kwargs)
        self._catch_up()

    def _evaluate(self, evaluate: Method, trial: object, *args: Any, **kwargs: Any) -> Any:
        """Shadows evaluate only where that can bear on their training."""
        if self._events.depth:
            return evaluate(trial, *args, **kwargs)
        start = self._begin(lambda shadow: ShadowTrainer.of(shadow).evaluate(*args, **kwargs))
        before = fingerprint_of(self._trainer)
        metrics = evaluate(trial, *args, **kwargs)
        matters = self._mirroring.mirrored or changes(before, fingerprint_of(self._trainer))
        if start is not None and has_own_training_code(self._trainer):  # It may read a global.
            matters = matters or self._run.surroundings.written_since(start)
        self._catch_up(is_needed=any(self._run.processes.gather(bool(matters))))
        return metrics

    def _save(self, save: Method, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if not self._events.depth and self._step is _Step.NONE:
            self._catch_up()
            if self._run.is_at_epoch_end():  # A resumed run would never take this check.
                self._read(Stage.EPOCH)
            is_best = trainer.state.best_global_step == trainer.state.global_step
            if is_best and trainer.args.load_best_model_at_end:
                self._session.note_best(self._run.progress(Stage.STEP))
        self._lockstep.agree()
        if trainer.args.should_save and not trainer.args.save_only_model and self._tap is not None:
            self._output.save_studies(self._session.studies, self._step is not _Step.TAKEN)
        save(*args, **kwargs)

    def _end(self, finalize: Method, *args: Any, **kwargs: Any) -> Any:
        """Hand over the kept model before anything logs, saves or uploads it."""
        self._catch_up()
        self._session.end_training(self._run.progress(Stage.TRAINING), self._best_step())
        self.close()
        self._trainer.accelerator.wait_for_everyone()
        return finalize(*args, **kwargs)

    def _load_best(self, load_best: Method) -> None:
        if self._output.kept is None:
            load_best()
        elif (step := self._output.kept[0]) != self._best_step():
            warn(
                f"The model has the weights of step {step}, which torchstab kept, and not those "
                f"of step {self._best_step()}, which load_best_model_at_end would load. For the "
                f"latter, pass restore_best=False."
            )

    def _best_step(self) -> int | None:
        """The step whose weights the Trainer itself is going to load."""
        folder = self._trainer.state.best_model_checkpoint
        if folder is None or not self._trainer.args.load_best_model_at_end:
            return None
        return int(folder.rpartition("-")[2])

    def _begin(self, work: Callable[[Shadow], object], event: str | None = None) -> Mark | None:
        self._catch_up()
        hooks = [getattr(each, event) for each in users_callbacks(self._trainer)] if event else []
        is_frequent = event in ("on_step_end", "on_log")
        may_act = bool(self._mirroring.mirrored) or not is_frequent
        has_hooks = may_act and not all(map(internals.is_built_in, hooks))
        self._lockstep.begin(has_hooks, is_frequent)
        self._phase = Phase(self._lockstep, work)
        self._phase.mark()
        return self._phase.start

    def _catch_up(self, is_needed: bool = True) -> None:
        try:
            if self._phase is not None:
                self._phase.complete(is_needed)
        finally:
            if self._phase is None or self._phase.is_in_step or not is_needed:
                self._phase, self._step = None, _Step.NONE
        self._events.end_phase()

    def _read(self, stage: Stage) -> None:
        step = self._trainer.state.global_step
        is_logged, self._is_logged = self._is_logged and step > self._logged_step, False
        if is_logged:
            self._logged_step = step
        self._session.read(self._run.progress(stage, is_logged))
        if not self._lockstep.is_on_trial:
            self._first_weights = None


def _train_on(shadow: Shadow, batch: Any) -> None:
    ShadowTrainer.of(shadow).step([batch])


def _ask_rank(is_first: Callable[[], bool]) -> bool:
    note_rank_question()
    return is_first()
