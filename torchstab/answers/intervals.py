"""95% intervals for how a model does on new data, from what its folds' shadows did.

The spread of the examples' scores is enough for a stable algorithm (Bayle, Bayle, Janson and
Mackey, 2020), and for a figure that is far from its limits. These intervals allow for the
instability that a run has shown, and for figures that rest on a few errors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit
from torch import Tensor

from torchstab.answers.estimates import Estimate, Scores

_TAIL = 0.025
_NORMAL = float(ndtri(1 - _TAIL))
_TAIL_ERRORS, _MOST_ALLOWANCE = 8, 3.0
_FEW_UNITS, _FEW_SHARE = 25, 0.05
"""Half of a squared error comes from 12% of normal residuals, and from 7% of Laplace's."""
_CHANCE_BETWEEN_FOLDS = 2
"""The examples alone give five folds this many times their expected variance once in ten runs."""


@dataclass(frozen=True)
class Widening:
    """What an interval must add because the folds' shadows are not the model.

    Attributes:
        factor: Of the standard error, since the shadows' training sets overlap.
        gap_share: The share of its generalization gap by which the model may beat the shadows.
    """

    factor: float = 1.0
    gap_share: float = 0.0

    @classmethod
    def of(cls, heldout: Scores, trained: Scores, folds: int) -> Widening:
        """From each example's loss under its shadow, and under the model.

        The factor goes from 1 to Nadeau and Bengio's, as leaving examples out accounts for none or
        all of the losses' spread. Where the excess loss falls as 1 / examples, a shadow that trains
        without one of K folds is worse than the model by the gap over 2 K - 1.
        """
        folds = max(folds, 2)
        share = torch.tensor(heldout.minus(trained).error).div(heldout.estimate().error)
        instability = float(share.nan_to_num(1).clamp(max=1))
        return cls(math.sqrt(1 + instability * folds / (folds - 1)), 1 / (2 * folds - 1))


@dataclass(frozen=True)
class Measurement:
    """A figure of out-of-fold predictions, with all that its interval needs. NaN means unknown.

    Attributes:
        heldout: Scores whose mean is the figure, and whose spread gives its error.
        trained: The model's figure on its own training examples.
        best: The figure of perfect predictions.
        worst: That of predictions that are all wrong.
        step: How far one more mistake, or one more group of them, moves the figure.
        baseline: The figure of a model that gives every example the same output.
        title: What it is, in words.
        is_by_example: Whether `heldout` has a score for each example, and not for groups of them.
    """

    heldout: Scores
    trained: float = math.nan
    best: float = math.nan
    worst: float = math.nan
    step: float = 0.0
    baseline: float = math.nan
    title: str = ""
    is_by_example: bool = True

    @classmethod
    def of_loss(cls, heldout: Scores, trained: Scores | None = None) -> Measurement:
        """A loss, which has a floor, and whose mean a few large values may make up."""
        both = [each.values[each.weights > 0] for each in (heldout, trained or heldout)]
        if not (len(both[0]) and len(both[1])):
            return cls(heldout)
        floor, parts = float(torch.cat(both).min()), heldout.by_unit[1]
        step = max(float(parts.max()), 0.0) * tail_allowance(parts)
        return cls(heldout, trained.mean if trained else math.nan, floor, step=step)

    @classmethod
    def of_share(cls, heldout: Scores, trained: float = math.nan) -> Measurement:
        """A share of right answers, such as an accuracy."""
        step = float(heldout.by_unit[0].square().sum())
        return cls(heldout, trained, best=1.0, worst=0.0, step=step)

    @property
    def is_rising(self) -> bool | None:
        """Whether higher is better, if that is known."""
        for other in (self.worst, self.heldout.mean, self.baseline):
            if abs(self.best - other) > 0:
                return self.best > other
        return None

    def estimate(self, widening: Widening, fold_of: Tensor | None = None) -> Estimate:
        """The figure with its interval.

        The worse end allows for one more mistake than was seen, and no end passes a limit. Between
        two limits this follows Clopper and Pearson's interval, with one Fay and Feuer's, and with
        none Student's. Given each example's fold, it also allows for chance in training.
        """
        value, (shares, parts) = self.heldout.mean, self.heldout.by_unit
        if len(shares) < 2 or not math.isfinite(value):
            return Estimate(value, math.nan, math.nan, baseline=self.baseline)
        # A large group pulls the mean towards itself, and so hides some of its own deviation.
        own = math.sqrt(float((parts.square() / (1 - shares)).sum()))
        chance = _chance_in_training(self.heldout, fold_of, own) if self.is_by_example else 0.0
        error = max(widening.factor * own, math.hypot(own, chance))
        draws = max(1 / float(shares.square().sum()), 2)
        spread = error * float(stdtrit(draws - 1, 1 - _TAIL)) / _NORMAL
        low, high = sorted(self._ends(value, spread))
        is_rising = self.is_rising
        if math.isfinite(lead := self.trained - value):
            # A model that does worse on its own examples than its shadows on theirs is worse.
            is_behind = is_rising is not None and is_rising == (lead < 0)
            lead *= 1 if is_behind else widening.gap_share
            low, high = low + min(lead, 0), high + max(lead, 0)
        if is_rising is not None:
            low, high = (low, min(high, self.best)) if is_rising else (max(low, self.best), high)
        return Estimate(value, min(low, value), max(high, value), error, self.baseline)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return vars(self) | {"heldout": self.heldout.state_dict()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Measurement:
        """The measurement that gave `state`."""
        return cls(**{**state, "heldout": Scores.from_state_dict(state["heldout"])})

    def _ends(self, value: float, spread: float) -> tuple[float, float]:
        best, step = self.best, self.step
        if not math.isfinite(best):
            reach = _NORMAL * math.hypot(spread, step) or math.nan  # Nothing was seen to vary.
            return value - reach, value + reach
        if not math.isfinite(span := self.worst - best):
            sign, shortfall = -1 if self.is_rising else 1, abs(value - best)
            most = _gamma(shortfall + step, math.hypot(spread, step), 1 - _TAIL)
            return best + sign * _gamma(shortfall, spread, _TAIL), best + sign * most
        if step > 0:
            # Mistakes that spoil only part of a group show as a small spread for their total.
            whole = abs((value - best) * (self.worst - value) / span) / step
            step *= min((1 + (spread / step) ** 2) / (1 + whole), 1)
            # Where many mistakes were seen, their spread already allows for one more.
            step *= step / math.hypot(step, spread)
        share, spread, step = (value - best) / span, spread / abs(span), step / (abs(span) + step)
        share = min(max(share, 0.0), 1.0)
        down, up = step * share, step * (1 - share)
        # The standard deviations of one more draw's share of the weight.
        below, above = (mean * math.sqrt((1 - mean) / (1 + mean)) for mean in (down, up))
        least = _beta(share - down, math.hypot(spread, below), _TAIL)
        most = _beta(share + up, math.hypot(spread, above), 1 - _TAIL)
        return best + span * least, best + span * most


def tail_allowance(errors: Tensor) -> float:
    """How many times the largest of `errors` one more may be: from 1, up to 3 for a heavy tail.

    It grows as Hill's estimate of the tail index passes 1/2, past which there is no variance.
    """
    top = errors.topk(min(_TAIL_ERRORS + 1, len(errors))).values
    if len(top) < 2 or not top[-1] > 0:
        # Where under a fifth of many errors are positive, the tail is too heavy to estimate.
        return _MOST_ALLOWANCE if len(errors) > 5 * _TAIL_ERRORS else 1.0
    index = float((top[:-1] / top[-1]).log().mean())
    return math.pow(_MOST_ALLOWANCE, min(max(index - 0.5, 0), 1))


def dominant_units(losses: Scores) -> int:
    """How many examples, or groups of them, make up half of the loss if they are very few; else 0.

    A sample of so heavy a tail tends to lack its worst errors, which no interval can make up for.
    """
    shares, parts = losses.by_unit
    if not (len(shares) and math.isfinite(losses.mean)):
        return 0
    floor = float(losses.values[losses.weights > 0].min())  # A constant must change nothing.
    totals = (parts + shares * (losses.mean - floor)).sort(descending=True).values.cumsum(0)
    count = int((totals < totals[-1] / 2).sum()) + 1
    return count if totals[-1] > 0 and count <= min(_FEW_UNITS, _FEW_SHARE * len(shares)) else 0


def of_gap(heldout: Scores, trained: Scores, widening: Widening) -> Estimate:
    """The expected generalization gap, from each example's two losses."""
    gap = heldout.minus(trained)
    reach, lead = widening.factor * (gap.high - gap.value), widening.gap_share * gap.value
    low, high = gap.value - reach - max(lead, 0), gap.value + reach - min(lead, 0)
    return Estimate(gap.value, low, high, widening.factor * gap.error, baseline=0.0)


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
    if fold_of is not None and folds > 1:
        between = replace(first, units=fold_of).minus(replace(second, units=fold_of)).error
    error = math.hypot(paired.error, between)
    reach = float(stdtrit(max(folds - 1, 1), 1 - _TAIL)) * error
    return Estimate(paired.value, paired.value - reach, paired.value + reach, error)


def _chance_in_training(heldout: Scores, fold_of: Tensor | None, error: float) -> float:
    """The standard deviation between the model's figure and its shadows' mean that chance adds.

    Each fold is a training run of its own. Where their figures differ by more than their examples'
    `error` explains, as when a decision threshold wanders from step to step, so will the model's.
    The result has Student's allowance for being judged from a few folds, but no more than for five:
    that for two would make one interval in six useless by chance.
    """
    if fold_of is None:
        return 0.0
    folds = replace(heldout, units=fold_of)
    excess = folds.estimate().error ** 2 - _CHANCE_BETWEEN_FOLDS * error**2
    if not excess > 0:
        return 0.0
    count = len(folds.by_unit[0])
    return math.sqrt((count + 1) * excess) * float(stdtrit(max(count - 1, 4), 1 - _TAIL)) / _NORMAL


def _gamma(mean: float, spread: float, level: float) -> float:
    """A quantile of the gamma distribution with this mean and standard deviation."""
    if not (mean > 0 and spread > 0):
        return mean
    return float(gammaincinv((mean / spread) ** 2, level)) * spread**2 / mean


def _beta(mean: float, spread: float, level: float) -> float:
    """A quantile of the beta distribution with this mean and standard deviation."""
    if not (0 < mean < 1 and spread > 1e-9):
        return min(max(mean, 0.0), 1.0)
    draws = max(mean * (1 - mean) / spread**2 - 1, 0.1)
    return float(betaincinv(draws * mean, draws * (1 - mean), level))
