"""How likely each label is to be right, from what models that never saw it predict.

Every score runs from 0 to 1, is NaN where there is nothing to judge, and flags below `FLAGGED`.
The constants were chosen on tasks that share no example with those of `torchstab benchmark audit`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.baselines import class_totals
from torchstab.answers.predictions import fixed_sample, of_label, places_in_runs
from torchstab.answers.scaling import fit_scaling

FLAGGED = 0.5
MODEL_SHARE = 1 / 4
"""The model has seen the example, but it has also seen more of the others than the shadow has."""
SHARPNESS = 3
"""A network learns the noise into its probabilities. This power takes it out again."""
NOISE_SHARPNESS = 1.75
"""The lower power for estimating the noise, so that ambiguous examples do not count as noise."""
PRIOR_RELIEF = 0.4
"""The power would also make rare classes rarer. This share of that is taken back."""
UNLEARNT = 0.75
"""A class counts as not learnt if more than this share of its labels is doubted."""
PARTLY_LEARNT = 0.05
"""If the shadows are this far from guessing a rare class, its worst labels are always flagged."""
RARE = 1 / 3
"""A class is rare if it has less than this share of the commonest one's examples."""
CLEAR = 1 / 3
"""Of the examples that are taken for a class, this share counts as clearly of it."""
MAX_CLASSES = 4096
"""The noise model has a number for each pair of classes."""

_ROUNDS = 20
_BALANCING_ROUNDS = 6
_PRIOR_EXAMPLES = 20
_BANDS, _BAND_EXAMPLES = 5, 60
_MANY_PARTS = 128
_SAMPLE, _CHUNK = 2**21, 2**19


def blended(heldout: Tensor, trained: Tensor) -> Tensor:
    """A weighted mean of the shadows' probabilities or losses and the model's."""
    return torch.lerp(heldout, trained, MODEL_SHARE)


def class_scores(heldout: Tensor, trained: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The chance that each label is the true class, and which classes were not learnt.

    The probabilities are calibrated first, which undoes class weights and other aids to training.
    Expectation-maximization then finds how often each class is given each label, and Bayes' rule
    does the rest. So a label that the data often confuses with the predicted class needs less
    evidence. Both are fitted to the shadows alone, since the model has begun to memorize the noise.
    Right labels of a rare class look wrong wherever it overlaps with a common one, so it gets no
    more flags than its wrong labels among clear examples of other classes account for.

    Args:
        heldout: The shadows' probabilities, rows x questions x classes. A multi-label model answers
            a question of two classes for each label, and any other model one question.
        trained: The model's.
        labels: Rows x questions. A negative one is not judged.

    Returns:
        The scores, rows x questions. And questions x classes: True for a class whose labels are
        doubted so often that this says more about the model than about them.

    Example:
        >>> sure = torch.tensor([[[0.98, 0.02]], [[0.02, 0.98]]]).repeat(50, 1, 1)
        >>> labels = torch.tensor([[0], [1]]).repeat(50, 1)
        >>> labels[7] = 0
        >>> (class_scores(sure, sure, labels)[0] < FLAGGED).nonzero().tolist()
        [[7, 0]]
    """
    labels = labels.where((heldout.sum(-1) + trained.sum(-1)).isfinite(), -1)
    width, counts = heldout.shape[1:].numel(), class_totals(labels, heldout.shape[-1])
    sample = fixed_sample(len(labels), _SAMPLE // width)
    given = labels[sample]
    scaling = fit_scaling(_logs(heldout[sample]), given)

    def opinions(rows: Tensor) -> tuple[Tensor, Tensor]:
        """The shadows' calibrated probabilities, and their blend with the model's."""
        shadows, model = (scaling(_logs(each[rows])).exp_() for each in (heldout, trained))
        return shadows, blended(shadows, model)

    shadows, both = opinions(sample)
    noise = _noise(_sharpener(shadows, given, counts, NOISE_SHARPNESS)(shadows), given)
    sharpened = _sharpener(both, given, counts, SHARPNESS)
    scores, chances, sureness = (torch.empty(labels.shape, dtype=torch.float64) for _ in range(3))
    predicted = torch.empty_like(labels)
    for rows in torch.arange(len(labels)).split(max(_CHUNK // width, 1)):
        shadows, both = opinions(rows)
        scores[rows] = of_label(_posterior(sharpened(both), labels[rows], noise), labels[rows])
        chances[rows] = of_label(shadows, labels[rows])
        sureness[rows], predicted[rows] = shadows.max(-1)
    # The less a model has learnt of a rare class, the fewer of its labels it may doubt.
    is_rare, shares = counts < RARE * counts.amax(1, True), counts / counts.sum(1, True)
    learnt = (class_totals(labels, counts.shape[1], chances) / counts - shares) / (1 - shares)
    allowed = counts * (0.1 + 3 * learnt).clamp(max=UNLEARNT).where(is_rare, UNLEARNT)
    if is_rare.any():
        most = _plainly_wrong(labels, predicted, sureness, counts.shape[1])
        most = most.where(learnt < PARTLY_LEARNT, most.minimum(allowed))
        scores = _limited(scores, labels, most.where(is_rare, math.inf))
    return scores, class_totals(labels, counts.shape[1], scores < FLAGGED) > allowed


def worst_parts(scores: Tensor, rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Each example's score from those of its parts: its tokens, pixels or labels.

    It is its worst part's. Where the typical example has doubted parts too, as along the outline of
    any mask, three times that many are passed over. Where examples have very many parts, so are
    specks: up to a fifth as many as the typical doubted part comes with.

    Args:
        scores: One for each part.
        rows: The example that each part is of.
        size: How many examples there are.

    Returns:
        For each example its score, and the index in `scores` of its worst part, or else -1.
    """
    order = (~scores.isnan()).nonzero()[:, 0]
    if not len(order):
        return torch.full((size,), math.nan, dtype=torch.float64), torch.full((size,), -1)
    order = order[scores[order].argsort(stable=True)]
    order = order[rows[order].argsort(stable=True)]
    parts = rows[order].bincount(minlength=size)
    doubts = rows[scores < FLAGGED].bincount(minlength=size)
    passed = 3 * doubts[parts > 0].median()
    if parts[parts > 0].median() >= _MANY_PARTS and doubts.any():
        passed = passed.maximum(doubts.repeat_interleave(doubts).median() // 5)
    first = (parts.cumsum(0) - parts).clamp(max=len(order) - 1)
    deciding = order[first + passed.minimum(parts - 1).clamp(min=0)]
    return scores[deciding].where(parts > 0, math.nan), order[first].where(parts > 0, -1)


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
    floor = float(known[0])  # A constant in the loss must change nothing.
    median, upper = (math.sqrt(float(known[len(known) * n // 4]) - floor) for n in (2, 3))
    fence = max((upper + 4 * (upper - median)) ** 2, least - floor, torch.finfo().eps)
    return fence / (fence + losses - floor)


def relative_losses(losses: Tensor, predicted: Tensor) -> Tensor:
    """Each loss over the usual one for such a prediction, since large values have large errors."""
    known = (losses.isfinite() & predicted.isfinite()).nonzero()[:, 0]
    if len(known) < 2 * _BAND_EXAMPLES:
        return losses
    losses = losses.double() - losses[known].min()
    bands = known[predicted[known].argsort()].chunk(min(len(known) // _BAND_EXAMPLES, _BANDS))
    centres, usual = (
        [float(each[band].median()) for band in bands] for each in (predicted, losses)
    )
    least = max(float(losses[known].median()) / 4, torch.finfo().tiny)
    return losses / torch.from_numpy(np.interp(predicted, centres, usual)).clamp(min=least)


def _logs(probabilities: Tensor) -> Tensor:
    return probabilities.double().nan_to_num(1.0).clamp_(min=1e-30).log_()


def _sharpener(
    probabilities: Tensor, labels: Tensor, counts: Tensor, power: float
) -> Callable[[Tensor], Tensor]:
    """Raises probabilities like these to a power, but leaves a rare class most of its share.

    `counts` are those of each class in all the data, of which `labels` are a sample.
    """
    counts, judged = counts + 0.5, (labels >= 0)[..., None]
    least = judged.sum(0) * counts / counts.sum(1, True) * (1 - counts / counts.amax(1, True))
    bias, logits = -PRIOR_RELIEF * (power - 1) * counts.log(), power * _logs(probabilities)
    for _ in range(_BALANCING_ROUNDS):
        believed = (logits + bias).softmax(-1).mul_(judged).sum(0).clamp(min=1e-30)
        bias += (least / believed).clamp(min=1).log()
    return lambda chances: (power * _logs(chances) + bias).softmax(-1)


def _posterior(beliefs: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    joint = beliefs * noise[torch.arange(len(noise)), labels.clamp(min=0)]
    return joint.div_(joint.sum(-1, keepdim=True))


def _noise(beliefs: Tensor, labels: Tensor) -> Tensor:
    """Questions x labels x classes: how often an example of each class gets each label."""
    _, questions, classes = beliefs.shape
    same, judged = torch.eye(classes, dtype=torch.float64), (labels >= 0)[..., None]
    cells = (labels.clamp(min=0) + classes * torch.arange(questions)).flatten()

    def uniform(wrong: Tensor) -> Tensor:
        return torch.lerp(same, (1 - same) / max(classes - 1, 1), wrong[:, None, None])

    noise = uniform(torch.full((questions,), 0.1, dtype=torch.float64))
    for _ in range(_ROUNDS):
        shares = _posterior(beliefs, labels, noise).mul_(judged).flatten(0, 1)
        counts = shares.new_zeros(questions * classes, classes).index_add_(0, cells, shares)
        counts = counts.view_as(noise)
        right = counts.diagonal(dim1=1, dim2=2).sum(1) / counts.sum((1, 2)).clamp(min=1)
        counts += _PRIOR_EXAMPLES * uniform((1 - right).clamp(1e-9, 1 - 1e-9))
        noise = counts / counts.sum(1, keepdim=True)
    return noise


def _plainly_wrong(labels: Tensor, predicted: Tensor, sureness: Tensor, classes: int) -> Tensor:
    """Questions x classes: how many labels of each are wrong, going by the clearest examples.

    Noise strikes clear examples as often as any others, but the overlap of classes does not.
    """
    cells = _cells(predicted.where(labels >= 0, -1), classes)
    is_clear = _ranks(-sureness, cells) < CLEAR * cells.flatten().bincount()[cells]
    return (class_totals(labels, classes, is_clear & (predicted != labels)) + 0.5) / CLEAR


def _limited(scores: Tensor, labels: Tensor, most: Tensor) -> Tensor:
    """Raise the odds of each class's labels until at most `most` of them are flagged."""
    cells, odds = _cells(labels, most.shape[1]), scores.logit(1e-15)
    most = F.pad(most.flatten(), (1, 0))
    spared = odds.where(_ranks(odds, cells) + 1 > most[cells], 0.0).nan_to_num()
    least = torch.zeros_like(most).scatter_reduce_(0, cells.flatten(), spared.flatten(), "amin")
    return (odds - least[cells]).sigmoid()


def _cells(labels: Tensor, classes: int) -> Tensor:
    """A number from 1 for each pair of a question and a class, and 0 where there is no label."""
    return (1 + labels + classes * torch.arange(labels.shape[1])).where(labels >= 0, 0)


def _ranks(values: Tensor, cells: Tensor) -> Tensor:
    """How many of the values in its cell come before each one."""
    order = values.flatten().argsort(stable=True)
    order = order[cells.flatten()[order].argsort(stable=True)]
    ranks = torch.empty_like(order)
    ranks[order] = places_in_runs(cells.flatten()[order])
    return ranks.view_as(cells)
