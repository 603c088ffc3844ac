"""Out-of-fold tables with a known truth, which no model made."""

import torch

from torchstab.answers.estimates import Scores
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def scores(values, units=None):
    values = torch.as_tensor(values, dtype=torch.float64)
    units = torch.arange(len(values)) if units is None else units
    return Scores(values, torch.ones(len(values)), units)


def overlapping(size, shares, seed=0, distance=2.0):
    """Labels, and the logits of their true probabilities, for Gaussian classes."""
    generator, shares = seeded(seed), torch.tensor(shares)
    labels = torch.multinomial(shares, size, True, generator=generator)
    inputs = torch.randn(size, len(shares), generator=generator)
    inputs[range(size), labels] += distance
    return distance * inputs + shares.log(), labels


def classifier(size, shares, seed=0, distance=2.0, units=None):
    return Predictions.of(Task.MULTI_CLASS, *overlapping(size, shares, seed, distance), units)


def binary(size, share, seed=0, distance=2.0):
    logits, labels = overlapping(size, [1 - share, share], seed, distance)
    return Predictions.of(Task.BINARY, logits.diff(), labels[:, None].float())


def multi_label(size, shares, seed=0):
    each = [binary(size, share, 100 * seed + n) for n, share in enumerate(shares)]
    outputs, targets = torch.cat([p.outputs for p in each], 1), [p.targets for p in each]
    return Predictions.of(Task.MULTI_LABEL, outputs, torch.cat(targets, 1))


def tagger(size, length, shares, seed=0):
    """Sentences of several lengths, laid out as cross_entropy takes them."""
    logits, labels = overlapping(size * length, shares, seed)
    is_word = torch.arange(length) < length - torch.arange(size)[:, None] % 3
    labels = labels.view(size, length).where(is_word, -100)
    return Predictions.of(Task.TOKENS, logits.view(size, length, -1).mT, labels)


def regression(size, noise, seed=0):
    outputs, errors = torch.randn(2, size, len(noise), generator=seeded(seed))
    return Predictions.of(Task.REGRESSION, outputs, outputs + torch.tensor(noise) * errors)
