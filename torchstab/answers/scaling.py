"""Fitting a temperature and a bias for each class, which turn logits into true probabilities.

The temperature undoes overconfidence, label smoothing and focal loss. The biases undo class weights
and a balancing sampler (Alexandari, Kundaje and Shrikumar, 2020).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from torchstab.answers.predictions import fixed_sample, of_label

_NUMBERS = 2**21
_LOWEST_LOGIT = -100.0
_TEMPERATURES = (0.01, 100.0)
_SPREADS = (0.1, 10.0)
"""The narrowest and the widest prior of the biases, as standard deviations."""


@dataclass(frozen=True)
class Scaling:
    """Calibrated logits are `logits / temperature + bias`. `bias` is questions x classes."""

    temperature: float
    bias: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        """Calibrated log-probabilities, from logits that are rows x questions x classes."""
        return (logits / self.temperature).add_(self.bias.to(logits)).log_softmax(-1)

    def log_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Rows x questions: each label's log loss after calibration, or NaN for a negative one."""
        size = max(_NUMBERS // logits.shape[1:].numel(), 1)
        chunks = zip(logits.split(size), labels.split(size), strict=True)
        return -torch.cat([of_label(self(own), given) for own, given in chunks])


def fit_scaling(
    logits: Tensor, labels: Tensor, with_bias: bool = True, numbers: int = _NUMBERS
) -> Scaling:
    """The scaling with the least log loss, in which every prediction counts the same.

    Biases that chance could explain are shrunk towards 0, so many small classes do not overfit.

    Args:
        logits: Rows x questions x classes, from models that did not train on these rows.
        labels: Rows x questions. Negative ones do not count.
        with_bias: Whether to fit more than the temperature.
        numbers: Of more logits than this, only a sample of the rows is used.
    """
    rows = fixed_sample(len(logits), numbers // logits.shape[1:].numel())
    logits, labels = logits[rows].double().log_softmax(-1), labels[rows]
    counted = (labels >= 0) & ~logits.isnan().any(-1)
    if not counted.any():
        return Scaling(1.0, logits.new_zeros(logits.shape[1:]))
    logits = logits.nan_to_num_(0.0).clamp_(min=_LOWEST_LOGIT)
    # One more example with a random label, so that separable data does not make a model certain.
    doubt = 1 / (int(counted.sum()) + 2)
    shares = torch.full_like(logits, doubt / logits.shape[-1])
    shares.scatter_(-1, labels.clamp(min=0)[..., None], 1 - doubt + doubt / logits.shape[-1])
    shares *= counted[..., None]
    if not with_bias:
        return _fit(logits, shares, 0.0)
    free = _fit(logits, shares, _SPREADS[1])
    return _fit(logits, shares, _spread(free, logits, counted))


def _fit(logits: Tensor, shares: Tensor, spread: float) -> Scaling:
    """The likeliest scaling, under a normal prior on the biases of standard deviation `spread`."""
    counted, totals, matched = shares.sum(-1, True), shares.sum(0), (shares * logits).sum()
    # Each unknown is measured in about its own standard error, which L-BFGS converges fastest in.
    bias_unit = spread / (1 + spread**2 * totals.minimum(counted.sum(0) - totals)).sqrt()
    scale_unit = 1 / math.sqrt(float(counted.sum()))

    def unpack(point: NDArray[np.float64]) -> tuple[float, Tensor]:
        return math.exp(scale_unit * point[0]), bias_unit * torch.tensor(point[1:]).view_as(totals)

    def loss_and_slopes(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        scale, bias = unpack(point)
        scaled, pull = torch.add(bias, logits, alpha=scale), bias / (spread**2 or 1)
        normaliser = scaled.logsumexp(-1, True)
        loss = (counted * normaliser).sum() - scale * matched + ((pull / 2 - totals) * bias).sum()
        expected = scaled.sub_(normaliser).exp_().mul_(counted)
        bias_slopes = bias_unit * (expected.sum(0) - totals + pull)
        scale_slope = scale_unit * scale * float(expected.mul_(logits).sum() - matched)
        return float(loss), np.append(scale_slope, bias_slopes.numpy())

    bounds = [np.log(_TEMPERATURES) / scale_unit, *[(None, None)] * totals.numel()]
    start = np.zeros(len(bounds))
    found = minimize(loss_and_slopes, start, jac=True, bounds=bounds, options={"gtol": 1e-3})
    scale, bias = unpack(found.x)
    return Scaling(1 / scale, bias)


def _spread(free: Scaling, logits: Tensor, counted: Tensor) -> float:
    """How far the true biases lie apart, beyond their noise: DerSimonian and Laird's estimate."""
    chances, (questions, classes) = free(logits).exp() * counted[..., None], free.bias.shape
    precision = (chances * (1 - chances)).sum(0) * classes / max(classes - 1, 1) + 1e-9
    centre = (precision * free.bias).sum(1, True) / precision.sum(1, True)
    excess = (precision * (free.bias - centre) ** 2).sum() - questions * (classes - 1)
    variance = excess / (precision.sum(1) - precision.square().sum(1) / precision.sum(1)).sum()
    return float(variance.nan_to_num().clamp(min=0).sqrt().clamp(*_SPREADS))
