"""A classifier's temperature and accuracy, from its table."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.measures.table import OUTPUT_LIMIT, TEMPERATURES, ClassLoss, LossTable, Task

TEMPERATURE_RANGE = (0.01, 100.0)
_CHUNK = 2**22
_FEW_CLASSES = 32


def best_temperature(table: LossTable) -> float:
    """The number to divide the logits by for the least cross-entropy.

    Where every example is classified rightly, the loss falls for ever as the temperature does. It
    is then lowered only until the loss is 1 / (examples + 2), Laplace's chance of an error. A model
    that is worse than chance gets the highest temperature of the range.
    """
    weights = table.weights.sum()
    if not weights > 0:
        return 1.0

    @cache
    def loss(log_temperature: float) -> float:
        return curve(math.exp(log_temperature))

    curve = _mean_curve(table)
    if not math.isfinite(loss(0.0)):
        return 1.0
    floor = 1 / (float(table.counts.sum()) + 2)
    if loss(0.0) <= floor:
        return 1.0
    best = minimize_scalar(loss, bounds=np.log(_temperature_range(table)), options={"xatol": 1e-3})
    if best.fun < floor:
        return math.exp(brentq(lambda x: loss(x) - floor, best.x, 0.0, xtol=1e-4))
    return math.exp(best.x) if best.fun < loss(0.0) else 1.0


def tempered(table: LossTable, temperature: float) -> Scores:
    """Each example's cross-entropy after a temperature, with the step's weights and smoothing.

    Regularisers and auxiliary heads are no part of it.
    """
    if table.tempered is None:
        losses = _from_outputs(table, partial(class_losses, temperature=temperature))
    else:
        losses = table.tempered.double() @ _interpolation(temperature)
    return Scores(losses * _counts(table) / table.weights, table.weights, _units(table))


def guessing_loss(table: LossTable) -> float:
    """The cross-entropy at the highest temperature, which flattens any model into even guesses."""
    return _mean_curve(table)(_temperature_range(table)[1])


def accuracy(table: LossTable) -> Scores:
    """The share of each example's predictions that are right. Class weights do not count."""
    correct = _from_outputs(table, are_correct) if table.correct is None else table.correct
    return Scores(correct.double(), table.counts, _units(table))


def class_losses(outputs: Tensor, targets: Tensor, loss: ClassLoss, temperature: float) -> Tensor:
    """The cross-entropy of each prediction after a temperature."""
    logits = outputs / temperature
    if loss.is_binary:
        return F.binary_cross_entropy_with_logits(
            logits, targets.to(logits), loss.weight, pos_weight=loss.pos_weight, reduction="none"
        )
    if logits.ndim == 2 and logits.shape[1] < _FEW_CLASSES:  # Vectorise over examples instead.
        return class_losses(logits.T[None], targets.t()[None], loss, 1.0)[0]
    return F.cross_entropy(
        logits,
        targets.to(logits) if targets.is_floating_point() else targets,
        None if loss.weight is None else loss.weight.to(logits),
        label_smoothing=loss.label_smoothing,
        reduction="none",
    )


def losses_at_temperatures(outputs: Tensor, targets: Tensor, loss: ClassLoss) -> list[Tensor]:
    """`class_losses` at each of `TEMPERATURES`."""
    if loss.is_binary or loss.weight is not None or targets.is_floating_point():
        return [class_losses(outputs, targets, loss, t) for t in TEMPERATURES]
    # For a vocabulary, only the normaliser is worth taking again, and in memory that is reused.
    logits = outputs.log_softmax(1)
    plain, scratch = class_losses(logits, targets, loss, 1.0), torch.empty_like(logits)
    return [
        torch.div(logits, t, out=scratch).clamp_(min=-80).exp_().sum(1).log() + plain / t
        for t in TEMPERATURES
    ]


def are_correct(outputs: Tensor, targets: Tensor, loss: ClassLoss) -> Tensor:
    """Whether each prediction is right."""
    if loss.is_binary:
        return (outputs > 0) == (targets > 0.5)
    return outputs.argmax(1) == (targets.argmax(1) if targets.is_floating_point() else targets)


def counted_means(terms: Tensor, counted: Tensor, groups: int) -> Tensor:
    """The mean of the counted terms in each of `groups` equal runs."""
    counted = counted.reshape(groups, counted.numel() // groups)
    return (terms.reshape(counted.shape) * 1.0).where(counted, 0.0).sum(1) / counted.sum(1)


def _temperature_range(table: LossTable) -> tuple[float, float]:
    return TEMPERATURE_RANGE if table.tempered is None else (TEMPERATURES[-1], TEMPERATURES[0])


def _counts(table: LossTable) -> Tensor:
    """What each example's mean of `class_losses` counts for. Class weights are in those already."""
    loss = table.class_loss
    return (
        table.counts if loss and loss.weight is not None and not loss.is_binary else table.weights
    )


def _mean_curve(table: LossTable) -> Callable[[float], float]:
    if table.tempered is None:
        return lambda temperature: tempered(table, temperature).mean
    counts = _counts(table)[~table.left_out]
    means = counts @ table.tempered[~table.left_out].double() / table.weights.sum()
    return lambda temperature: float(means @ _interpolation(temperature))


_SPLINE = CubicSpline(-np.log(TEMPERATURES), np.diag(TEMPERATURES))


def _interpolation(temperature: float) -> Tensor:
    """The factors that give a loss at `temperature` from those at `TEMPERATURES`."""
    # A wrong prediction's loss grows as 1 / temperature, so their product is the flatter curve.
    return torch.from_numpy(_SPLINE(-math.log(temperature)) / temperature)


def _from_outputs(table: LossTable, terms: Callable[[Tensor, Tensor, ClassLoss], Tensor]) -> Tensor:
    *columns, loss = _kept(table)
    rows = max(_CHUNK * len(table) // columns[0].numel(), 1)
    chunks = zip(*(column.split(rows) for column in columns), strict=True)
    means = [counted_means(terms(x, y, loss), counted, len(x)) for x, y, counted in chunks]
    return torch.cat(means).double()


def _units(table: LossTable) -> Tensor:
    # Kept outputs are each example's own, whatever is known of its loss.
    return table.units if table.tempered is None else table.scores().units


def _kept(table: LossTable) -> tuple[Tensor, Tensor, Tensor, ClassLoss]:
    outputs, targets, counted, loss = table.outputs, table.targets, table.counted, table.class_loss
    if outputs is None or targets is None or counted is None or loss is None:
        raise ValueError(
            f"This table of a {table.task.value} task holds no class outputs. They are kept for "
            f"classifiers of whole examples, up to {OUTPUT_LIMIT:,} examples times classes."
        )
    if table.task is Task.TOKENS:
        raise ValueError("A model of tokens has no single class for each example.")
    return outputs, targets, counted, loss
