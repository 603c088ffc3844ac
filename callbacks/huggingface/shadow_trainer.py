"""A shadow is a copy of the whole Trainer, so transformers' own loop does its training."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import accelerate.optimizer
from accelerate import DistributedDataParallelKwargs
from accelerate.utils import is_lomo_available
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.events import (
    Event,
    Events,
    call_idly,
    call_one,
    users_callbacks,
)
from torchstab.callbacks.huggingface.internals import LiveTrainer, is_built_in
from torchstab.callbacks.huggingface.watching import state_of
from torchstab.errors import plain
from torchstab.isolation.copying import Forker
from torchstab.isolation.patches import Patches
from torchstab.isolation.weights import load_weights
from torchstab.shadows.guards import note_rank_question
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState
from torchstab.shadows.versions import Versions

_has_lomo = cache(is_lomo_available)
"""accelerate searches the disk for this package in every step of an optimizer."""


class ShadowTrainer:
    """A `Replica` that does one part of the Trainer's loop at a time.

    Args:
        main: The user's trainer, between two steps.
        forker: Knows what not to copy.
        events: What the user's callbacks did in the part that the shadow is to follow.
    """

    def __init__(self, main: LiveTrainer, forker: Forker, events: Events) -> None:
        self._main, self._events = main, events
        self._weakly_held = forker.weakly_held
        self._unplayed: dict[str, deque[Event]] = {}
        self._left_out: tuple[str, ...] = ()
        self._report = internals.StepLog()
        # DDP's wrapper cannot be copied, so it is built anew around the copy of its module.
        wrappers = [m for m in main.model_wrapped.modules() if type(m) is DistributedDataParallel]
        for wrapper in wrappers:
            forker.substitute(wrapper, object.__new__(DistributedDataParallel))
        self.trainer = silent_copy(main, forker)
        self.model: nn.Module = self.trainer.model
        for wrapper in wrappers:
            _wrap_like(wrapper, forker, main.accelerator.ddp_handler)
        self.callbacks = events.mirroring.copy(users_callbacks(main), forker)
        vars(self.trainer.callback_handler)["call_event"] = self._call_event
        setattr(self.trainer, internals.REPORT, self._report.keep)

    @classmethod
    def of(cls, shadow: Shadow) -> ShadowTrainer:
        """The trainer of a shadow that is awake."""
        assert isinstance(shadow.replica, cls)
        return shadow.replica

    @property
    def state(self) -> TrainingState:
        """See `Replica`."""
        return state_of(self.trainer)

    def begin_training(self) -> None:
        """Call `on_train_begin` of its copies of all the user's callbacks."""
        for own in self.callbacks.by_id.values():
            call_idly(self.trainer, own, "on_train_begin")

    def step(self, batches: list[Any]) -> None:
        """Do one optimizer step, up to `on_step_end`."""
        self._begin(left_out=("on_step_end", "on_epoch_end"))
        internals.train_on(self.trainer, batches)
        self.trainer.state.epoch = self._main.state.epoch

    def follow_step(self, shadow: Shadow, batches: Sequence[Versions]) -> None:
        """Do the model's optimizer step on the versions of its `batches` that `shadow` gets."""
        waiting, patches = iter(batches), Patches()

        def weighted(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with next(waiting).weighted(shadow):
                return training_step(*args, **kwargs)

        patches.wrap(self.trainer, "training_step", weighted)
        patches.set(accelerate.optimizer, "is_lomo_available", _has_lomo)
        try:
            self.step([batch.take(shadow) for batch in batches])
        finally:
            patches.undo()

    def call(self, event: str) -> None:
        """Follow an event between two steps."""
        self._begin()
        self._call_event(event, self.trainer.args, self.trainer.state, self.trainer.control)

    def log(self) -> None:
        """Log its own loss, to its own callbacks."""
        self._begin()
        self.trainer.control = TrainerControl(should_log=True)
        self._report.run(self.trainer)

    def evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Evaluate, and step a scheduler that waits for the result."""
        self._begin()
        internals.evaluate(self.trainer, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """What a run of its own would save."""
        state = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        state["best_metric"] = plain(self.trainer.state.best_metric)
        state["callbacks"] = {name: own.state() for name, own in self._exportable().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. The loop's progress is the main trainer's already."""
        for name, part in self._stateful_parts().items():
            if part is self.model:
                load_weights(part, state[name])
            elif name in state:  # An optimizer keeps the tensors that it is given.
                part.load_state_dict(copy.deepcopy(state[name]))
        self.trainer.state.best_metric = state["best_metric"]
        if self.trainer.args.restore_callback_states_from_checkpoint:
            for name, callback in self._exportable().items():
                vars(callback).update(state["callbacks"].get(name, {}).get("attributes", {}))

    def release(self) -> None:
        """Free all but the model at once: a trainer's cycles would wait for the collector."""
        self.model.zero_grad()
        self.trainer.optimizer.state = type(self.trainer.optimizer.state)()
        self.callbacks.release()
        for part in (self.trainer.accelerator, self.trainer.callback_handler, self.trainer):
            vars(part).clear()

    def _stateful_parts(self) -> dict[str, Any]:
        trainer = self.trainer
        parts = {"state_dict": self.model, "optimizer": trainer.optimizer}
        parts |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def _exportable(self) -> dict[str, Any]:
        callbacks = self.callbacks.by_id.values()
        return {type(own).__name__: own for own in callbacks if isinstance(own, ExportableState)}

    def _begin(self, left_out: tuple[str, ...] = ()) -> None:
        self._left_out = left_out
        self._unplayed = {name: deque(events) for name, events in self._events.recorded.items()}

    def _call_event(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **more: Any,
    ) -> TrainerControl:
        if event in self._left_out:
            return control
        # Events that a callback sets off are not recorded, in the model's run or here.
        streams, mirroring = self._events.streams, self._events.mirroring
        unplayed, self._unplayed = self._unplayed, {}
        record = unplayed[event].popleft() if unplayed.get(event) else None
        if record is not None:
            state.epoch, control = record.epoch, copy.copy(record.control)
            if record.callbacks:
                streams.restore(record.random_before)
        for callback in mirroring.mirrored if record is None else record.callbacks:
            if not mirroring.is_mirrored(callback):
                self.callbacks.replay(callback, event, self.model)
            elif not is_built_in(getattr(callback, event)):
                own, handler = self.callbacks.by_id[id(callback)], self.trainer.callback_handler
                call_one(handler, own, event, args, state, copy.copy(control), **more)
        self._unplayed = unplayed
        if record is not None:
            streams.restore(record.random_after)
        control.should_evaluate = control.should_save = False  # The engine says when.
        return control


def silent_copy(trainer: LiveTrainer, forker: Forker) -> LiveTrainer:
    """Copy `trainer`, less its data and its callbacks. The copy saves and reports nothing."""
    internals.exclude_from(trainer, forker)
    new = forker(trainer)
    vars(new.callback_handler).pop("call_event", None)
    for name in ("save_model", "save_state", "push_to_hub", internals.SAVE):
        setattr(new, name, _nothing)
    for name in internals.RANK_QUESTIONS:  # Code that writes is expected to ask one of them.
        setattr(new, name, _is_never_first)
    return new


def _wrap_like(
    wrapper: DistributedDataParallel, forker: Forker, handler: DistributedDataParallelKwargs | None
) -> None:
    options = {} if handler is None else handler.to_kwargs()
    options |= {"device_ids": wrapper.device_ids, "output_device": wrapper.output_device}
    own = forker(wrapper)
    # The first broadcast is needless, and would unshare the frozen weights.
    type(own).__init__(own, forker(wrapper.module), init_sync=False, **options)
    if handler is not None:
        handler.register_comm_hook(own)


def _is_never_first() -> bool:
    note_rank_question()
    return False


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
