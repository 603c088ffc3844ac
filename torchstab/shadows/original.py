"""What a trainer must supply so that its run can be copied."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from torchstab.isolation.copying import Forker
from torchstab.isolation.surroundings import Surroundings
from torchstab.shadows.processes import Processes
from torchstab.shadows.state import TrainingState

State = dict[str, Any]
"""Plain values and tensors, as a checkpoint holds them."""


class Replica(Protocol):
    """A copy of the model with all that trains it: optimizers, schedulers, a scaler."""

    @property
    def model(self) -> nn.Module:
        """The shadow's model."""

    @property
    def state(self) -> TrainingState:
        """Its live parts, named as the user's run names its own."""

    def state_dict(self) -> State:
        """Its whole state, with the model's own under `"state_dict"`."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""

    def release(self) -> None:
        """Free everything but the model."""


class Original(Protocol):
    """The user's run, which shadows are forked from."""

    @property
    def model(self) -> nn.Module:
        """The user's model."""

    @property
    def surroundings(self) -> Surroundings:
        """What training can touch besides the objects that a fork copies."""

    @property
    def processes(self) -> Processes:
        """The processes that train together."""

    @property
    def state(self) -> TrainingState:
        """The live parts that training depends on."""

    @property
    def is_resumed(self) -> bool:
        """Whether the run was loaded from a checkpoint."""

    def fork(self, forker: Forker) -> Replica:
        """Copy the run as it stands, with `forker`."""

    def copy_model(self, forker: Forker) -> nn.Module:
        """Copy the model alone."""
