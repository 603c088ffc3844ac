"""The shadow engine: every patch on the user's trainer, and all that relies on its call order.

Lightning's fit loop is cut into phases: the start of training, of an epoch, one batch, the parts of
validation, the end of an epoch, of training. The main model does a phase, and then each shadow's
own copy of the loop does it, from the same random state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torchstab.callbacks.lightning import spawn, support
from torchstab.callbacks.lightning.ending import Ending
from torchstab.callbacks.lightning.feeding import Feeder, Fetcher
from torchstab.callbacks.lightning.host import TrainerHost
from torchstab.callbacks.lightning.namespaces import both
from torchstab.callbacks.lightning.phases import Phase, Work
from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stand_ins import quietly
from torchstab.callbacks.lightning.validation import ValidationMirror
from torchstab.callbacks.lightning.watched import Bystanders
from torchstab.isolation.fingerprint import changes, fingerprint
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.isolation.weights import checksum
from torchstab.shadows.host import Moment
from torchstab.shadows.lockstep import Lockstep

if TYPE_CHECKING:
    from torchstab.callbacks.base import ShadowCallback

Method = Callable[..., Any]


class Engine:
    """Trains the shadows of all of a trainer's stability callbacks, for one `fit`."""

    def __init__(self, trainer: Any, callbacks: Sequence[ShadowCallback]) -> None:
        self._name = type(callbacks[0]).__name__
        support.require_supported_trainer(trainer, self._name)
        positions = {callback.loader for callback in callbacks}
        if len(positions) > 1:
            raise ValueError("Both stability callbacks must have the same loader=.")
        self._trainer = trainer
        self._callbacks = callbacks
        self._patches = Patches()
        self._host = TrainerHost(trainer, self._patches, never_copied=[self, *callbacks])
        named = [name for callback in callbacks for name in callback.mirror]
        self._host.mirrored = support.mirrored_callbacks(trainer, named)
        self._lockstep = Lockstep(callbacks, self._host)
        self._feeder = Feeder(trainer, self._lockstep, positions.pop())
        self._phase: Phase | None = None
        self._reading: Callable[[], Moment | None] | None = None
        self._has_started = self._has_batch = self._has_ended = self._must_refork = False
        self._batches_at_phase_start: int | None = None
        # Called when the loaders are complete, and before their first `iter`, on every reload.
        self._patches.wrap(trainer.fit_loop, "_load_combined_loader_states", self._tap)

    def follow(self) -> None:
        """Patch the phases of the loop."""
        trainer, wrap = self._trainer, self._patches.wrap
        support.require_supported_optimizers(trainer, self._name)
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        wrap(fit_loop, "on_run_start", self._train_start)
        wrap(fit_loop, "setup_data", self._load_data)
        wrap(epoch_loop.val_loop, "setup_data", self._load_data)
        wrap(fit_loop, "on_advance_start", self._epoch_start)
        wrap(epoch_loop, "advance", self._batch)
        wrap(epoch_loop, "on_advance_end", self._after_batch)
        wrap(fit_loop, "on_advance_end", self._epoch_end)
        wrap(fit_loop, "on_run_end", self._train_end)
        wrap(
            epoch_loop,
            "reset",
            partial(self._count, lambda s: s.run(lambda _: s.epoch_loop.reset())),
        )
        for loop, name in ((fit_loop, "fit_loop"), (epoch_loop, "epoch_loop")):
            wrap(loop, "on_iteration_done", partial(self._count, partial(_iteration_done, name)))
        self._lockstep.board.open(self._host.writer, self._host.optimizers)

    def catch_up(self) -> bool:
        """A checkpoint is being saved. Return whether the shadows are level with the main model."""
        phase = self._phase
        if self._lockstep.has_trouble:
            return False
        if phase is None or self._main_has_yet_to_step():
            return True
        # After an exception the other processes may be gone, and a shadow's step would hang.
        if not (self._trainer.interrupted and self._host.processes > 1):
            self._level()
        return phase.is_level and not phase.is_broken

    def after_exception_hooks(self, action: Callable[[], None]) -> None:
        """Do `action` after every callback's `on_exception`, as one may save a checkpoint."""

        def act(on_exception: Method, exception: BaseException) -> None:
            action()
            on_exception(exception)

        self._patches.wrap(self._trainer.strategy, "on_exception", act)

    def close(self) -> None:
        """Take off every patch, stop the tapped workers, and let the studies conclude."""
        self._patches.undo()
        self._feeder.remove()
        phase, self._phase = self._phase, None
        if not self._has_ended:
            is_level = phase is None or (phase.is_level and not phase.is_broken)
            self._lockstep.finish(None, is_level or self._main_has_yet_to_step())
        was_resumed_at_its_end = not (self._has_started or self._trainer.interrupted)
        for callback in self._callbacks:
            if was_resumed_at_its_end and callback.was_loaded:
                callback.conclude(self._host.model)
        for shadow in self._lockstep.shadows:
            shadow.move_to_cpu()
        spawn.send_home(self._trainer, self._callbacks)

    def _tap(self, load_states: Method) -> None:
        self._feeder.tap()
        load_states()

    def _start(self) -> None:
        trainer, host = self._trainer, self._host
        owners = (host.model, trainer.datamodule, host.mirrored, trainer.optimizers)
        host.streams = RandomStreams(*owners, devices=[trainer.strategy.root_device])
        self._bystanders = Bystanders(trainer, host.streams, self._notice)
        host.echo = self._bystanders.echo
        known = {id(callback) for callback in (*host.mirrored, *self._callbacks)}
        self._bystanders.watch([c for c in trainer.callbacks if id(c) not in known], self._patches)
        for callback in trainer.callbacks:
            if isinstance(callback, both("callbacks.Checkpoint")):
                self._patches.wrap(callback, "on_train_batch_end", self._before_saving)
            if isinstance(callback, both("callbacks.Checkpoint", "callbacks.EarlyStopping")):
                self._patches.wrap(callback, "on_train_epoch_end", self._before_saving)
        self._validation = ValidationMirror(trainer, self._lockstep, self._in_phase)
        self._validation.follow(self._patches, host.mirrored)
        self._has_started = True
        self._lockstep.start(host.moment(in_step=False))
        self._start_checksum = checksum(host.model)

    @contextmanager
    def _in_phase(
        self, work: Work, reading: Callable[[], Moment | None] | None = None, mark: bool = True
    ) -> Iterator[Phase]:
        """The body is the main model's part. After an exception the phase stays, for `catch_up`."""
        phase = self._phase = Phase(self._lockstep, work)
        self._reading, self._batches_at_phase_start = reading, None
        if mark:
            phase.mark()
        yield phase
        phase.complete()
        self._phase = None
        self._bystanders.forget()
        self._read()

    def _train_start(self, on_run_start: Method) -> None:
        if self._has_started:  # A callback runs the loop inside the loop, as a Tuner does.
            self._lockstep.abandon("A callback runs the training loop itself. Tune before fit.")
        else:
            self._start()
        with self._in_phase(lambda _, shadow: shadow.fit_loop.on_run_start()):
            on_run_start()

    def _load_data(self, setup_data: Method) -> None:
        """Loading may draw random numbers, and may run a hook that shadows do not."""
        if self._phase is None or not self._trainer.reload_dataloaders_every_n_epochs:
            setup_data()
        else:
            before = fingerprint(self._host.model, self._host.optimizers)
            setup_data()
            for name in changes(before, fingerprint(self._host.model, self._host.optimizers)):
                if isinstance(getattr(self._host.model, name, None), int | float):
                    self._notice(
                        f"Reloading the data changed {name} for the main model alone. Change it "
                        f"in on_train_epoch_start."
                    )
        if self._phase is not None:
            self._phase.mark()

    def _epoch_start(self, on_advance_start: Method) -> None:
        with self._in_phase(lambda _, shadow: shadow.fit_loop.on_advance_start()):
            on_advance_start()

    def _batch(self, advance: Method, fetcher: Any) -> None:
        epoch_loop = self._trainer.fit_loop.epoch_loop

        def work(shadow: Any, replica: ShadowTrainer) -> None:
            replica.epoch_loop.advance(self._feeder.fetcher(shadow))

        def fetch() -> tuple[Any, bool]:
            fetched = next(fetcher)
            if self._must_refork:
                self._must_refork = False
                self._lockstep.refork()
            self._has_batch = True
            self._feeder.take(fetched[0], fetcher.done)
            ready = epoch_loop.batch_progress.current.ready + 1
            if fetcher.done or ready % self._trainer.accumulate_grad_batches == 0:
                self._lockstep.before_update()
            self._reading, phase.is_step = self._step_moment, True
            phase.mark()
            return fetched, fetcher.done

        ends_epoch = False
        with self._in_phase(work, mark=False) as phase:
            self._batches_at_phase_start = epoch_loop.batch_progress.total.processed
            try:
                advance(Fetcher(fetch))
            except StopIteration:
                ends_epoch = True
        self._feeder.clear()
        if ends_epoch:
            raise StopIteration

    def _after_batch(self, on_advance_end: Method, fetcher: Any) -> None:
        on_advance_end(fetcher)  # Validation, with phases of its own, happens in here.
        if any(config.reduce_on_plateau for config in self._trainer.lr_scheduler_configs):
            with quietly():
                self._mirror(lambda shadow: shadow.run(_after_batch))
        else:
            self._mirror(_after_batch)

    def _epoch_end(self, on_advance_end: Method) -> None:
        moment = self._host.moment(in_step=False, epoch_end=True)
        is_new = self._lockstep.is_due(moment) or self._waits()
        with self._in_phase(
            lambda _, shadow: shadow.fit_loop.on_advance_end(), lambda: moment if is_new else None
        ):
            on_advance_end()
        self._lockstep.share_memory()

    def _train_end(self, on_run_end: Method) -> None:
        moment = self._host.moment(in_step=False, final=True)
        self._lockstep.read(moment)
        for callback in self._callbacks:
            callback.seal()
        ending = Ending(self._trainer, self._callbacks, self._patches)
        ending.before_train_end()
        with self._in_phase(lambda _, shadow: shadow.fit_loop.on_run_end()):
            on_run_end()
        self._has_ended = True
        self._lockstep.finish(moment, conclude=False)
        ending.after_train_end()

    def _count(self, work: Callable[[ShadowTrainer], Any], method: Method) -> None:
        method()
        if self._phase is None:
            self._mirror(work)

    def _mirror(self, work: Callable[[ShadowTrainer], Any]) -> None:
        """For bookkeeping, which draws no random numbers."""
        for shadow in self._lockstep.awake:
            assert isinstance(shadow.replica, ShadowTrainer)
            with self._lockstep.guard(shadow):
                work(shadow.replica)

    def _step_moment(self) -> Moment | None:
        if self._trainer.fit_loop._should_accumulate():
            return None
        is_last = self._host.is_last_step
        if is_last and self._waits():
            return None
        return self._host.moment(in_step=True, epoch_end=is_last)

    def _waits(self) -> bool:
        return support.check_waits_for_epoch_end(self._trainer, self._host.mirrored)

    def _main_has_yet_to_step(self) -> bool:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        return bool(self._batches_at_phase_start == progress.total.processed)

    def _before_saving(self, hook: Method, *args: Any, **kwargs: Any) -> None:
        """A checkpoint that monitors a reading must see this step's."""
        moment = self._reading and self._reading()
        if moment and (moment.log or self._lockstep.is_due(moment)):
            self._level()
        hook(*args, **kwargs)

    def _level(self) -> None:
        if self._phase is not None:
            self._phase.level()
            if not self._trainer.interrupted:
                self._read()

    def _read(self) -> None:
        reading, self._reading = self._reading, None
        if moment := reading and reading():
            self._lockstep.read(moment)

    def _notice(self, cause: str) -> None:
        """The main model alone was changed. Before the first batch, copying again mends that."""
        has_past = any(shadow.is_readable for shadow in self._lockstep.shadows)
        if self._has_batch or (has_past and checksum(self._host.model) != self._start_checksum):
            self._lockstep.report_trouble(cause)
        else:
            self._must_refork = True


def _after_batch(shadow: ShadowTrainer) -> None:
    shadow.epoch_loop.on_advance_end(None)


def _iteration_done(loop: str, shadow: ShadowTrainer) -> None:
    getattr(shadow, loop).on_iteration_done()
