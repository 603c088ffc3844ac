"""How bad a new example's score may be, from the scores of examples that were held out."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

_KNOTS = 256


@dataclass(frozen=True)
class Quantiles:
    """A new example's score is at most `scores[i]` with probability `levels[i]`.

    As in conformal prediction, the k-th of n scores has the level k / (n + 1). With groups, each
    group counts once, so the level is for an example of a new group.

    Attributes:
        draws: How many examples, or groups, the scores came from.
    """

    scores: list[float]
    levels: list[float]
    draws: int

    def __post_init__(self) -> None:
        columns = np.array([self.scores, self.levels], dtype=float)
        is_sorted = np.isfinite(columns).all() and (np.diff(columns) >= 0).all()
        if not is_sorted or (self.draws > 0) != bool(self.scores):
            raise ValueError("scores and levels must be rising numbers")

    @classmethod
    def of(cls, scores: Tensor, units: Tensor) -> Quantiles:
        """From scores for which higher is worse. Related examples share a number in `units`."""
        known = scores.isfinite()
        if not known.any():
            return cls([], [], 0)
        values, order = (each.numpy() for each in scores[known].double().sort(stable=True))
        _, own, sizes = np.unique(units[known].numpy()[order], False, True, True)
        shares = np.cumsum(1 / sizes[own]) / len(sizes)
        # Members of a group that score unlike each other are worth more than one draw.
        is_high = shares > 0.75
        variance = float(np.var(np.bincount(own, is_high) / sizes))
        worth = len(sizes) * max(float(np.var(is_high)), variance, 1e-9) / max(variance, 1e-9)
        levels = shares / (1 + 1 / min(worth, len(values)))
        # All of the highest scores are kept, and ever fewer of the lower ones.
        kept = np.unique(len(values) - np.geomspace(1, len(values), _KNOTS).round().astype(int))
        return cls(values[kept].tolist(), levels[kept].tolist(), len(sizes))

    def at(self, level: float, wanted: str, draws: str) -> float:
        """The score that a share `level` of new examples stays within.

        Args:
            level: Between 0 and 1.
            wanted: For an error message: what `level` is, such as "coverage".
            draws: And what was counted, such as "examples of class 1".
        """
        if not 0 < level < 1:
            raise ValueError(f"{wanted} must be between 0 and 1, such as 0.9; got {level!r}.")
        if self.draws < (needed := math.ceil(level / (1 - level) - 1e-9)):
            most = math.floor(1000 * self.draws / (self.draws + 1)) / 1000
            raise ValueError(
                f"{wanted}={level} needs at least {needed:,} {draws}, and there were "
                f"{self.draws:,}. "
                + (f"Ask for at most {most}, or add" if most else "Add")
                + " data."
            )
        # The margin keeps scores that tie with this one within it, whatever their rounding.
        return float(np.interp(level, self.levels, self.scores)) * (1 + 1e-5) + 1e-7
