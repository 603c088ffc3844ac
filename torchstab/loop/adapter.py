"""A plain PyTorch loop, as a `Session` needs to see it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.tensorboard import SummaryWriter

from torchstab.dashboard.folders import REPORT_FOLDER, Destination, join, run_folder
from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker, ScoringForker
from torchstab.isolation.surroundings import Surroundings
from torchstab.isolation.weights import load_weights
from torchstab.loop.placement import Placement
from torchstab.measures.losses import Scorer
from torchstab.shadows.original import State
from torchstab.shadows.processes import Processes
from torchstab.shadows.shadow import Shadow
from torchstab.shadows.state import TrainingState

LogDir = str | os.PathLike[str] | SummaryWriter | None


@dataclass
class Objects:
    """A model, its optimizer and the rest, in the order that the user gave them."""

    items: tuple[Any, ...]
    weakly_held: list[object] = field(default_factory=list)

    @classmethod
    def of(cls, shadow: Shadow) -> Objects:
        """Those of a shadow that is awake."""
        assert isinstance(shadow.replica, cls)
        return shadow.replica

    @property
    def model(self) -> nn.Module:
        """The model."""
        model: nn.Module = self.items[0]
        return model

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers."""
        return [item for item in self.items if isinstance(item, Optimizer)]

    @property
    def state(self) -> TrainingState:
        """The parts that training depends on."""
        return TrainingState(self.model, self.optimizers)

    def state_dict(self) -> State:
        """Each object's own state."""
        others = [item.state_dict() for item in self.items[1:]]
        return {"state_dict": self.model.state_dict(), "others": others}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        load_weights(self.model, state["state_dict"])
        for item, saved in zip(self.items[1:], state["others"], strict=True):
            # An optimizer keeps the tensors that it is given.
            item.load_state_dict(copy.deepcopy(saved))

    def release(self) -> None:
        """Free everything but the model."""
        self.model.zero_grad()
        self.items = self.items[:1]


@dataclass(kw_only=True)
class LoopRun(Objects):
    """The user's own objects and loss function: see `Original`, `Optimization` and `Scoring`."""

    loss: Callable[[Any, Any], Tensor] | None
    surroundings: Surroundings
    is_resumed: bool
    batches_per_update: int
    placement: Placement = field(default_factory=Placement)
    processes = Processes()
    bound_obstacle = None
    loss_advice = (
        "Pass loss=, a function of the model and a batch that returns each example's loss."
    )

    @property
    def schedulers(self) -> Sequence[LRScheduler]:
        return [item for item in self.items if isinstance(item, LRScheduler)]

    def fork(self, forker: Forker) -> Objects:
        return Objects(forker(self.items), forker.weakly_held)

    def copy_model(self, forker: Forker) -> nn.Module:
        return forker(self.model)

    def averagers(self, shadow: Shadow | None) -> Sequence[AveragedModel]:
        """The first running average of the whole model that has been updated."""
        model, *others = (self if shadow is None else Objects.of(shadow)).items
        averages = [item for item in others if isinstance(item, AveragedModel)]
        return [a for a in averages if type(a.module) is type(model) and a.n_averaged > 0][:1]

    @contextmanager
    def copy(
        self, shadow: Shadow | None, forker: ScoringForker, for_loss: bool
    ) -> Iterator[Scorer]:
        model = forker((shadow or self).model)
        for average in self.averagers(shadow):
            load_weights(model, average.module.state_dict())
        if self.loss is None and for_loss:
            raise UnsupportedSetupError("no loss function was given")

        def loss(batch: Any) -> Tensor:
            assert self.loss is not None
            return self.loss(model, batch)

        def attempt(batch: Any) -> None:
            with self.surroundings.streams.preserved():
                loss(batch)

        device = next(model.parameters()).device
        yield Scorer(model, partial(self.placement.move, device=device, loss=attempt), loss)


@dataclass
class LoopOutput:
    """TensorBoard's writer and the flag that the user's loop reads: see `Output`."""

    logdir: LogDir
    should_stop: bool = False

    @cached_property
    def writer(self) -> SummaryWriter | None:
        if isinstance(self.logdir, str | os.PathLike):
            return SummaryWriter(run_folder(self.logdir))
        return self.logdir

    @property
    def destination(self) -> Destination:
        if self.writer is None:
            return Destination()
        return Destination(self.writer, join(self.writer.get_logdir(), REPORT_FOLDER))

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        if self.writer is not None:
            for tag, value in readings.items():
                self.writer.add_scalar(tag, value, step)

    def request_stop(self) -> None:
        self.should_stop = True

    def hand_over(self, restore: Callable[[], None], step: int) -> None:
        restore()

    def close(self) -> None:
        """Close the writer, if it was opened here."""
        writer = vars(self).get("writer")
        if writer is not None and writer is not self.logdir:
            writer.close()
