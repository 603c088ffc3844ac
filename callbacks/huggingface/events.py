"""The user's callbacks. Those that only watch run once; those that change training are mirrored."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from torchstab.callbacks.huggingface.internals import OPAQUE, LiveTrainer, is_built_in
from torchstab.callbacks.huggingface.watching import fingerprint_of
from torchstab.isolation.fingerprint import changes
from torchstab.isolation.randomness import RandomState
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.mirroring import Mirroring

_WITH_GRADIENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_WITH_METRICS = ("on_log", "on_evaluate")


@dataclass
class Event:
    """How one event left the model's run, so that it leaves a shadow's the same way."""

    epoch: float
    control: TrainerControl
    random_before: RandomState
    random_after: RandomState = field(default_factory=list)
    callbacks: list[TrainerCallback] = field(default_factory=list)
    """The user's callbacks that were called."""


class Events:
    """Calls the trainer's callbacks in its place, and has `mirroring` watch the user's.

    Args:
        trainer: The user's trainer.
        lockstep: Has the shadows.
        named: The kinds of callback to mirror from the start.

    Attributes:
        recorded: The events of the present phase, by name.
        depth: How many events are under way. A callback may set off more.
    """

    def __init__(self, trainer: LiveTrainer, lockstep: Lockstep, named: tuple[type, ...]) -> None:
        self.streams = lockstep.original.surroundings.streams
        self.recorded: dict[str, list[Event]] = defaultdict(list)
        self.depth = 0
        self._trainer, self._lockstep = trainer, lockstep
        callbacks = users_callbacks(trainer)
        from_start = [callback for callback in callbacks if isinstance(callback, named)]
        self.mirroring = Mirroring(lockstep, callbacks, from_start, OPAQUE)

    def call(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **more: Any,
    ) -> TrainerControl:
        """Takes the place of the callback handler's `call_event`."""
        handler = self._trainer.callback_handler
        record = Event(state.epoch, control, self.streams.capture())
        # An event that a callback sets off is a part of that callback's effect.
        is_recorded = self.depth == 0 and event != "on_prediction_step"
        if is_recorded:
            self.recorded[event].append(record)
        summarize = partial(fingerprint_of, self._trainer, event in _WITH_GRADIENTS)
        self.depth += 1
        try:
            for callback in handler.callbacks:
                call = partial(call_one, handler, callback, event, args, state, control, **more)
                is_users = not is_built_in(getattr(callback, event))
                if is_users and is_recorded:
                    record.callbacks.append(callback)
                if is_users and not self.mirroring.is_mirrored(callback):
                    with self.mirroring.watch(callback, event, summarize):
                        if event in _WITH_METRICS:
                            self.mirroring.saw_metrics()
                        control = call()
                else:
                    control = call()
        finally:
            self.depth -= 1
        record.control, record.random_after = copy.copy(control), self.streams.capture()
        return control

    def end_phase(self) -> None:
        """All shadows have been through the events so far."""
        self.mirroring.end_phase(self._trainer.callback_handler.callbacks)
        self.recorded.clear()

    def show(self, callback: TrainerCallback, *args: Any, logs: dict[str, float]) -> None:
        """Hand readings to a callback. Those that change training see only a plain run's rows."""
        if self.mirroring.is_mirrored(callback):
            return
        is_watched = not is_built_in(callback.on_log)
        before = fingerprint_of(self._trainer) if is_watched else {}
        call_one(self._trainer.callback_handler, callback, "on_log", *args, logs=logs)
        if is_watched and (changed := changes(before, fingerprint_of(self._trainer))):
            name = type(callback).__name__
            self._lockstep.notice(
                changed,
                f"{name}.on_log changed {changed[0]} when it was given readings. Pass "
                f"mirror=[{name}] to attach, so that it gets only the Trainer's own logs.",
            )


def users_callbacks(trainer: LiveTrainer) -> list[TrainerCallback]:
    """The trainer's callbacks, but for transformers' own, which never change training."""
    return [each for each in trainer.callback_handler.callbacks if not is_built_in(type(each))]


def call_idly(trainer: LiveTrainer, callback: TrainerCallback, event: str) -> None:
    """Call a copy of a callback outside the loop of `trainer`, whose course it cannot change."""
    arguments = (trainer.args, trainer.state, copy.copy(trainer.control))
    call_one(trainer.callback_handler, callback, event, *arguments)


def call_one(
    handler: CallbackHandler, callback: TrainerCallback, event: str, *args: Any, **more: Any
) -> Any:
    """Have `handler` call one callback, with the arguments that it gives to all."""
    alone = copy.copy(handler)
    alone.callbacks = [callback]
    return type(handler).call_event(alone, event, *args, **more)
