"""Whether a model has learnt anything: how it does beside one that ignores its input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchstab.answers.baselines import class_shares
from torchstab.answers.estimates import Estimate, Scores
from torchstab.answers.predictions import Predictions
from torchstab.answers.scaling import Scaling, fit_scaling

_OVERLAP = 1.25
"""An allowance for folds that share training examples, chosen on runs with random labels."""


@dataclass(frozen=True)
class Skill:
    """The share of the baseline's error that a model removes: 0 is no better, and 1 is perfect.

    The baseline gives every example the same output. The figures depend on the predictions alone,
    so weights, factors and constants in the training loss do not change them.

    Attributes:
        measure: The error, in words: "log loss", "squared error" or "absolute error".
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

    @classmethod
    def of(cls, heldout: Predictions, trained: Predictions | None = None) -> Skill:
        """From the shadows' predictions, and the model's for examples that it trained on.

        A classifier's log loss is taken after calibration. A few huge targets can hide a gain in
        squared error, so where only the absolute error shows one, that is the measure.
        """
        if heldout.task.is_classifier:
            errors = partial(_log_losses, scaling=fit_scaling(*heldout.questions()))
            found = cls._by("log loss", errors, heldout, trained)
            return replace(found, heldout=replace(found.heldout, low=_least_gain(found.heldout)))
        squared = cls._by("squared error", partial(_errors, power=2), heldout, trained)
        absolute = cls._by("absolute error", partial(_errors, power=1), heldout, trained)
        return absolute if absolute.beats_baseline and not squared.beats_baseline else squared

    @classmethod
    def _by(
        cls,
        measure: str,
        errors: Callable[[Predictions], tuple[Tensor, Tensor]],
        heldout: Predictions,
        trained: Predictions | None,
    ) -> Skill:
        def gains(predictions: Predictions) -> Scores:
            flat = predictions.flat()
            own, baseline = (
                each.where(flat.counted.reshape(each.shape), 0.0).reshape(len(each), -1).sum(1)
                for each in errors(flat)
            )
            # Weighted by the baseline's errors, the mean is a ratio of two totals. With equal
            # weights it is their difference, which one huge target does not blur.
            weights = baseline + 1e-9 * baseline.mean()
            weights = weights.mean().expand_as(own) if measure == "absolute error" else weights
            return Scores((baseline - own) / weights, weights, flat.row_units)

        found = gains(heldout).estimate()
        found = replace(found, high=min(found.high, 1.0), baseline=0.0)
        return cls(measure, found, math.nan if trained is None else gains(trained).mean)


def _least_gain(gain: Estimate) -> float:
    """The lower end of the interval of a gain in calibrated log loss.

    Calibration makes a small gain the square of a normal variable, so Student's interval would ask
    for twice the evidence that it should. Near zero, the interval is taken on the gain's root.
    """
    if not gain.value > 0:
        return gain.low
    root = 1 - _OVERLAP * (gain.value - gain.low) / (2 * gain.value)
    return max(gain.low, gain.value * root**2) if root > 0 else gain.low


def _log_losses(p: Predictions, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Each prediction's log loss under the calibrated model, and under the classes' shares."""
    logits, labels = p.questions()
    baseline = -class_shares(labels, p.classes).log().T.gather(0, labels.clamp(min=0))
    return scaling.log_losses(logits, labels).double(), baseline


def _errors(p: Predictions, power: int) -> tuple[Tensor, Tensor]:
    """Each `abs(error) ** power` of the model, and of a constant guess at the targets' mean."""
    targets = p.targets.double().where(p.counted, math.nan)
    constant = targets.nanmean(0)
    if power == 1:  # A model earns nothing by aiming at the median instead.
        ends = torch.stack([constant, targets.nanmedian(0).values]).aminmax(dim=0)
        constant = p.outputs.double().where(p.counted, math.nan).nanmean(0).clamp(*ends)
    return (p.outputs - targets).abs() ** power, (constant - targets).abs() ** power
