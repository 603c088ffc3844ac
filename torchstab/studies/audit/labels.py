"""How likely each label is to be right: plain functions of arrays, and their running input.

Every score runs from 0 to 1, is NaN where there is nothing to judge, and flags below `FLAGGED`.
The constants were chosen on the development tasks of `torchstab benchmark audit`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

FLAGGED = 0.5
MODEL_SHARE = 1 / 4
"""The model has seen the example, but it has also seen more of the others than the shadow has."""
REACH = 2
SHARPNESS = 3
"""A network learns the noise into its probabilities. This power takes it out again."""
NOISE_SHARPNESS = 1.5
"""Less, so that what is only ambiguous is not counted as noise."""
UNLEARNT = 0.75
MAX_CLASSES = 4096
"""The noise model has a number for each pair of classes."""

_ROUNDS = 20
_PRIOR_EXAMPLES = 20
_CHUNK = 2**22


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

    def add(self, heldout: Tensor, trained: Tensor) -> None:
        """Add the last check's probabilities or losses, with a row for each example."""
        both = torch.stack([heldout.float(), trained.float()]).reshape(2, len(heldout), -1)
        known = both.isfinite().all(2, keepdim=True).all(0)
        both.masked_fill_(~known, 0).mul_(self.checks)
        weights = self.checks * known.float()
        if self.totals is None or self.weights is None or self.totals.shape != both.shape:
            self.totals, self.weights = both, weights
        else:  # Not in place: a state that was handed out must stay as it was.
            self.totals, self.weights = both.add_(self.totals), self.weights + weights

    def means(self) -> Tensor | None:
        """The shadows' and the model's, stacked. NaN for an example that no check could score."""
        return None if self.totals is None or self.weights is None else self.totals / self.weights


def blended(heldout: Tensor, trained: Tensor) -> Tensor:
    """One opinion from the shadows' and the model's."""
    return torch.lerp(heldout, trained, MODEL_SHARE)


def class_scores(heldout: Tensor, trained: Tensor, labels: Tensor) -> Tensor:
    """The chance that each label is the true class. A negative label is not judged.

    Expectation-maximization finds how often each class is given each label, and Bayes' rule does
    the rest. So a label that the data often confuses with the predicted class needs less evidence.
    The noise is fitted to the shadows alone, since the model has begun to memorize it.

    Args:
        heldout: The shadows' probabilities, examples x classes.
        trained: The model's.
        labels: Each example's class.

    Example:
        >>> sure = torch.tensor([[0.98, 0.02], [0.02, 0.98]]).repeat(50, 1)
        >>> labels = torch.tensor([0, 1]).repeat(50)
        >>> labels[7] = 0
        >>> (class_scores(sure, sure, labels) < FLAGGED).nonzero().tolist()
        [[7]]
    """
    scores = torch.full((len(labels),), math.nan, dtype=torch.float64)
    rows = ((labels >= 0) & (heldout.sum(1) + trained.sum(1)).isfinite()).nonzero()[:, 0]
    if not len(rows):
        return scores
    size = max(_CHUNK // heldout.shape[1], 1)
    sample = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:size]]
    noise = _noise(_sharpened(heldout[sample], NOISE_SHARPNESS), labels[sample])
    for chunk in rows.split(size):
        beliefs = _sharpened(blended(heldout[chunk], trained[chunk]), SHARPNESS)
        scores[chunk] = _posterior(beliefs, labels[chunk], noise).gather(1, labels[chunk, None])[
            :, 0
        ]
    return scores


def unlearnt(scores: Tensor, labels: Tensor) -> Tensor:
    """Which examples have a label that is nearly always doubted.

    A model that has not learnt a rare class doubts all of it, which says nothing of its labels.
    """
    judged = ~scores.isnan()
    classes = labels.where(judged, 0)
    doubted = classes.bincount((scores < FLAGGED).double())
    return judged & (doubted > UNLEARNT * classes.bincount(judged.double()))[classes]


def outlier_scores(losses: Tensor, least: float = 0.0) -> Tensor:
    """For targets that are not one class: how far each loss lies from the bulk.

    On the scale of root losses, the flag starts 4 times as far above the upper quartile as that is
    above the median. For squared errors of normal residuals, this is 3.1 standard deviations.

    Args:
        losses: One for each example.
        least: No loss below this is flagged.
    """
    losses = losses.double()
    known = losses[losses.isfinite()].sort().values
    if not len(known):
        return torch.full_like(losses, math.nan)
    floor = min(float(known[0]), 0.0)
    median, upper = (math.sqrt(float(known[len(known) * n // 4]) - floor) for n in (2, 3))
    fence = max((upper + 4 * (upper - median)) ** 2, least - floor, torch.finfo().eps)
    return fence / (fence + losses - floor)


def _sharpened(probabilities: Tensor, power: float) -> Tensor:
    return (power * probabilities.double().clamp(min=1e-12).log()).softmax(1)


def _posterior(beliefs: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    joint = beliefs * noise[labels]
    return joint / joint.sum(1, keepdim=True)


def _noise(beliefs: Tensor, labels: Tensor) -> Tensor:
    """Labels x classes: how often an example of each class gets each label."""
    classes = beliefs.shape[1]

    def uniform(share: float) -> Tensor:
        others = torch.full((classes, classes), share / max(classes - 1, 1), dtype=torch.float64)
        return others.fill_diagonal_(1 - share)

    noise = uniform(0.1)
    for _ in range(_ROUNDS):
        counts = torch.zeros_like(noise).index_add_(0, labels, _posterior(beliefs, labels, noise))
        wrong = min(max(1 - float(counts.trace()) / len(labels), 1e-9), 1 - 1e-9)
        counts += _PRIOR_EXAMPLES * uniform(wrong)
        noise = counts / counts.sum(0)
    return noise
