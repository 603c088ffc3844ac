"""One shadow: its swap, how often training met it, and the copy that trains on it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.isolation.weights import load_weights
from torchstab.shadows.host import Host, Replica
from torchstab.swaps import Swap


class Shadow:
    """Until its swap is met a shadow equals the main model, so it may sleep, and fork only then.

    Args:
        swap: What its data lacks. None is the chaos floor's shadow, which has the same data.

    Attributes:
        hits: How many times training has met an example of the swap.
        replica: What trains, while the shadow is awake.
        failure: Why it has no more readings, if so.
    """

    def __init__(self, swap: Swap | None) -> None:
        self.swap = swap
        self.hits = 0
        self.replica: Replica | None = None
        self.failure: str | None = None
        self.ended = False
        self._copy_main: Callable[[], nn.Module] | None = None
        self._last_model: nn.Module | None = None

    def __str__(self) -> str:
        return "The chaos floor's shadow" if self.swap is None else f"The shadow of {self.swap}"

    @property
    def model(self) -> nn.Module:
        """The shadow's model as it stands. While it sleeps, a fresh copy of the main model."""
        if self.replica is not None:
            return self.replica.model
        if self._last_model is not None:
            return self._last_model
        if self._copy_main is None:
            raise RuntimeError(f"{self} has no model: it has not been trained here.")
        return self._copy_main()

    @property
    def is_readable(self) -> bool:
        """Whether it trains, and has had a reason to differ from the main model."""
        return self.replica is not None and (self.hits > 0 or self.swap is None)

    def follow(self, host: Host) -> None:
        """Start out asleep beside `host`'s model."""
        self._copy_main = host.copy_model

    def sleep(self) -> None:
        """Drop the replica, which must still equal the main model."""
        if self.replica is not None:
            self.replica.release()
            self.replica = None

    def end(self) -> None:
        """Stop following the run, and keep only the model."""
        if not self.ended and self._copy_main is not None:
            with suppress(UnsupportedSetupError):  # Asleep, beside a model that cannot be copied.
                self._last_model = self.model
        self.sleep()
        self.ended, self._copy_main = True, None

    def move_to_cpu(self) -> None:
        """Take the model of a shadow that has ended off its device."""
        if self._last_model is not None:
            self._last_model.cpu()

    def without_model(self) -> Shadow:
        """A copy of a shadow that has ended, which can always be pickled."""
        bare = copy.copy(self)
        bare._last_model = None
        return bare

    def fail(self, cause: str) -> None:
        """End, and tell the user why. `cause` completes a sentence about the shadow."""
        if not self.ended:
            self.failure = f"{self} {cause}"
            self.end()
            warn(f"{self.failure} Its readings end here, and the main run goes on.")

    def state_dict(self, main: nn.Module) -> dict[str, Any]:
        """The shadow's state, less the frozen weights that it has in common with `main`."""
        state: dict[str, Any] = {"hits": self.hits, "failure": self.failure, "ended": self.ended}
        if self.replica is not None:
            try:
                state["replica"] = self.replica.state_dict()
            except Exception as error:  # The user's own checkpoint must still be saved.
                failure = f"{self} could not be saved ({describe(error)})."
                warn(f"{failure} A resumed run will have no readings from it.")
                return state | {"failure": failure, "ended": True}
            weights = state["replica"]["state_dict"]
            state["as_in_main"] = [
                name
                for name, own in main.named_parameters()
                if not own.requires_grad
                and name in weights
                and weights[name].device == own.device
                and torch.equal(weights[name], own)
            ]
            for name in state["as_in_main"]:
                del weights[name]
        return state

    def load_state_dict(self, state: dict[str, Any], host: Host) -> None:
        """Go on from a `state_dict`: all of it in a resumed run, its weights in a further one."""
        self.hits, self.failure = state["hits"], state["failure"]
        if state["ended"]:
            self.end()
        elif "replica" in state:
            self.replica = host.fork()
            current = host.model.state_dict()
            weights = state["replica"]["state_dict"].copy()
            weights.update({name: current[name] for name in state["as_in_main"]})
            if host.is_resumed:
                self.replica.load_state_dict({**state["replica"], "state_dict": weights})
            else:
                load_weights(self.replica.model, weights)


class Twin(Shadow):
    """Trains on the main model's own data for a while, to show that a copy stays equal to it."""

    def __init__(self) -> None:
        super().__init__(None)

    @property
    def is_readable(self) -> bool:
        """It has no readings."""
        return False

    def end(self) -> None:
        """Keep nothing."""
        self.sleep()
        self.ended = True

    def fail(self, cause: str) -> None:
        """The shadows that the user asked for report their own failures."""
        self.end()
