"""Whether a model has learnt anything: how it does beside one that ignores its input."""

from __future__ import annotations

from dataclasses import dataclass

from torchstab.answers.estimates import Estimate


@dataclass(frozen=True)
class Skill:
    """The share of the baseline's error that a model removes: 0 is no better, and 1 is perfect.

    The baseline gives every example the same output. The figures depend on the predictions alone,
    so weights, factors and constants in the training loss do not change them.

    Attributes:
        measure: The error, in words: "log loss" or "squared error".
        heldout: The share on new examples.
        trained: The share on the model's own training examples.
    """

    measure: str
    heldout: Estimate
    trained: float

    @property
    def beats_baseline(self) -> bool:
        """Whether the model is better by more than chance explains."""
        return self.heldout.low > 0
