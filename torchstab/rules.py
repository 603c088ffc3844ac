"""The stopping rules, to apply to numbers of your own."""

import math

from torchstab.studies.stopping.rules import (
    MIN_PATIENCE,
    NOISE_ERRORS,
    CrossingRule,
    Rule,
    WithinNoiseRule,
)

__all__ = ["NOISE_ERRORS", "CrossingRule", "MinimumRule", "Rule", "WithinNoiseRule"]


class MinimumRule(Rule):
    """Stop once stability plus optimization error has set no new low for `patience` checks.

    It needs no standard errors.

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
