"""Stopping rules. A rule takes one check's readings at a time and answers; it knows no trainer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torchstab.errors import require_count

MIN_PATIENCE = 10
NOISE_ERRORS = 1.5
"""A check is within noise of the lowest if their paired difference is under this many errors."""


class Rule:
    """What all rules have in common. Each takes one check's readings with its `update`.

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

    A shadow has fewer examples than the model, and so overfits sooner. Where its block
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

    @property
    def is_at_lowest(self) -> bool:
        """Whether the last check had the lowest score."""
        return self.lowest_check == self.checks

    @property
    def should_stop(self) -> bool:
        """Whether patience has run out."""
        patience = self.patience or max(MIN_PATIENCE, self.lowest_check)
        return self.lowest_check > 0 and self.checks - self.lowest_check >= patience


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

    @property
    def should_stop(self) -> bool:
        """Whether the curves have crossed for long enough."""
        return self.streak >= (self.patience or 1)


def require_rule(
    rule: str, loss_floor: float | None, probe: Any, of_blocks: Mapping[str, object]
) -> None:
    """Raise unless `Stopping`'s rule has what it needs, and would ignore nothing that was given."""
    if rule not in ("minimum", "crossing"):
        raise ValueError(f'Unknown rule {rule!r}. Use rule="minimum" or rule="crossing".')
    if rule == "minimum" and probe is not None:
        raise ValueError(
            'rule="minimum" scores its block and would ignore probe=. Leave it out, or use '
            'rule="crossing".'
        )
    if rule == "crossing" and loss_floor is None:
        raise ValueError(
            'rule="crossing" needs loss_floor=, the lowest training loss that can be reached. '
            "Pass 0 for a network that can fit its data, or the loss of a converged run; or use "
            'rule="minimum", which needs none.'
        )
    given = [name for name, value in of_blocks.items() if value is not None]
    if rule == "crossing" and given:
        raise ValueError(
            f'rule="crossing" swaps one example and would ignore {given[0]}=. Leave it out, or '
            f'use rule="minimum".'
        )
