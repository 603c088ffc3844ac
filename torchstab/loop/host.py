"""A plain PyTorch loop as the host of shadows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker, Snapshotter
from torchstab.isolation.muting import muted
from torchstab.isolation.randomness import RandomStreams
from torchstab.measures.losses import Scorer

T = TypeVar("T")


@dataclass
class LoopReplica:
    """A shadow's own model, optimizer and the rest, in the order that the user gave them."""

    objects: tuple[Any, ...]
    weakly_held: list[object]

    @property
    def model(self) -> nn.Module:
        """The shadow's model."""
        model: nn.Module = self.objects[0]
        return model

    def state_dict(self) -> dict[str, Any]:
        """Each object's own state."""
        others = [item.state_dict() for item in self.objects[1:]]
        return {"state_dict": self.model.state_dict(), "others": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`."""
        self.model.load_state_dict(state["state_dict"])
        for item, saved in zip(self.objects[1:], state["others"], strict=True):
            item.load_state_dict(
                copy.deepcopy(saved)
            )  # An optimizer keeps the tensors it is given.

    def release(self) -> None:
        """Free everything but the model."""
        self.model.zero_grad()
        self.objects = self.objects[:1]


@dataclass
class LoopHost:
    """See `Host`."""

    objects: tuple[Any, ...]
    loss: Callable[[Any, Any], Tensor] | None
    writer: SummaryWriter | None
    batches_per_update: int
    streams: RandomStreams = field(init=False)
    is_resumed: bool = False
    should_stop: bool = False
    processes: int = 1
    can_fork_late: bool = True
    bound_obstacle: str | None = None
    loss_advice: str = (
        "Pass loss=, a function of the model and a batch that returns each example's loss."
    )

    @property
    def model(self) -> nn.Module:
        """The user's model."""
        model: nn.Module = self.objects[0]
        return model

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The optimizers among the user's objects."""
        return [item for item in self.objects if isinstance(item, Optimizer)]

    @property
    def is_scheduled(self) -> bool:
        """Whether a scheduler is among the user's objects."""
        return any(isinstance(item, LRScheduler) for item in self.objects)

    def fork(self) -> LoopReplica:
        """Copy the user's objects together."""
        forker = Forker(self.streams.generators)
        return LoopReplica(forker(self.objects), forker.weakly_held)

    def copy_model(self) -> nn.Module:
        """Copy the model alone."""
        return Forker(self.streams.generators)(self.model)

    def scorer(self, model: nn.Module) -> Scorer:
        """A throw-away copy of `model`, with the user's loss function."""
        if (loss := self.loss) is None:
            raise UnsupportedSetupError("no loss function was given")
        snapshotter = Snapshotter(self.streams.generators)
        snapshot = snapshotter(model)
        snapshot.eval()
        device = next(snapshot.parameters()).device

        def quiet_loss(batch: Any) -> Tensor:
            with muted():
                return loss(snapshot, batch)

        def to_device(batch: Any) -> Any:
            return tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)

        return Scorer(snapshot, to_device, quiet_loss, snapshotter.release)

    def gather(self, value: T) -> list[T]:
        """There is one process."""
        return [value]

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        """Write scalars, if there is a writer."""
        if self.writer is not None:
            for tag, value in readings.items():
                self.writer.add_scalar(tag, value, step)

    def request_stop(self) -> None:
        """The user's loop reads this."""
        self.should_stop = True
