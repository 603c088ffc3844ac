"""Stopping rules. A rule takes one check's readings at a time and answers; it knows no trainer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torchstab.errors import require_count

MIN_PATIENCE = 10
NOISE_ERRORS = 1.5
"""A check is within noise of the lowest if their paired difference is under this many errors."""


@dataclass(frozen=True)
class Evidence:
    """What one check tells a rule. A lower score is better.

    Attributes:
        lowest: The score of the lowest check so far, taken in the same way as `score`: on the same
            examples, and under the same objective. NaN if it stands as it was.
        margin: The noise in the difference of the two.
    """

    score: float = math.nan
    lowest: float = math.nan
    margin: float = 0.0
    stability: float = math.nan
    optimization_error: float = math.nan


class Rule:
    """What all rules keep.

    Attributes:
        checks: How many checks the rule has seen.
        best_check: The number, from 1, of the check whose weights to keep. 0 before there is one.
    """

    _COUNTERS: ClassVar[tuple[str, ...]] = ("checks", "best_check")

    def __init__(self, patience: int | None = None, warmup: int = 0) -> None:
        self.patience = None if patience is None else require_count("patience", patience, 1)
        self.warmup = require_count("warmup", warmup, 0)
        self.checks = 0
        self.best_check = 0

    def judge(self, evidence: Evidence) -> bool:
        """Take one check. Return whether its weights are now the ones to keep."""
        raise NotImplementedError

    @property
    def is_at_lowest(self) -> bool:
        """Whether the last check is the one that patience now counts from."""
        return self.best_check == self.checks

    def start_again(self) -> None:
        """Forget the checks so far, but not their number."""
        self.load_state_dict(type(self)().state_dict() | {"checks": self.checks})

    @property
    def should_stop(self) -> bool:
        """Whether the rule fires on the readings so far."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What the rule has seen, without its settings."""
        return {name: getattr(self, name) for name in self._COUNTERS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        vars(self).update(state)


class WithinNoiseRule(Rule):
    """Keep the latest check whose score is within noise of the lowest. This is the default.

    A shadow has fewer distinct examples than the model, and so overfits sooner. Where its block
    cannot tell two checks apart, the later one is the better bet.

    Args:
        patience: Checks without a new lowest score before the stop. By default 10, or the
            lowest check's number if that is more.
        warmup: This many first checks are ignored.

    Attributes:
        lowest_check: The number of the check with the lowest score.
        lowest_score: That score.

    Example:
        >>> rule = WithinNoiseRule(patience=2)
        >>> [rule.update(loss, margin=0.2) for loss in (3.0, 1.0, 1.1, 1.5)], rule.should_stop
        ([True, True, True, False], True)
    """

    _COUNTERS = (*Rule._COUNTERS, "lowest_check", "lowest_score")
    lowest_check = 0
    lowest_score = math.inf

    def update(self, score: float, margin: float = 0.0) -> bool:
        """Take one check's score. Return whether its weights are now the ones to keep.

        Args:
            score: Anything that should be low.
            margin: By how much it may exceed the lowest score through noise alone.
        """
        self.checks += 1
        if self.checks > self.warmup and math.isfinite(score):
            if score < self.lowest_score:
                self.lowest_check, self.lowest_score = self.checks, float(score)
            if self.lowest_check == self.checks or score < self.lowest_score + margin:
                self.best_check = self.checks
        return self.best_check == self.checks

    def judge(self, evidence: Evidence) -> bool:
        """`update`, with the lowest score as the check found it."""
        if self.lowest_check and not math.isnan(evidence.lowest):
            self.lowest_score = evidence.lowest
        return self.update(evidence.score, evidence.margin)

    @property
    def is_at_lowest(self) -> bool:
        """Whether the last check had the lowest score."""
        return self.lowest_check == self.checks

    @property
    def should_stop(self) -> bool:
        """Whether patience has run out."""
        patience = self.patience or max(MIN_PATIENCE, self.lowest_check)
        return self.lowest_check > 0 and self.checks - self.lowest_check >= patience


class MinimumRule(Rule):
    """Stop once stability plus optimization error has set no new low for `patience` checks.

    It needs no standard errors. A run resumed from a checkpoint of format 1 is judged by it.

    The sum is followed twice: as it was read, and with stability averaged over the checks so far.
    The best check is the last to set a new low of either. The average drops the shadow's noise but
    keeps the model's own, which its test loss shares. It also lags, which makes up for a shadow
    that has fewer distinct examples, and so overfits sooner than the model.

    Args:
        patience: By default 10 checks, or half the best check's number if that is more.
        warmup: This many first checks are ignored.

    Attributes:
        best_value: The least sum, as read.
        smoothed_value: The latest sum, with stability averaged.

    Example:
        >>> rule = MinimumRule(patience=2)
        >>> [rule.update(loss) for loss in (3.0, 1.0, 2.0, 2.5)], rule.should_stop
        ([True, True, False, False], True)
    """

    _COUNTERS = (
        *Rule._COUNTERS,
        "best_value",
        "smoothed_value",
        "best_smoothed_value",
        "mean_stability",
        "averaged",
    )
    best_value = smoothed_value = best_smoothed_value = math.inf
    mean_stability = 0.0
    averaged = 0

    def update(self, value: float, stability: float = 0.0) -> bool:
        """Take one check's readings. Return whether it is the best.

        Args:
            value: Stability plus optimization error, or anything else that should be low.
            stability: The part of `value` to average. Without it, the least value is the best.
        """
        self.checks += 1
        if self.checks > self.warmup and math.isfinite(value + stability):
            self.smoothed_value = value - stability + self._average(stability)
            if value < self.best_value or self.smoothed_value < self.best_smoothed_value:
                self.best_check = self.checks
            self.best_value = min(value, self.best_value)
            self.best_smoothed_value = min(self.smoothed_value, self.best_smoothed_value)
        return self.best_check == self.checks

    def judge(self, evidence: Evidence) -> bool:
        """`update`, with nothing to average if the check gives no stability."""
        stability = 0.0 if math.isnan(evidence.stability) else evidence.stability
        return self.update(evidence.score, stability)

    def _average(self, stability: float) -> float:
        # Reading k has weight k (k + 1), so the lag is a quarter of the run at any rate of checks.
        self.averaged += 1
        mean = self.mean_stability + 3 / (self.averaged + 2) * (stability - self.mean_stability)
        # Within a factor of 2 of the reading, or one wild check would outweigh all that follow.
        low, high = sorted((stability / 2, stability * 2))
        self.mean_stability = min(max(mean, low), high)
        return self.mean_stability

    @property
    def should_stop(self) -> bool:
        """Whether patience has run out."""
        patience = self.patience or max(MIN_PATIENCE, self.best_check / 2)
        return self.best_check > 0 and self.checks - self.best_check >= patience


class CrossingRule(Rule):
    """Stop once stability has reached optimization error.

    Args:
        patience: For how many checks in a row it must have; by default 1.
        warmup: This many first checks are ignored.
    """

    _COUNTERS = (*Rule._COUNTERS, "streak")
    streak = 0

    def update(self, stability: float, optimization_error: float) -> bool:
        """Take one check's readings. Return whether its weights are now the ones to keep.

        Those are the latest before a crossing, and then the first of the crossing.
        """
        self.checks += 1
        if self.checks > self.warmup and math.isfinite(stability + optimization_error):
            self.streak = self.streak + 1 if stability >= optimization_error else 0
            if self.streak <= 1:
                self.best_check = self.checks
        return self.best_check == self.checks

    def judge(self, evidence: Evidence) -> bool:
        """`update`, on the check's two terms."""
        return self.update(evidence.stability, evidence.optimization_error)

    @property
    def should_stop(self) -> bool:
        """Whether the curves have crossed for long enough."""
        return self.streak >= (self.patience or 1)
