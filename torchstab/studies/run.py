"""What a study knows of the run that it watches, and what a trainer must supply for that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstab.dashboard.folders import Destination
from torchstab.data.training import TrainingData
from torchstab.isolation.copying import ScoringForker
from torchstab.measures.losses import LossMeter, Scorer
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow


class Stage(Enum):
    """What has just ended."""

    STEP = auto()
    EPOCH = auto()
    TRAINING = auto()


@dataclass(frozen=True)
class Progress:
    """Where training stands, just after an optimizer step."""

    step: int
    """On the axis of the user's own metrics."""
    epoch: int
    batches: int
    """Batches done in the whole run."""
    updates: int
    """Optimizer steps done in the whole run."""
    stage: Stage = Stage.STEP
    is_logged: bool = False
    """Whether the user's own metrics are logged at this step."""
    epoch_fraction: float = 0.0
    planned_epochs: float | None = None
    is_endless: bool = False
    """Whether it is known that nothing but a study will end the run."""
    may_stop: bool = True


class Optimization(Protocol):
    """How the user's model is trained."""

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The user's optimizers."""

    @property
    def schedulers(self) -> Sequence[LRScheduler]:
        """The schedulers that set their learning rates at present."""

    @property
    def batches_per_update(self) -> int:
        """How many batches, over all processes, go into one optimizer step."""

    @property
    def bound_obstacle(self) -> str | None:
        """What is known to void the theory's bounds, as a clause."""


class Scoring(Protocol):
    """What `FinalWeights` needs of a trainer. A `shadow` of None stands for the user's run."""

    @property
    def loss_advice(self) -> str:
        """A sentence on how the user can supply each example's loss."""

    def averagers(self, shadow: Shadow | None) -> Sequence[object]:
        """The callbacks or modules that put other weights in the model when training ends."""

    def copy(
        self, shadow: Shadow | None, forker: ScoringForker, for_loss: bool
    ) -> AbstractContextManager[Scorer]:
        """Copy the model with `forker`, and have copies of the `averagers` act on it."""


class Output(Protocol):
    """Where results go."""

    @property
    def destination(self) -> Destination:
        """Where the dashboard and the report go. Asked for on the first process only."""

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        """Hand readings to the loggers."""

    def request_stop(self) -> None:
        """End training at the next opportunity."""

    def hand_over(self, restore: Callable[[], None], step: int) -> str | None:
        """Call `restore`, which loads the weights of `step`, and make them the trainer's result.

        Returns:
            The path of a checkpoint that holds them, if this trainer saves checkpoints.
        """


@dataclass(frozen=True)
class Run:
    """What a study works with while training lasts."""

    original: Original
    optimization: Optimization
    data: TrainingData
    meter: LossMeter
    loss_advice: str
    finished: Callable[[nn.Module], AbstractContextManager[nn.Module]]
    """See `FinalWeights.finished`. The body runs muted."""
    request_stop: Callable[[], None]
    has_seen_data: bool = False
    """Whether the model's first weights are known to have trained on these examples."""
    caveats: list[str] = field(default_factory=list)
    """Sentences on what may make held-out figures too good. More may come as training goes on."""

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        return self.original.model
