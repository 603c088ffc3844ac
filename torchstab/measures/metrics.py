"""A user's metric on a table's outputs, with a jackknife for its error."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchstab.answers.estimates import Scores
from torchstab.measures.table import LossTable, Task

Score = Metric | Callable[[Tensor, Tensor], Any]

JACKKNIFE_GROUPS = 20


def metric_scores(table: LossTable, metric: Score) -> Scores:
    """Pseudo-values whose mean is the metric, and whose spread gives its standard error.

    The units are split into at most 20 groups, and the metric is taken without each in turn.
    Tables of the same examples get the same groups, so their scores can be paired.
    """
    if table.task is Task.TOKENS and table.counted is not None and not table.counted.all():
        table = table.flattened()  # Padding must not reach the metric.
    outputs, targets, rows = _arguments(table)
    groups = table.scores().units.unique(return_inverse=True)[1] % JACKKNIFE_GROUPS
    count = int(groups.max()) + 1
    kept, groups = ~table.left_out[rows], groups[rows]
    if table.counted is not None and table.counted.ndim == 1:
        kept &= table.counted
    compute = _computer(metric)
    value = compute(outputs[kept], targets[kept]) if kept.any() else math.nan
    without = torch.full((JACKKNIFE_GROUPS,), math.nan, dtype=torch.float64)
    with warnings.catch_warnings(action="ignore"):
        for group in range(count):
            rest = kept & (groups != group)
            try:
                without[group] = compute(outputs[rest], targets[rest]) if rest.any() else math.nan
            except (ValueError, ZeroDivisionError):  # The group held all of a class.
                continue
    known = without.isfinite()
    if not known.any():
        known[0], without[0] = True, value
    values = value + (known.sum() - 1) * (without[known].mean() - without)
    return Scores(values, known.double(), torch.arange(JACKKNIFE_GROUPS))


def _arguments(table: LossTable) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs and targets as a metric takes them, and the row of the table that each is from."""
    outputs, targets, loss = table.outputs, table.targets, table.class_loss
    if outputs is None or targets is None:
        raise ValueError("This table holds no outputs to take a metric of.")
    if loss is not None and loss.of_probabilities:
        outputs = outputs.sigmoid()
    if loss is not None and loss.is_binary and torch.equal(targets, targets.round()):
        targets = targets.long()
    rows = torch.arange(len(table)) if table.output_rows is None else table.output_rows
    return outputs, targets, rows


def _computer(metric: Score) -> Callable[[Tensor, Tensor], float]:
    if not isinstance(metric, Metric):
        return lambda outputs, targets: float(metric(outputs, targets))
    own = metric.clone().cpu()
    own.sync_on_compute = False  # Every process scores all the examples.

    def compute(outputs: Tensor, targets: Tensor) -> float:
        own.reset()
        own._to_sync = False
        own.update(outputs, targets)
        return float(own.compute())

    return compute
