"""How a model would do that ignores its input, and gives every example the same output."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task

_CHECKED_NUMBERS = 2**22


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """Questions x classes, from labels that are rows x questions. Negative ones do not count."""
    counts = class_totals(labels, classes)
    return counts / counts.sum(1, keepdim=True)


def class_totals(labels: Tensor, classes: int, weights: Tensor | None = None) -> Tensor:
    """Questions x classes: how many rows have each label, or the sum of their `weights`."""
    amounts = (labels >= 0).double() if weights is None else weights.double().where(labels >= 0, 0)
    totals = torch.zeros(classes, labels.shape[1], dtype=torch.float64)
    return totals.scatter_add_(0, labels.clamp(min=0), amounts).T


def constant_outputs(p: Predictions) -> Tensor:
    """In the shape of `p.outputs`: the logits of the classes' shares, or the targets' mean."""
    if not p.task.is_classifier:
        constant = p.targets.double().where(p.counted, math.nan).nanmean(0)
        return constant.to(p.outputs).expand_as(p.outputs).contiguous()
    labels = p.labels.reshape(-1, p.outputs[0].numel() if p.task is Task.MULTI_LABEL else 1)
    logs = class_shares(labels, p.classes).clamp(min=1e-12).log()
    constant = logs[:, 1] - logs[:, 0] if p.is_sigmoid else logs[0]
    if p.task is Task.MULTI_LABEL:
        constant = constant.view(p.outputs.shape[1:])
    elif not p.is_sigmoid:
        constant = constant.view(-1, *[1] * (p.outputs.ndim - 2))
    return constant.to(p.outputs).expand_as(p.outputs).contiguous()


def baseline_accuracy(p: Predictions) -> float:
    """The share of right answers from always choosing the commonest class."""
    counts = class_totals(p.questions()[1], p.classes)
    return float(counts.amax(1).sum() / counts.sum())


def baseline_loss(p: Predictions, losses: Scores) -> float:
    """The training loss of the best constant output, or NaN for a loss of unknown form.

    The form is known if least squares rebuilds each example's loss from the usual terms: squared
    and absolute errors, or cross-entropies with weights and smoothing, and a constant.
    """
    if p.task is Task.OTHER or not (losses.weights > 0).any():
        return math.nan
    flat = p.flat()
    if p.task is not Task.TOKENS:
        flat = flat.thinned(_CHECKED_NUMBERS)
    sizes = flat.rows.bincount(flat.counted.reshape(len(flat.rows), -1).sum(1), len(p.units))
    known = (sizes > 0) & (losses.weights > 0)
    terms = _class_terms(flat) if p.task.is_classifier else _error_terms(flat, flat.outputs)
    means = terms.new_zeros(len(sizes), terms.shape[1]).index_add_(0, flat.rows, terms)
    basis = torch.cat([means / sizes[:, None], torch.ones_like(sizes[:, None])], 1)[known]
    values = losses.values[known].double()
    if len(values) <= 2 * basis.shape[1] or not basis.isfinite().all():
        return math.nan
    factors = torch.linalg.lstsq(basis, values, driver="gelsd").solution
    if not (basis @ factors - values).norm() < 1e-3 * (values - values.mean()).norm():
        return math.nan
    shares = (losses.weights / sizes).where(known, 0.0) / losses.weights[known].sum()
    least = _least_class_loss if p.task.is_classifier else _least_error
    return least(flat, factors[:-1], shares[flat.rows]) + float(factors[-1])


def _class_terms(p: Predictions) -> Tensor:
    """Each row's log loss for labels of class 0, for other labels, and for every class at once."""
    logits, labels = p.questions()
    losses = -logits.double().log_softmax(-1)
    own = losses.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    terms = [own.where(labels == 0, 0), own.where(labels > 0, 0), losses.sum(-1) * (labels >= 0)]
    return torch.stack(terms, -1).sum(1)


def _least_class_loss(p: Predictions, factors: Tensor, shares: Tensor) -> float:
    labels = p.questions()[1]
    totals = class_totals(labels, p.classes, shares[:, None].expand_as(labels))
    by_class = factors[torch.arange(p.classes).clamp(max=1)]
    pulls = (totals * by_class + factors[2] * totals.sum(1, True)).clamp(min=0)
    return -float(pulls.xlogy(pulls / pulls.sum(1, True)).nansum())


def _error_terms(p: Predictions, outputs: Tensor) -> Tensor:
    errors = (outputs.double() - p.targets.double()).where(p.counted, 0.0).reshape(len(p.rows), -1)
    return torch.stack([errors.square().sum(1), errors.abs().sum(1)], 1)


def _least_error(p: Predictions, factors: Tensor, shares: Tensor) -> float:
    targets = p.targets.double().where(p.counted, math.nan)
    constants = targets.nanmean(0), targets.nanmedian(0).values
    return min(float(shares @ _error_terms(p, constant) @ factors) for constant in constants)
