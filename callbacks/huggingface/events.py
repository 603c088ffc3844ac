"""The user's callbacks. Those that only watch run once; those that change training are mirrored."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.callbacks.huggingface.support import is_built_in
from torchstab.callbacks.huggingface.watching import holds_weights, memory_of, training_state
from torchstab.isolation.fingerprint import changes
from torchstab.isolation.randomness import RandomState
from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.surroundings import Trace as Effect

_WITH_GRADIENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_WITH_METRICS = ("on_log", "on_evaluate")

Missed = set[tuple[int, str | None]]
"""Calls that idle copies missed: a callback's id, and the event (None if it left a memory)."""


@dataclass
class Trace:
    """How one event left the model's run, so that it leaves a shadow's the same way."""

    epoch: float
    control: TrainerControl
    random_before: RandomState
    random_after: RandomState = field(default_factory=list)
    calls: list[tuple[TrainerCallback, Effect]] = field(default_factory=list)
    """The user's callbacks that were called, each with what it did outside the trainer."""


class HoldsCopies(Protocol):
    """A shadow, which has an idle copy of each of the user's callbacks."""

    callbacks: dict[int, TrainerCallback]
    missed: Missed


class Events:
    """Calls the trainer's callbacks in its place, and notes what they do.

    A callback that is seen to change training is mirrored from then on: shadows follow the model,
    so their copies of it can still take part in that very event.

    Args:
        trainer: The user's trainer.
        surroundings: What a callback may draw from, or write to, outside the trainer.
        named: The kinds of callback to mirror from the start.
        shadows: Gives the shadows that train at present.
        on_trouble: Gets a sentence, when a callback has changed the model alone.

    Attributes:
        traces: The events since `forget`, by name.
        depth: How many events are under way. A callback may set off more.
    """

    def __init__(
        self,
        trainer: LiveTrainer,
        surroundings: Surroundings,
        named: tuple[type, ...],
        shadows: Callable[[], Iterable[HoldsCopies]],
        on_trouble: Callable[[str], None],
    ) -> None:
        self.streams, self._witness = surroundings.streams, surroundings.witness
        self.traces: dict[str, list[Trace]] = defaultdict(list)
        self.depth = 0
        self._trainer = trainer
        self._shadows, self._on_trouble = shadows, on_trouble
        self._mirrored = {id(c): c for c in users_callbacks(trainer) if isinstance(c, named)}
        self._missed: Missed = set()

    @property
    def mirrored(self) -> list[TrainerCallback]:
        """The callbacks that each shadow runs a copy of."""
        return list(self._mirrored.values())

    def is_mirrored(self, callback: TrainerCallback) -> bool:
        """Whether each shadow runs a copy of `callback`."""
        return id(callback) in self._mirrored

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
        trace = Trace(state.epoch, control, self.streams.capture())
        # An event that a callback sets off is a part of that callback's effect.
        is_traced = self.depth == 0 and event != "on_prediction_step"
        if is_traced:
            self.traces[event].append(trace)
        self.depth += 1
        try:
            for callback in handler.callbacks:
                with ExitStack() as stack:
                    is_users = not is_built_in(getattr(callback, event))
                    if is_users and is_traced:
                        trace.calls.append((callback, stack.enter_context(self._witness())))
                    if is_users and not self.is_mirrored(callback):
                        stack.enter_context(self._watching(callback, event))
                    control = call_one(handler, callback, event, args, state, control, **more)
        finally:
            self.depth -= 1
        trace.control, trace.random_after = copy.copy(control), self.streams.capture()
        return control

    def forget(self) -> None:
        """All shadows have been through the events so far."""
        for shadow in self._shadows():
            shadow.missed |= self._missed
        present = set(map(id, self._trainer.callback_handler.callbacks))
        self._mirrored = {key: own for key, own in self._mirrored.items() if key in present}
        self._missed.clear()
        self.traces.clear()

    def show(self, callback: TrainerCallback, *args: Any, logs: dict[str, float]) -> None:
        """Hand readings to a callback. Those that change training see only a plain run's rows."""
        if self.is_mirrored(callback):
            return
        is_watched = not is_built_in(callback.on_log)
        before = training_state(self._trainer) if is_watched else {}
        call_one(self._trainer.callback_handler, callback, "on_log", *args, logs=logs)
        if is_watched and (changed := changes(before, training_state(self._trainer))):
            self._report(callback, f"on_log changed {changed[0]} when it was given readings")

    @contextmanager
    def _watching(self, callback: TrainerCallback, event: str) -> Iterator[None]:
        gradients = event in _WITH_GRADIENTS
        training, memory = training_state(self._trainer, gradients), memory_of(callback)
        yield
        changed = changes(training, training_state(self._trainer, gradients))
        if not changed:
            self._missed.add((id(callback), event if memory_of(callback) == memory else None))
        elif all(self._can_join(shadow, callback, event) for shadow in self._shadows()):
            self._mirrored[id(callback)] = callback
        else:
            cause = f"{event} changed {changed[0]} for the model alone, from what it had seen of it"
            self._report(callback, cause)

    def _can_join(self, shadow: HoldsCopies, callback: TrainerCallback, event: str) -> bool:
        """Whether the shadow's idle copy is as it would be, had it run all along."""
        missed = {call for key, call in shadow.missed if key == id(callback)}
        return (
            id(callback) in shadow.callbacks
            and None not in missed
            # The shadow's own metrics might have set it off earlier.
            and not (event in _WITH_METRICS and event in missed)
            and not (missed and holds_weights(callback, self._trainer.model))
        )

    def _report(self, callback: TrainerCallback, cause: str) -> None:
        name = type(callback).__name__
        self._on_trouble(
            f"{name}.{cause}. Pass mirror=[{name}] to attach, so that each shadow runs its own "
            f"copy of that callback from the start."
        )


def users_callbacks(trainer: LiveTrainer) -> list[TrainerCallback]:
    """The trainer's callbacks, but for transformers' own, which never change training."""
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if not is_built_in(type(callback))
    ]


def call_one(
    handler: CallbackHandler, callback: TrainerCallback, event: str, *args: Any, **more: Any
) -> Any:
    """Have `handler` call one callback, with the arguments that it gives to all."""
    alone = copy.copy(handler)
    alone.callbacks = [callback]
    return type(handler).call_event(alone, event, *args, **more)
