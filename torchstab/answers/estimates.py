"""Weighted means of per-example numbers, with errors that allow for related examples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from scipy.special import stdtrit
from torch import Tensor


@dataclass(frozen=True)
class Estimate:
    """A figure for new data, with its 95% interval.

    Attributes:
        value: The figure.
        low: The interval's lower end. NaN if all the examples are in one group.
        high: Its upper end.
        error: The standard error.
        baseline: The figure of a model that gives every example the same output. NaN if unknown.
    """

    value: float
    low: float
    high: float
    error: float = math.nan
    baseline: float = math.nan


@dataclass(frozen=True)
class Scores:
    """One number for each example: its loss, its accuracy, or its part in a metric.

    Attributes:
        values: The numbers. Those with no weight do not count, and may be NaN.
        weights: How much each counts in the mean.
        units: Related examples share a unit, numbered from 0. Units are taken to be independent.

    Example:
        >>> import torch
        >>> scores = Scores(torch.tensor([1.0, 2.0, 6.0]), torch.ones(3), torch.arange(3))
        >>> scores.mean, round(scores.estimate().error, 3)
        (3.0, 1.528)
    """

    values: Tensor
    weights: Tensor
    units: Tensor

    @cached_property
    def mean(self) -> float:
        """The weighted mean, or NaN if no example counts."""
        weights = self.weights.double()
        return float(weights @ self.values.double().where(weights > 0, 0.0) / weights.sum())

    @cached_property
    def by_unit(self) -> tuple[Tensor, Tensor]:
        """For each unit that counts: its share of the weight, and its part in the mean's error."""
        shares = (self.weights.double() / self.weights.double().sum()).nan_to_num()
        parts = (shares * (self.values.double() - self.mean)).where(shares > 0, 0.0)
        shares, parts = self.units.bincount(shares), self.units.bincount(parts)
        return shares[shares > 0], parts[shares > 0]

    def estimate(self) -> Estimate:
        """The mean, with a cluster-robust error and Student's interval."""
        return _interval(self.mean, self.by_unit[1])

    def minus(self, other: Scores) -> Estimate:
        """This mean less `other`'s, paired over the examples that count in both."""
        if len(self.values) != len(other.values):
            raise ValueError(
                f"Scores of {len(self.values)} and {len(other.values)} examples cannot be paired."
            )
        both = (self.weights > 0) & (other.weights > 0)
        # One side may know only its batches' means, and then batches are the units of the pair.
        units = min(self, other, key=lambda scores: scores.units.bincount().count_nonzero()).units
        first, second = (Scores(each.values, each.weights * both, units) for each in (self, other))
        return _interval(first.mean - second.mean, first.by_unit[1] - second.by_unit[1])

    def state_dict(self) -> dict[str, Tensor]:
        """Plain tensors, for a checkpoint."""
        return {"values": self.values, "weights": self.weights, "units": self.units}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Scores:
        """The scores that gave `state`."""
        return cls(**{name: tensor.cpu() for name, tensor in state.items()})


def _interval(value: float, totals: Tensor) -> Estimate:
    """Student's 95% interval around `value`, from each unit's part in its error."""
    count = len(totals)
    if count < 2:
        return Estimate(value, math.nan, math.nan)
    error = math.sqrt(float(totals.square().sum()) * count / (count - 1))
    reach = float(stdtrit(count - 1, 0.975)) * error
    return Estimate(value, value - reach, value + reach, error)
