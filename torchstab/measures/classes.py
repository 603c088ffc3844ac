"""A classifier's temperature and accuracy, from its table."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.measures.table import TEMPERATURES, ClassLoss, LossTable

TEMPERATURE_RANGE = (0.01, 100.0)
_CHUNK = 2**22
_FEW_CLASSES = 32
_SPLINE = CubicSpline(-np.log(TEMPERATURES), np.diag(TEMPERATURES))
"""Interpolates a loss times its temperature, as factors on the losses at `TEMPERATURES`."""


def best_temperature(table: LossTable) -> float:
    """The number to divide the logits by for the least cross-entropy.

    Where every example is classified rightly, the loss falls for ever as the temperature does. It
    is then lowered only until the loss is 1 / (examples + 2), Laplace's chance of an error. A model
    that is worse than chance gets the highest temperature of the range.
    """

    def loss(log_temperature: float) -> float:
        return tempered(table, math.exp(log_temperature)).mean

    plain, floor = loss(0.0), 1 / (float(table.counts.sum()) + 2)
    if not floor < plain < math.inf:
        return 1.0
    best = minimize_scalar(loss, bounds=np.log(_temperature_range(table)), options={"xatol": 1e-3})
    if best.fun < floor:
        return math.exp(brentq(lambda x: loss(x) - floor, best.x, 0.0, xtol=1e-4))
    return math.exp(best.x) if best.fun < plain else 1.0


def tempered(table: LossTable, temperature: float) -> Scores:
    """Each example's cross-entropy after a temperature, with the step's weights and smoothing.

    Regularisers and auxiliary heads are no part of it.
    """
    if table.summary is None:
        losses = _from_outputs(table, partial(class_losses, temperature=temperature))
    else:
        # A wrong prediction's loss grows as 1 / temperature, so their product is the flatter curve.
        factors = torch.from_numpy(_SPLINE(-math.log(temperature)) / temperature)
        losses = table.summary[:, :-1].double() @ factors
    loss = table.class_loss
    has_class_weights = loss and loss.weight is not None and not loss.is_binary
    counts = table.counts if has_class_weights else table.weights  # `losses` hold those already.
    return Scores(losses * counts / table.weights, table.weights, _units(table))


def guessing_loss(table: LossTable) -> float:
    """The cross-entropy at the highest temperature, which flattens any model into even guesses."""
    return tempered(table, _temperature_range(table)[1]).mean


def accuracy(table: LossTable) -> Scores:
    """The share of each example's predictions that are right. Class weights do not count."""
    correct = _from_outputs(table, are_correct) if table.summary is None else table.summary[:, -1]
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
    return TEMPERATURE_RANGE if table.summary is None else (TEMPERATURES[-1], TEMPERATURES[0])


def _from_outputs(table: LossTable, terms: Callable[[Tensor, Tensor, ClassLoss], Tensor]) -> Tensor:
    """Each example's mean of `terms`, or NaN if the step skipped every batch."""
    kept, loss = table.predictions(), table.class_loss
    if kept is None or loss is None:
        assert table.left_out.all(), "the table was taken without Detail.CLASSES"
        return table.losses
    rows = max(_CHUNK * len(table) // kept.outputs.numel(), 1)
    columns = kept.outputs, kept.targets, kept.counted
    chunks = zip(*(column.split(rows) for column in columns), strict=True)
    means = [counted_means(terms(x, y, loss), counted, len(x)) for x, y, counted in chunks]
    return torch.cat(means).double()


def _units(table: LossTable) -> Tensor:
    # Kept outputs are each example's own, whatever is known of its loss.
    return table.units if table.summary is None else table.scores().units
