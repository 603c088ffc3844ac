"""What the core needs from whatever runs the training: a Lightning Trainer, or a plain loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import nn
from torch.optim import Optimizer

from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.losses import Scorer

T = TypeVar("T")


@dataclass(frozen=True)
class Moment:
    """Where training stands, just after an optimizer step."""

    step: int
    """On the axis of the user's own metrics."""
    epoch: int
    batches: int
    """Batches done in the whole run."""
    updates: int
    """Optimizer steps done in the whole run."""
    log: bool = False
    """Whether the user's own metrics are logged at this step."""
    epoch_end: bool = False
    final: bool = False
    epoch_fraction: float = 0.0
    planned_epochs: float | None = None
    may_stop: bool = True


class Replica(Protocol):
    """A copy of the model with all that trains it: optimizers, schedulers, a scaler."""

    @property
    def model(self) -> nn.Module:
        """The shadow's model."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, with the model's own under `"state_dict"`."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`."""

    def release(self) -> None:
        """Free everything but the model."""


class Host(Protocol):
    """The training run that shadows follow."""

    @property
    def model(self) -> nn.Module:
        """The user's model."""

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The user's optimizers."""

    @property
    def streams(self) -> RandomStreams:
        """The random streams that training draws from."""

    @property
    def processes(self) -> int:
        """How many processes train together."""

    @property
    def can_fork_late(self) -> bool:
        """Whether a copy made in the middle of the run will be as good as one made now."""

    @property
    def batches_per_update(self) -> int:
        """How many batches, over all processes, go into one optimizer step."""

    @property
    def is_resumed(self) -> bool:
        """Whether the run was loaded from a checkpoint."""

    @property
    def is_scheduled(self) -> bool:
        """Whether a scheduler sets the learning rate."""

    @property
    def bound_obstacle(self) -> str | None:
        """What is known to void the theory's bounds, as a clause."""

    @property
    def loss_advice(self) -> str:
        """A sentence on how the user can supply each example's loss."""

    @property
    def writer(self) -> Any:
        """The TensorBoard `SummaryWriter`, or None."""

    def fork(self) -> Replica:
        """Copy the run as it stands."""

    def copy_model(self) -> nn.Module:
        """Copy the model alone."""

    def scorer(self, model: nn.Module) -> Scorer:
        """A throw-away copy of `model`, the user's or a shadow, to take losses from."""

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, the first process's first."""

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        """Hand readings to the loggers."""

    def request_stop(self) -> None:
        """End training at the next opportunity."""
