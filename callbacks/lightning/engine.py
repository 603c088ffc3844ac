"""The shadow engine: the order in which the model, its shadows and the studies take their turns.

Lightning's fit loop is cut into phases: the start of training, of an epoch, one batch, the parts of
validation, the end of an epoch, of training. The model does a phase, and then each shadow's own
copy of the loop does it, from the same random state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from torchstab import tags
from torchstab.callbacks.lightning import checkpoints, refusals
from torchstab.callbacks.lightning.feeding import Feeder
from torchstab.callbacks.lightning.internals import Internals, Method, Part, act_only_if
from torchstab.callbacks.lightning.mirroring import mirrored_callbacks
from torchstab.callbacks.lightning.namespaces import CHECKPOINTS, SAVERS, STOPPERS, overridden_hooks
from torchstab.callbacks.lightning.original import LightningRun
from torchstab.callbacks.lightning.output import LightningOutput
from torchstab.callbacks.lightning.scoring import LightningScoring
from torchstab.callbacks.lightning.shadow_trainer import LightningPhase, ShadowTrainer, TrainerWork
from torchstab.callbacks.lightning.stacking import Fetcher, Stacking, train_on
from torchstab.callbacks.lightning.stand_ins import off_rank_zero, questions_reported
from torchstab.callbacks.lightning.termination import sigterm_agreed
from torchstab.callbacks.lightning.validation import ValidationMirror
from torchstab.errors import Problems
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.walk import Sealed
from torchstab.shadows.leaks import HookSpan
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.versions import Versions
from torchstab.studies.run import Progress, Stage
from torchstab.studies.session import Session

if TYPE_CHECKING:
    from torchstab.callbacks.base import StudyCallback

_HOOKS = {
    Part.TRAIN_START: ("on_train_start",),
    Part.EPOCH_START: ("on_train_epoch_start",),
    Part.EPOCH_END: ("on_train_epoch_end",),
    Part.VALIDATION_START: ("on_validation_start", "on_validation_epoch_start"),
    Part.VALIDATION_END: ("on_validation_end", "on_validation_epoch_end"),
}
"""Where the user's code runs in such a phase, a control repeats it."""


class _Fit(Enum):
    """How far the fit has come."""

    SET_UP = auto()
    STARTED = auto()
    TRAINING = auto()
    ENDED = auto()


class Engine(Sealed):
    """Trains the shadows of all of a trainer's stability callbacks, for one `fit`."""

    def __init__(self, trainer: Trainer, callbacks: Sequence[StudyCallback]) -> None:
        self._internals, self._callbacks = Internals(trainer), callbacks
        self._trainer, self._who = self._internals.trainer, type(callbacks[0]).__name__
        with Problems() as problems:
            refusals.check_trainer(trainer, self._who, problems)
            if len({callback.loader for callback in callbacks}) > 1:
                problems.refuse("All stability callbacks must have the same loader=.")
            with problems.collected():
                named = [name for callback in callbacks for name in callback.mirror]
                mirrored = mirrored_callbacks(self._trainer.callbacks, named, callbacks)
        self._patches, self._listening = Patches(), ExitStack()
        studies = [callback.study for callback in callbacks]
        self._run = run = LightningRun(self._internals, self._patches, mirrored)
        self._output = LightningOutput(run)
        self._session = Session(studies, run, run, LightningScoring(run), self._output)
        self._lockstep = self._session.lockstep
        self._feeder = Feeder(self._internals, self._session, callbacks[0].loader)
        self._fit = _Fit.SET_UP
        self._phase: LightningPhase | None = None
        self._reading: Callable[[], Progress | None] | None = None
        self._batches_at_phase_start: int | None = None
        checkpoints.release_best(trainer)
        self._internals.wrap(Part.LOAD_CHECKPOINT, self._load_checkpoint, self._patches)
        self._internals.wrap(Part.LOADERS_READY, self._tap, self._patches)
        self._patches.wrap(self._trainer.callbacks[0], "on_fit_start", self._before_fit_start)
        self._internals.wrap(Part.AFTER_FIT_START, self._after_fit_start, self._patches)
        self._fit_start: HookSpan | None = None

    def follow(self) -> None:
        """Patch the phases of the loop."""
        with Problems() as problems:
            refusals.check_optimizers(self._trainer, self._who, problems)
        wrappers: dict[Part, Method] = {
            Part.TRAIN_START: self._train_start,
            Part.LOAD_DATA: self._load_data,
            Part.LOAD_VALIDATION_DATA: self._load_data,
            Part.EPOCH_START: partial(self._plain_phase, Part.EPOCH_START),
            Part.BATCH: self._batch,
            Part.AFTER_BATCH: self._after_batch,
            Part.EPOCH_END: self._epoch_end,
            Part.TRAIN_END: self._train_end,
        }
        for part in (Part.EPOCH_RESET, Part.BATCH_DONE, Part.EPOCH_DONE):
            if self._internals.has(part):
                wrappers[part] = partial(self._count, part)
        for part, wrapper in wrappers.items():
            self._internals.wrap(part, wrapper, self._patches)
        self._session.prepare_board()

    def catch_up(self) -> bool:
        """A checkpoint is being saved. Return whether the shadows are in step with the model."""
        if self._lockstep.has_trouble:
            return False
        if self._fit is _Fit.TRAINING and not self._run.may_be_alone:
            if not self._is_in_step:
                self._catch_up()
            self._lockstep.agree()
        return self._is_in_step

    def close_after_exception_hooks(self, close: Callable[[], None]) -> None:
        """Call `close` after every callback's `on_exception`, as one may save a checkpoint."""

        def act(on_exception: Method, exception: BaseException) -> None:
            close()
            on_exception(exception)

        self._patches.wrap(self._trainer.strategy, "on_exception", act)

    def close(self, error: BaseException | None) -> None:
        """Take off every patch, stop the tapped workers, and let the studies conclude."""
        fit, self._fit = self._fit, _Fit.ENDED
        try:
            if fit is not _Fit.ENDED:
                self._session.close(error, self._is_in_step)
            if fit is _Fit.SET_UP and error is None:
                self._session.skip([c.study for c in self._callbacks if c.was_loaded])
        finally:
            self._patches.undo()
            self._listening.close()
            self._feeder.remove()

    @property
    def _is_in_step(self) -> bool:
        model_has_yet_to_step = self._batches_at_phase_start == self._internals.batches_done
        return self._phase is None or self._phase.is_in_step or model_has_yet_to_step

    def _load_checkpoint(self, load: Method, *args: object, **kwargs: object) -> None:
        load(*args, **kwargs)
        checkpoints.turn_to_last_step(self._internals.loaded_checkpoint)

    def _before_fit_start(self, first_hook: Method, *args: object) -> None:
        self._fit_start = self._span()
        first_hook(*args)

    def _after_fit_start(self, go_on: Method) -> None:
        if self._fit_start is not None:
            self._fit_start.end()
            self._sanity_check = self._span()
        go_on()

    def _span(self) -> HookSpan:
        streams = RandomStreams(devices=[self._trainer.strategy.root_device])
        return HookSpan(lambda: self._run.state, streams)

    def _tap(self, load_states: Method) -> None:
        self._feeder.tap()
        load_states()

    def _start(self) -> None:
        run, patches = self._run, self._patches
        run.start(self._lockstep)
        self._mirroring = mirroring = run.watched.mirroring
        reported = questions_reported(self._trainer, mirroring.saw_metrics)
        self._listening.enter_context(reported)
        self._listening.enter_context(sigterm_agreed(self._internals, patches))
        self._serve_readers()
        ValidationMirror(run, self._in_part)
        self._fit = _Fit.STARTED
        self._session.start(run.progress(Stage.STEP, is_counted=True))
        self._stacking = Stacking(self._lockstep.shadows)
        groups = {callback.state_key: callback.study.group for callback in self._callbacks}
        save = partial(checkpoints.save_checkpoint, groups)
        patches.wrap(self._trainer.strategy, "save_checkpoint", save)
        if self._fit_start is not None:
            self._sanity_check.end()
            self._lockstep.leaks.before_first_check = self._sanity_check
            with off_rank_zero():
                self._lockstep.redo(self._fit_start, lambda s: ShadowTrainer.of(s).start_fit())

    @contextmanager
    def _in_phase(self, phase: LightningPhase) -> Iterator[None]:
        """The body is the model's part. After an exception the phase stays, for `catch_up`."""
        self._phase, self._reading, self._batches_at_phase_start = phase, None, None
        yield
        phase.complete()
        self._phase = self._batches_at_phase_start = None
        self._mirroring.end_phase(self._trainer.callbacks)
        self._read()

    @contextmanager
    def _in_part(self, part: Part, work: TrainerWork | None = None) -> Iterator[None]:
        """The body is the model's `part`, which is no batch. By default shadows do the same."""
        owners, hooks = (self._run.model, *self._run.watched.copied), _HOOKS.get(part, ())
        reloads = part is Part.EPOCH_START and self._trainer.reload_dataloaders_every_n_epochs
        self._lockstep.begin(bool(reloads) or any(overridden_hooks(o, *hooks) for o in owners))
        phase = LightningPhase(self._lockstep, work or (lambda _, own: own.internals.do(part)))
        with self._in_phase(phase):
            phase.mark()
            yield

    def _plain_phase(self, part: Part, method: Method) -> None:
        with self._in_part(part):
            method()

    def _train_start(self, on_run_start: Method) -> None:
        if self._fit is _Fit.SET_UP:
            self._start()
        else:  # A callback runs the loop inside the loop, as a Tuner does.
            self._lockstep.abandon("A callback runs the training loop itself. Tune before fit.")
        self._plain_phase(Part.TRAIN_START, on_run_start)

    def _load_data(self, setup_data: Method) -> None:
        """Shadows load no data, so their turns start from the random state after the loading."""
        setup_data()
        if self._phase is not None:
            self._phase.mark()

    def _batch(self, advance: Method, fetcher: Any) -> None:
        versions: Versions

        def work(shadow: Shadow, trainer: ShadowTrainer) -> None:
            with versions.weighted(shadow):
                self._stacking.train(shadow, versions.take(shadow), fetcher.done)

        def fetch() -> tuple[Any, bool]:
            nonlocal versions
            fetched = next(fetcher)
            self._fit = _Fit.TRAINING
            number = self._internals.batches_begun_in_epoch + 1
            if fetcher.done or number % self._trainer.accumulate_grad_batches == 0:
                is_last = number == self._trainer.num_training_batches
                is_last |= self._trainer.global_step + 1 == self._trainer.max_steps
                self._session.before_update(fetcher.done or is_last)
            variants = self._feeder.variants(fetched[0])
            versions = self._lockstep.meet(fetched[0], variants, train_on)
            self._reading = self._step_progress
            phase.mark()
            return fetched, fetcher.done

        phase, ends_epoch = LightningPhase(self._lockstep, work, self._stacking.finish), False
        with self._in_phase(phase):
            self._batches_at_phase_start = self._internals.batches_done
            try:
                advance(Fetcher(fetch))
            except StopIteration:
                ends_epoch = True
        if ends_epoch:
            raise StopIteration

    def _after_batch(self, on_advance_end: Method, fetcher: object) -> None:
        on_advance_end(fetcher)  # Validation, with phases of its own, happens in here.
        configs = self._trainer.lr_scheduler_configs
        if any(config.reduce_on_plateau and config.interval == "step" for config in configs):
            phase = LightningPhase(
                self._lockstep, lambda _, own: own.internals.do(Part.AFTER_BATCH, None)
            )
            phase.mark()
            phase.complete()
        else:
            self._repeat_counting(Part.AFTER_BATCH, None)

    def _epoch_end(self, on_advance_end: Method) -> None:
        progress = self._run.progress(Stage.EPOCH, is_counted=True)
        is_new = self._session.is_due(progress) or self._run.check_waits_for_epoch_end()
        with self._in_part(Part.EPOCH_END):
            self._reading = (lambda: progress) if is_new else None
            on_advance_end()

    def _train_end(self, on_run_end: Method) -> None:
        self._session.end_training(self._run.progress(Stage.TRAINING, is_counted=True))
        self._lockstep.close()  # The model may have been restored, and its controls have not.
        run_last_hooks = partial(self._plain_phase, Part.TRAIN_END, on_run_end)
        if name := self._output.end_training(run_last_hooks, self._session.final_weights):
            self._lockstep.leaks.add_caveat(
                f"on_train_end changed the model's {name} after the last check. The estimates "
                f"describe the weights from before that."
            )
        self._fit = _Fit.ENDED
        self._session.close()

    def _count(self, part: Part, method: Method) -> None:
        method()
        if self._phase is None:
            self._repeat_counting(part)

    def _repeat_counting(self, part: Part, *arguments: object) -> None:
        """Have shadows do a part that only counts, and runs none of the user's code."""
        for shadow in self._lockstep.awake:
            internals = ShadowTrainer.of(shadow).internals
            if part is Part.EPOCH_RESET:
                internals.take_decisions(self._internals)
            internals.do(part, *arguments)

    def _step_progress(self) -> Progress | None:
        is_last = self._internals.is_last_step
        if self._internals.is_accumulating or (is_last and self._run.check_waits_for_epoch_end()):
            return None
        return self._run.progress(Stage.EPOCH if is_last else Stage.STEP, is_counted=False)

    def _serve_readers(self) -> None:
        """See that no callback saves or stops before this step's readings, or on an older one."""
        for callback in self._trainer.callbacks:
            if isinstance(callback, CHECKPOINTS):
                self._patches.wrap(callback, "on_train_batch_end", self._after_readings)
            if isinstance(callback, CHECKPOINTS + STOPPERS):
                self._patches.wrap(callback, "on_train_epoch_end", self._after_readings)
            if isinstance(callback, SAVERS + STOPPERS) and tags.is_ours(callback.monitor):
                act_only_if(partial(self._has_fresh, callback.monitor), callback, self._patches)

    def _after_readings(self, hook: Method, *args: object, **kwargs: object) -> None:
        progress = self._reading and self._reading()
        if progress and (progress.is_logged or self._session.is_due(progress)):
            self._catch_up(is_at_savers=True)
        hook(*args, **kwargs)

    def _has_fresh(self, tag: str) -> bool:
        """A callback is about to act on `tag`. Read it now if need be, and say if that worked."""
        if self._trainer.interrupted or self._fit is not _Fit.TRAINING:
            return False
        self._catch_up(is_at_savers=True)
        in_batch = self._batches_at_phase_start is not None or self._trainer.validating
        is_counted = not in_batch or self._internals.is_accumulating
        stage = Stage.EPOCH if self._internals.is_last_step else Stage.STEP
        return self._session.refresh(tag, self._run.progress(stage, is_counted))

    def _catch_up(self, is_at_savers: bool = False) -> None:
        """Shadows stop where `ModelCheckpoint` runs. A hook of the user's may save earlier."""
        if self._phase is not None:
            self._phase.catch_up()
            if is_at_savers:
                self._lockstep.check_control()
            if not self._trainer.interrupted:
                self._read()

    def _read(self) -> None:
        reading, self._reading = self._reading, None
        if progress := reading and reading():
            self._session.read(progress)
