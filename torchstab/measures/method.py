"""`LossMethod`: how a step's loss is taken, and how a batch's loss is split among examples."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import NamedTuple

import torch
from torch import Tensor

from torchstab.measures.loss_capture import LossCall, StepResult, Watch


class Reduction(Enum):
    """How a batch's loss follows from the losses of its examples."""

    NONE = auto()
    """The step returns one loss for each example."""
    WEIGHTED_MEAN = auto()
    """A mean over tokens, or with class weights."""
    MEAN = auto()
    SUM = auto()
    POOLED = auto()
    """Not an average of per-example losses, but on their scale, as an RMSE is."""
    BATCH = auto()
    """An example has no loss of its own: contrastive losses, Cox's."""

    @property
    def is_additive(self) -> bool:
        """Whether the loss of many examples is the same however they are batched."""
        return self not in (Reduction.POOLED, Reduction.BATCH)


class Needs(Flag):
    """What a step needs, beyond eval mode without gradients, to give a loss."""

    NOTHING = 0
    GRADIENTS = auto()
    """It takes gradients itself, as physics losses and adversarial training do."""
    TRAINING_OUTPUTS = auto()
    """It reads outputs that exist only in train mode: auxiliary heads, a detector's losses."""


class WrittenMean(NamedTuple):
    """A loss that is written out as `factor * terms.sum() / weights.sum()`, or as a plain mean.

    `terms` and `weights` are places in `StepResult.totals`.
    """

    terms: int
    weights: int | None
    factor: float = 1.0

    def split(self, result: StepResult, size: int) -> tuple[Tensor, Tensor] | None:
        """Each of `size` examples' part in the loss, and its weight, if `result` has this form."""
        places = [place for place in (self.terms, self.weights) if place is not None]
        if any(p >= len(result.totals) or len(result.totals[p]) % size for p in places):
            return None
        terms, *given = (by_group(result.totals[p], size).to(result.loss.device) for p in places)
        weights = given[0] if given else torch.ones_like(terms)
        return self.factor * terms / weights.sum(), weights


@dataclass(frozen=True)
class LossMethod:
    """How to take a step's loss.

    Attributes:
        needs: What the step needs to run.
        reduction: How it combines examples.
        copies: How often an example is repeated in the batch that gives its own loss.
        watch: How much of its inside is read.
        main: Which of its calls of loss functions is the main one, if any.
        splits: Whether its terms come example by example, so one pass gives each one's loss.
        written: The step's hand-written mean, if each example's loss is read from that instead.
        batch_size: The most examples that are scored at once, if more than in training.
        least_batches: Where only batches' means may be known, an error needs this many.
        is_random: Whether the same examples give another loss under other random draws.
        unmixes: Whether shuffles of a batch's rows are undone, which turns off mixup.
        has_loss: False if the step gives none, so that only predictions can be taken.
    """

    needs: Needs = Needs.NOTHING
    reduction: Reduction = Reduction.BATCH
    copies: int = 1
    watch: Watch = Watch.NOTHING
    main: int | None = None
    splits: bool = False
    written: WrittenMean | None = None
    batch_size: int = 0
    least_batches: int = 1
    is_random: bool = False
    unmixes: bool = False
    has_loss: bool = True

    @property
    def tells_examples_apart(self) -> bool:
        """Whether one batched pass can be expected to give each example's own loss."""
        is_split = self.splits or self.written is not None
        return self.reduction is Reduction.NONE or (is_split and self.reduction.is_additive)

    def main_call(self, result: StepResult) -> LossCall | None:
        """The call of a loss function that the step's loss is mostly about."""
        if self.main is None or self.main >= len(result.calls):
            return None
        return result.calls[self.main]

    def columns(self, result: StepResult, size: int) -> Tensor:
        """For each example: the batch's loss, its own part in that, its weight and its count.

        They stay on the device. What cannot be told apart is shared evenly.
        """
        call = self.main_call(result)
        loss = result.loss.to(torch.promote_types(result.loss.dtype, torch.float32))
        groups = size if call is not None and self.splits and divides(call, size) else 1
        if call is None:
            is_known = self.reduction is Reduction.WEIGHTED_MEAN and result.divisor is not None
            divisor = torch.as_tensor(result.divisor if is_known else size)
            weights = counts = divisor.detach().to(loss).reshape(1)
        else:
            weights, counts = by_group(call.weights, groups), by_group(call.counted, groups)
        if groups < size:
            weights, counts = (weights / size).expand(size), (counts / size).expand(size)
        is_pooled_by_terms = self.reduction is Reduction.POOLED and self.splits
        if self.reduction is not Reduction.WEIGHTED_MEAN and not is_pooled_by_terms:
            # Every example counts once, unless it has no label.
            is_labelled = counts > 0 if call and call.is_classifying else torch.ones_like(counts)
            weights = counts = is_labelled
        if self.reduction is Reduction.NONE:
            parts = loss.reshape(size)
        elif found := self.written and self.written.split(result, size):
            parts, weights = found
            counts = weights * (counts > 0) if call and call.is_classifying else weights
        elif groups == size and call is not None:
            first, *rest = (by_group(c.parts, size) for c in result.calls if divides(c, size))
            parts = sum(rest, first)
        else:
            parts = loss.new_zeros(size)
        return torch.stack([loss.mean().expand(size), parts, weights, counts])


def divides(call: LossCall, size: int) -> bool:
    """Whether the call has the same number of terms for each of `size` examples."""
    return size == 1 or (call.terms.ndim > 0 and len(call.terms) % size == 0 < len(call.terms))


def by_group(terms: Tensor, groups: int) -> Tensor:
    """The sums of `groups` equal runs of `terms`."""
    if terms.shape == (groups,):
        return terms
    return terms.reshape(groups, terms.numel() // groups).sum(1)
