"""Running one phase of Lightning's loop for the main model, and then for each shadow."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torchstab.callbacks.lightning.shadow_trainer import ShadowTrainer
from torchstab.callbacks.lightning.stand_ins import quietly
from torchstab.isolation.randomness import RandomState
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.shadow import Shadow

Work = Callable[[Shadow, ShadowTrainer], Any]


class Phase:
    """A stretch of the loop that the main model is in, and that the shadows still have to do.

    Args:
        lockstep: Has the shadows.
        work: Does the stretch for one shadow.
    """

    def __init__(self, lockstep: Lockstep, work: Work) -> None:
        self._lockstep = lockstep
        self._streams = lockstep.host.streams
        self._work = work
        self.is_step = False
        """Whether this is a training step, in which a shadow must draw what the main model drew."""
        self._start: RandomState | None = None
        self._paused_at: RandomState | None = None
        self.is_level = False
        """Whether the shadows have got at least as far as the point where checkpoints are saved."""
        self.is_broken = False
        """Whether an exception left only some of the shadows there."""

    def mark(self) -> None:
        """The shadows start the phase from the random state of this instant."""
        if self._lockstep.awake:
            self._start = self._streams.capture()

    def level(self) -> None:
        """Bring the shadows to the point where checkpoints are saved."""
        if not self.is_level:
            self.is_level = True
            self._paused_at = self._each(self._start, pause=True)

    def complete(self) -> None:
        """Bring the shadows to the end of the phase."""
        if not self.is_level:
            self.is_level = True
            self._each(self._start, pause=False)
        elif self._paused_at is not None:
            self._each(self._paused_at, pause=None)

    def _each(self, start: RandomState | None, pause: bool | None) -> RandomState | None:
        if start is None:
            return None
        main = self._streams.capture()
        self.is_broken = True
        with _interrupt_deferred():
            try:
                for shadow in self._lockstep.awake:
                    self._streams.restore(start)
                    loaders = partial(self._lockstep.loader_for, shadow)
                    # A hook ends an epoch early with StopIteration. The main loop decides that.
                    with self._lockstep.guard(shadow), quietly(loaders), suppress(StopIteration):
                        self._advance(shadow, pause)
                    if self.is_step and pause is not None:
                        self._require_same_draws(shadow, main)
            finally:
                self._streams.restore(main)
            self.is_broken = False
        return main

    def _require_same_draws(self, shadow: Shadow, main: RandomState) -> None:
        replica = shadow.replica
        asked_rank = isinstance(replica, ShadowTrainer) and replica.step_asked_rank
        if asked_rank and not self._streams.is_at(main):
            self._lockstep.report_trouble(
                "A training step draws random numbers only if trainer.is_global_zero, which is "
                "false in a shadow. Move that code to on_train_batch_end, or to a callback."
            )

    def _advance(self, shadow: Shadow, pause: bool | None) -> None:
        assert isinstance(shadow.replica, ShadowTrainer)
        if pause is None:
            shadow.replica.resume()
        else:
            shadow.replica.run(lambda replica: self._work(shadow, replica), pause)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold back the first Ctrl-C, so that a checkpoint saved on it has shadows in step."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts = []

    def note(*_: Any) -> None:
        interrupts.append(signal.signal(signal.SIGINT, signal.default_int_handler))

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
