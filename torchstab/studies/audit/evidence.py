"""What the checks of a run have said of each example, which is what its label is judged by."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

REACH = 2
"""Checks count until their number is this many times that of the best check."""
SPACING = 3
"""A long run adds only one in this many checks."""


@dataclass
class Evidence:
    """The mean of what the model and the shadows said of each example, before they memorized it.

    A check counts if its number is at most `REACH` times that of the best check so far. Training
    on past that point therefore changes nothing. The mean weighs each check by its number.
    """

    totals: Tensor | None = None
    weights: Tensor | None = None
    checks: int = 0
    best_check: int = 1
    best_loss: float = math.inf

    def admits(self, heldout_loss: float) -> bool:
        """Note a check, and return whether it counts."""
        self.checks += 1
        if heldout_loss < self.best_loss:
            self.best_check, self.best_loss = self.checks, heldout_loss
        return self.checks <= REACH * self.best_check

    @property
    def is_due(self) -> bool:
        """Whether a long run should add the last check. Every third does as well as all of them."""
        is_last_chance = self.totals is None and self.checks == REACH * self.best_check
        return self.checks % SPACING == 0 or is_last_chance

    def add(
        self, heldout: Tensor, trained: Tensor, rows: slice = slice(None), size: int | None = None
    ) -> None:
        """Add the last check's probabilities or losses, of every example or `rows` of `size`."""
        both = torch.stack([heldout.float(), trained.float()]).reshape(2, len(heldout), -1)
        shape = (2, size or len(heldout), both.shape[2])
        if self.totals is None or self.weights is None or self.totals.shape != shape:
            self.totals, self.weights = torch.zeros(shape), torch.zeros(shape[1], 1)
        known = both.sum((0, 2)).isfinite()[:, None]
        self.totals[:, rows] += both.masked_fill_(~known, 0).mul_(self.checks)
        self.weights[rows] += self.checks * known

    def means(self) -> Tensor | None:
        """The shadows' means and the model's, stacked. NaN where no check scored an example."""
        return None if self.totals is None or self.weights is None else self.totals / self.weights
