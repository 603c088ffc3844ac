"""What is held from earlier checks: the model to restore, and what later checks are paired with."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchstab.answers.calibration import Calibration
from torchstab.answers.estimates import Scores
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.measures.metrics import predictions_in, storable
from torchstab.measures.table import LossTable
from torchstab.studies.run import Run
from torchstab.studies.stopping.model_state import ModelState
from torchstab.studies.storing import to_state

PRUNED_SHARE = 0.05
"""Training alone is taken not to zero this share of the weights between two kept checks."""


@dataclass(frozen=True)
class ArchitectureSignature:
    """What training leaves alone and pruning or growing changes. A restore must not undo that.

    Attributes:
        layout: A digest of the parameters' names and shapes, and of the kinds of module.
        zeros: For each trainable weight, how many of its numbers are 0 or masked.
        masked: How many numbers masks hide, in all.
        size: How many trainable numbers there are.
    """

    layout: str
    zeros: dict[str, int]
    masked: int
    size: int

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """The signature of `model`. Making a pruning permanent does not change it."""
        # torch's pruning keeps `weight` as `weight_orig` times `weight_mask`.
        weights = {
            n.removesuffix("_orig"): p for n, p in model.named_parameters() if not is_lazy(p)
        }
        masks = {
            name.removesuffix("_mask"): int(buffer.numel() - buffer.count_nonzero())
            for name, buffer in model.named_buffers()
            if name.endswith("mask") and buffer.layout is torch.strided
            if name.removesuffix("_mask") in weights or ".parametrizations." in f".{name}"
        }
        trainable = {name: p.detach() for name, p in weights.items() if p.requires_grad}
        # A tensor that is all zeros was initialised so, and not pruned.
        zeros = {
            n: (p.numel() - int(p.count_nonzero())) % p.numel()
            for n, p in trainable.items()
            if p.numel()
        }
        shapes = sorted((name, *p.shape) for name, p in weights.items())
        kinds = [type(module).__name__ for module in model.modules()]
        layout = hashlib.sha256(repr((shapes, kinds)).encode()).hexdigest()
        zeros = {name: max(count, masks.get(name, 0)) for name, count in zeros.items()}
        return cls(layout, zeros, sum(masks.values()), sum(p.numel() for p in trainable.values()))

    def departs_from(self, earlier: Self, shadow: nn.Module | None = None) -> bool:
        """Whether going back to `earlier` would undo a deliberate change.

        A clamp or a soft threshold also makes zeros, but how many depends on the data. So a few
        new ones count only if `shadow`, which has other data, has exactly as many.
        """
        if self.layout != earlier.layout or self.masked > earlier.masked:
            return True
        rise = sum(count - earlier.zeros.get(name, count) for name, count in self.zeros.items())
        if rise < 2 or rise >= PRUNED_SHARE * self.size:
            return rise >= 2
        zeros = sum(self.zeros.values())
        return shadow is not None and sum(self.of(shadow).zeros.values()) == zeros


@dataclass(frozen=True)
class BlockPredictions:
    """What the shadows of one check said of the examples that they never saw.

    Attributes:
        predictions: None if they are too many to keep.
        temperature: A classifier's best one, which calibrates it where predictions are not kept.
    """

    task: Task
    predictions: Predictions | None
    temperature: float | None

    @classmethod
    def of(cls, table: LossTable, temperature: float) -> Self:
        """From a check's table and its best temperature."""
        own = temperature if table.task.is_classifier else None
        return cls(table.task, storable(predictions_in(table)), own)

    def calibration(self, bias: bool = True) -> Calibration | None:
        """The calibration of that check's weights, if their task has one."""
        return Calibration.of(self.task, self.predictions, self.temperature, bias)


@dataclass
class BestState:
    """What is held of the kept check and of the check with the lowest score, once there are any.

    Attributes:
        model: The model of the kept check, as a run that ended there would have left it.
        signature: Its layout and its zeros, to notice later pruning.
        scores: Each example's at the lowest check, to pair later checks with.
        shadows: What each shadow had learnt by then, to score it again if the objective changes.
        sentinel: The loss of the first of them on a few fixed examples, which shows if it does.
        predictions: What the rule's own blocks predicted at the "kept" check and the "latest".
    """

    model: ModelState | None = None
    signature: ArchitectureSignature | None = None
    scores: Scores | None = None
    shadows: list[ModelState] = field(default_factory=list)
    sentinel: float = math.nan
    predictions: dict[str, BlockPredictions] = field(default_factory=dict)

    @property
    def states(self) -> list[ModelState]:
        """The held states of the model and of the shadows."""
        return [*filter(None, [self.model]), *self.shadows]

    def hold(self, run: Run, with_weights: bool) -> None:
        """The check just taken is the one to keep."""
        self.signature = ArchitectureSignature.of(run.model)
        if "latest" in self.predictions:
            self.predictions["kept"] = self.predictions["latest"]
        if with_weights:
            with run.finished(run.model) as finished:
                self.model = ModelState.of(finished)

    def would_undo(self, model: nn.Module, shadow: nn.Module | None = None) -> bool:
        """Whether `model` has been changed on purpose since the kept check."""
        kept = self.signature
        return kept is not None and ArchitectureSignature.of(model).departs_from(kept, shadow)

    def state_dict(self, model: nn.Module | None) -> dict[str, Any]:
        """Plain values and tensors, less the frozen weights that the user's `model` has too."""
        shadows = [shadow.state_dict(model) for shadow in self.shadows]
        return to_state(self, model=self.model and self.model.state_dict(model), shadows=shadows)
