"""What people do without torchstab: a validation split, or gradient disparity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional as F

from torchstab.recipes.benchmarks.sources import Examples
from torchstab.rules import NOISE_ERRORS, WithinNoiseRule

DISPARITY_BATCHES = 5
PATIENCE = 10


class Choice(NamedTuple):
    """The check whose weights a method keeps, and the last that it trains. Both count from 0."""

    best: int
    last: int


def example_losses(outputs: Tensor, targets: Tensor, noise: float = 0.0) -> Tensor:
    """Each example's loss. With `noise`, its expectation once that share of labels is redrawn."""
    if targets.is_floating_point():
        losses = F.mse_loss(outputs, targets, reduction="none")
    else:
        losses = F.cross_entropy(outputs, targets, reduction="none", label_smoothing=noise)
    return losses.reshape(len(targets), -1).mean(1)


def early_stopping(losses: Sequence[float]) -> Choice:
    """What Lightning's `EarlyStopping(patience=10)` and its best checkpoint make of the losses."""
    best = 0
    for check, loss in enumerate(losses):
        best = check if loss < losses[best] else best
        if check - best >= PATIENCE:
            break
    return Choice(best, check)


def within_noise(losses: Sequence[Tensor], gap: int | None, *, to_end: bool) -> Choice:
    """torchstab's default rule, on each check's loss of each validation example."""
    rule = WithinNoiseRule()
    units = torch.arange(len(losses[0])) // (gap or 1)  # Overlapping windows count as one.
    count = int(units.max()) + 1
    for own in losses:
        rise = own - losses[max(rule.lowest_check - 1, 0)]
        parts = units.bincount(rise - rise.mean()) / len(rise)
        error = math.sqrt(float(parts.square().sum()) * count / max(count - 1, 1))
        rule.update(float(own.mean()), NOISE_ERRORS * error)
        if rule.should_stop and not to_end:
            break
    return Choice(rule.best_check - 1, rule.checks - 1)


def best_temperature(outputs: Tensor, targets: Tensor) -> float:
    """The temperature of least cross-entropy, or 1 for regression."""
    if targets.is_floating_point():
        return 1.0

    def loss(log_temperature: float) -> float:
        return float(example_losses(outputs / math.exp(log_temperature), targets).mean())

    return math.exp(minimize_scalar(loss, bounds=(-1.5, 4.6), options={"xatol": 1e-3}).x)


def fifth_rise(values: Sequence[float]) -> Choice:
    """Stop, and keep the weights, once the value has risen five times."""
    rises = [check for check in range(1, len(values)) if values[check] > values[check - 1]]
    check = rises[4] if len(rises) >= 5 else len(values) - 1
    return Choice(check, check)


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


def gradient_disparity(model: nn.Module, batches: Sequence[Examples]) -> float:
    """The mean distance between the gradients of each pair of batches.

    As in Forouzesh and Thiran's "Disparity Between Batches as a Signal for Early Stopping" (2021),
    a batch's losses are first divided by their standard deviation.
    """
    gradients = []
    for batch in batches:
        losses = example_losses(model(batch.inputs), batch.targets)
        parts = torch.autograd.grad(losses.mean() / losses.std(), list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    return float(torch.pdist(torch.stack(gradients)).mean())
