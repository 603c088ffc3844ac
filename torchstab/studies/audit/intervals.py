"""Intervals for what the folds say of the model, and for the difference between two runs.

The usual interval, from the spread of the examples' losses, is sound for a stable algorithm (Bayle,
Bayle, Janson and Mackey, 2020). A network is not one, so these widen it by what the run has shown
of its own instability.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from scipy.special import stdtrit
from torch import Tensor

from torchstab.answers.estimates import Estimate, Scores


def of_model(heldout: Scores, trained: Scores, folds: int) -> Estimate:
    """The model's mean score on new examples, from the shadows' on the folds they never saw."""
    plain, gap = heldout.estimate(), heldout.minus(trained)
    return _widened(plain, _inflation(plain, gap, folds), gap.value / (folds + 1))


def of_loss(heldout: Scores, trained: Scores, folds: int) -> Estimate:
    """`of_model` for a loss, which is taken not to go below 0 if no example's does."""
    found = of_model(heldout, trained, folds)
    is_signed = bool((heldout.values < 0).any() or (trained.values < 0).any())
    return found if is_signed else replace(found, low=max(found.low, 0.0))


def of_share(heldout: Scores, trained: Scores, folds: int) -> Estimate:
    """`of_model` for an accuracy, which lies between 0 and 1."""
    found = of_model(heldout, trained, folds)
    # With no errors there is no spread, yet up to 3 in n may be wrong: the rule of three.
    least = 3 / max(len(heldout.units[heldout.weights > 0].unique()), 1)
    low, high = min(found.low, found.value - least), max(found.high, found.value + least)
    return replace(found, low=max(low, 0.0), high=min(high, 1.0))


def of_gap(heldout: Scores, trained: Scores, folds: int) -> Estimate:
    """The expected generalization gap."""
    plain, gap = heldout.estimate(), heldout.minus(trained)
    return _widened(gap, _inflation(plain, gap, folds), gap.value / (folds + 1))


def of_difference(first: Scores, second: Scores, fold_of: Tensor | None, folds: int) -> Estimate:
    """The difference between two runs on the same folds.

    Pairing the examples shows only how the difference depends on the examples. The spread between
    the folds, each of them a training run of its own, adds how it depends on chance in training.

    Args:
        first: One run's scores.
        second: The other's, to subtract.
        fold_of: Each score's fold. Without it, the two sources are taken to be of one size.
        folds: How many there are.
    """
    paired = first.minus(second)
    between = paired.error
    if fold_of is not None:
        between = replace(first, units=fold_of).minus(replace(second, units=fold_of)).error
    error = math.hypot(paired.error, between)
    reach = float(stdtrit(folds - 1, 0.975)) * error
    return Estimate(paired.value, paired.value - reach, paired.value + reach, error)


def _inflation(plain: Estimate, gap: Estimate, folds: int) -> float:
    """From 1 for a stable run, to Nadeau and Bengio's factor for folds that overlap.

    The measure of instability is how much of the scores' spread comes from leaving examples out.
    """
    instability = float(torch.tensor(gap.error).div(plain.error).nan_to_num(1).clamp(max=1))
    return math.sqrt(1 + instability * folds / (folds - 1))


def _widened(plain: Estimate, factor: float, bias: float) -> Estimate:
    """Scale the interval, and extend one end: the model had more data than any shadow.

    Where the excess loss falls as 1 / examples, a shadow that sees one fold twice in place of
    another is worse than the model by about `gap / (folds + 1)`.
    """
    reach = factor * (plain.high - plain.value)
    low, high = plain.value - reach - max(bias, 0), plain.value + reach - min(bias, 0)
    return Estimate(plain.value, low, high, factor * plain.error)
