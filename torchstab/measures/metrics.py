"""Handing a table's outputs to `torchstab.answers`, for a metric or a calibration."""

from __future__ import annotations

from dataclasses import replace

from torchstab.answers.estimates import Scores
from torchstab.answers.metrics import jackknife
from torchstab.answers.predictions import Predictions
from torchstab.answers.signatures import Score
from torchstab.answers.task import Task
from torchstab.measures.table import MAX_TAGS, MAX_TARGETS, OUTPUT_LIMIT, TOKEN_LIMIT, LossTable

KEPT_PREDICTIONS = (
    f"They are kept for classifiers, only up to {OUTPUT_LIMIT:,} examples times classes; for "
    f"tokens or pixels of up to {MAX_TAGS} classes; and for up to {MAX_TARGETS} target values. "
    f"Where the summary says that none were found, pass predict=."
)


def predictions_in(table: LossTable) -> Predictions | None:
    """The table's outputs and targets, if it has kept them. Examples with no loss do not count."""
    if (found := table.predictions()) is None:
        return None
    left_out = table.left_out[found.rows].view(-1, *[1] * (found.counted.ndim - 1))
    return replace(found, counted=found.counted & ~left_out)


def storable(predictions: Predictions | None) -> Predictions | None:
    """What a checkpoint may hold of them. Checkpoints get shared, so targets must be mere labels.

    A choice among many tokens is a text, and many values for one example are a picture or a signal.
    """
    if predictions is None or predictions.task is Task.OTHER:
        return None
    if predictions.task is Task.REGRESSION:
        is_narrow = predictions.targets.numel() <= MAX_TARGETS * len(predictions.units)
        return predictions if is_narrow else None
    if predictions.task is Task.TOKENS and predictions.classes > MAX_TAGS:
        return None
    if predictions.task is Task.TOKENS and predictions.outputs.numel() > TOKEN_LIMIT:
        return predictions.flat().thinned(TOKEN_LIMIT)
    return predictions


def metric_scores(table: LossTable, metric: Score) -> Scores:
    """Scores whose mean is a metric of one number, and whose spread gives its standard error."""
    if (predictions := predictions_in(table)) is not None:
        return jackknife(metric, predictions)
    if not table.left_out.all():
        raise ValueError("This table holds no outputs to take a metric of.")
    return table.scores()  # The step skipped every batch, so there is no figure.
