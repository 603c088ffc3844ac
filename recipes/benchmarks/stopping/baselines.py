"""What people do without torchstab: a validation split, or gradient disparity."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchstab.recipes.benchmarks.data import Examples
from torchstab.recipes.benchmarks.stopping.training import Learner
from torchstab.rules import MinimumRule

DISPARITY_BATCHES = 5


class Choice(NamedTuple):
    """The epoch whose weights a method keeps, and the last that it trains. Both count from 0."""

    best: int
    last: int


def least(values: Sequence[float], *, to_end: bool) -> Choice:
    """Choose the least of one value per epoch, with torchstab's default patience."""
    rule = MinimumRule()
    for value in values:
        rule.update(value)
        if rule.should_stop and not to_end:
            break
    return Choice(rule.best_check - 1, rule.checks - 1)


def fifth_rise(values: Sequence[float]) -> Choice:
    """Stop, and keep the weights, once the value has risen five times."""
    rises = [epoch for epoch in range(1, len(values)) if values[epoch] > values[epoch - 1]]
    epoch = rises[4] if len(rises) >= 5 else len(values) - 1
    return Choice(epoch, epoch)


def split(
    targets: Tensor, share: float, gap: int | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the rows to train on and to validate on, chosen with the care that a block gets.

    The split is stratified for classes, and contiguous with a gap for overlapping windows.
    """
    rows, size = torch.arange(len(targets)), round(share * len(targets))
    if gap is not None:
        start = int(torch.randint(len(rows) - size + 1, (), generator=generator))
        return rows[(rows < start - gap) | (rows >= start + size + gap)], rows[start : start + size]
    order = torch.randperm(len(rows), generator=generator)
    if targets.ndim == 1:
        order = order[targets[order].argsort(stable=True)]
    heldout = order[((torch.arange(size) + 0.5) * len(rows) / size).long()]
    return rows[~torch.isin(rows, heldout)], heldout


def gradient_disparity(learner: Learner, batches: Sequence[Examples]) -> float:
    """The mean distance between the gradients of each pair of batches.

    As in Forouzesh and Thiran's "Disparity Between Batches as a Signal for Early Stopping" (2021),
    a batch's losses are first divided by their standard deviation.
    """
    gradients = []
    for batch in batches:
        losses = learner.per_example_loss(batch)
        parts = torch.autograd.grad(losses.mean() / losses.std(), list(learner.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    return float(torch.pdist(torch.stack(gradients)).mean())
