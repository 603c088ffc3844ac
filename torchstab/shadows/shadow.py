"""One shadow: its swap, how often training met it, and the copy that trains on it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.isolation.copying import Forker
from torchstab.isolation.equality import are_equal
from torchstab.isolation.surroundings import Sandbox
from torchstab.isolation.weights import load_weights
from torchstab.shadows.original import Original, Replica, State
from torchstab.swaps import DataChange


class Shadow:
    """A copy of the model that trains beside it, on data with a swap or without some examples.

    Until its swap is met it equals the model, so it may *sleep*: hold no copy, and make one later.

    Args:
        swap: What its data lacks. None is the chaos floor's shadow, which has the same data.
        may_stack: Whether it may share computation, and so differ from a separate run by rounding.

    Attributes:
        hits: How many times training has met an example of the swap.
        failure: Why it has no more readings, if so.
        has_stacked: Whether it has taken a step in a stack.
        has_shared_frozen: Whether it has reused what the model's frozen modules computed.
        stack_obstacle: Why it has taken a step outside the stack, as a clause.
        filling: Why its batches are filled up to the size of the model's, as a clause, if so.
    """

    def __init__(self, swap: DataChange | None, may_stack: bool = False) -> None:
        self.swap = swap
        self.may_stack = may_stack
        self.hits = 0
        self.failure: str | None = None
        self.filling: str | None = None
        self.has_ended = False
        self.has_stacked = self.has_shared_frozen = False
        self.stack_obstacle: str | None = None
        self.sandbox: Sandbox | None = None
        self._replica: Replica | None = None
        self._original: Original | None = None
        self._last_model: nn.Module | None = None

    def __str__(self) -> str:
        return "The chaos floor's shadow" if self.swap is None else f"The shadow of {self.swap}"

    @property
    def is_awake(self) -> bool:
        """Whether it has a copy of its own to train."""
        return self._replica is not None

    @property
    def is_readable(self) -> bool:
        """Whether it trains, and has had a reason to differ from the model."""
        return self.is_awake and (self.hits > 0 or self.swap is None)

    @property
    def replica(self) -> Replica:
        """What trains, while the shadow is awake."""
        assert self._replica is not None
        return self._replica

    @property
    def model(self) -> nn.Module:
        """The shadow's model as it stands. While it sleeps, a fresh copy of the user's."""
        if self.is_awake:
            return self.replica.model
        if self._last_model is not None:
            return self._last_model
        if self._original is None:
            raise RuntimeError(f"{self} has no model: it has not been trained here.")
        return self._original.copy_model(Forker(self._original.surroundings.shared))

    @property
    def was_stacked(self) -> bool:
        """Whether it trained in a stack throughout."""
        return self.has_stacked and self.stack_obstacle is None

    def note_stacking(self, obstacle: str | None) -> None:
        """It takes a step in a stack, or by itself because of `obstacle`."""
        self.has_stacked |= obstacle is None
        self.stack_obstacle = self.stack_obstacle or obstacle

    def follow(self, original: Original) -> None:
        """Start out asleep beside `original`."""
        self._original = original

    def wake(self) -> None:
        """Fork the user's run as it stands."""
        assert self._original is not None
        surroundings = self._original.surroundings
        forker = Forker(surroundings.shared)
        with surroundings.preserve_model_state():
            self._replica = self._original.fork(forker)
        self.sandbox = surroundings.sandbox(forker)

    def sleep(self) -> None:
        """Drop the replica, which must still equal the model."""
        if self.is_awake:
            self.replica.release()
        if self.sandbox is not None:
            self.sandbox.close()
        self._replica = self.sandbox = None

    def end(self) -> None:
        """Stop following the run, and keep only the model."""
        if not self.has_ended and self._original is not None:
            with suppress(UnsupportedSetupError):  # Asleep, beside a model that cannot be copied.
                self._last_model = self.model
        self.sleep()
        self.has_ended, self._original = True, None

    def fail(self, cause: str) -> None:
        """End, and tell the user why. `cause` completes a sentence about the shadow."""
        if not self.has_ended:
            self.failure = f"{self} {cause}"
            self.end()
            warn(f"{self.failure} Its readings end here.")

    def move_to_cpu(self) -> None:
        """Take the model of a shadow that has ended off its device."""
        if self._last_model is not None:
            self._last_model.to("cpu")

    def without_model(self) -> Shadow:
        """A copy of a shadow that has ended, which can always be pickled."""
        bare = copy.copy(self)
        bare._last_model = None
        return bare

    def state_dict(self) -> State:
        """The shadow's state, less the frozen weights that it has in common with the model."""
        state: State = {"hits": self.hits, "failure": self.failure, "ended": self.has_ended}
        if self.sandbox is None or self._original is None:
            return state
        replica = self.replica
        try:
            with self._original.surroundings.scratch(like=self.sandbox):
                state["replica"] = replica.state_dict()
        except Exception as error:  # The user's own checkpoint must still be saved.
            failure = f"{self} could not be saved ({describe(error)})."
            warn(f"{failure} A resumed run will have no readings from it.")
            return state | {"failure": failure, "ended": True}
        weights = state["replica"]["state_dict"]
        state["sandbox"] = self.sandbox.state_dict()
        model = self._original.model
        parameters, current = (
            dict(model.named_parameters(remove_duplicate=False)),
            model.state_dict(),
        )
        frozen = tuple(f"{name}." for name, own in parameters.items() if not own.requires_grad)
        state["as_in_main"] = [  # A quantized `weight` comes with `weight.absmax` and the like.
            name
            for name, own in weights.items()
            if f"{name}.".startswith(frozen) and are_equal(own, current.get(name))
        ]
        for name in state["as_in_main"]:
            del weights[name]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`: all of it in a resumed run, its weights in a further one."""
        original = self._original
        assert original is not None
        self.hits, self.failure = state["hits"], state["failure"]
        if state["ended"]:
            self.end()
        elif "replica" in state:
            self.wake()
            assert self.sandbox is not None
            self.sandbox.load_state_dict(state["sandbox"])
            current = original.model.state_dict()
            weights = state["replica"]["state_dict"].copy()
            weights.update({name: current[name] for name in state["as_in_main"]})
            if original.is_resumed:
                with original.surroundings.scratch(like=self.sandbox):
                    self.replica.load_state_dict({**state["replica"], "state_dict": weights})
            else:
                load_weights(self.replica.model, weights)


Work = Callable[[Shadow], object]
"""Does for one shadow what the model has done."""
