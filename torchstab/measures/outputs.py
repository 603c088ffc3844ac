"""Collecting a pass's predictions into a table's columns, or a summary where they are too many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.measures.classes import are_correct, counted_means, losses_at_temperatures
from torchstab.measures.loss_capture import LossCall
from torchstab.measures.readout import BatchPredictions, Readout, Scale
from torchstab.measures.table import (
    MAX_TAGS,
    MAX_TARGETS,
    OUTPUT_LIMIT,
    TOKEN_LIMIT,
    ClassLoss,
    Detail,
    joined_predictions,
    joined_summaries,
)

_ON_DEVICE = 2**24
"""Outputs move to the CPU, which waits for the device, once there are this many numbers."""
_CHUNK_ON_CPU, _CHUNK = 2**18, 2**25
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class OutputCollector:
    """Gathers the columns of a `LossTable` that come from predictions.

    Args:
        readout: How the predictions are read.
        detail: What is wanted.
        size: The examples of this pass.
        among: The examples of the whole table, which share the limits of size.
    """

    def __init__(self, readout: Readout, detail: Detail, size: int, among: int) -> None:
        self._readout, self._task = readout, readout.task
        self._for_metric, self._size, self._among = Detail.OUTPUTS in detail, size, max(among, size)
        self._units = torch.arange(size)
        self._class_loss: ClassLoss | None = None
        self._kept: dict[int, Predictions] = {}
        self._summaries: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers = self._moved = 0
        self._is_sampled = False

    def add(
        self,
        batch: int,
        rows: Sequence[int],
        read: BatchPredictions,
        size: int,
        call: LossCall | None,
    ) -> None:
        """Take a batch's predictions, which come in an equal run for each example if they can.

        Args:
            batch: Its number.
            rows: Its examples.
            read: The predictions.
            size: Its length, with any examples that only fill it up after `rows`.
            call: Its main call of a loss function.
        """
        read = BatchPredictions(*(part[: -(-len(part) * len(rows) // size)] for part in read))
        groups = len(rows) if len(read.outputs) % len(rows) == 0 else 1
        width, share = read.outputs.shape[1:].numel(), 1.0
        fits = width * self._among <= OUTPUT_LIMIT
        if self._task.is_classifier:
            loss = self._class_loss = self._class_loss or _class_loss(self._readout, call)
            if self._task is Task.TOKENS or not fits:
                summary = _summary(read, loss, groups).expand(len(rows), -1)
                self._summaries[batch] = torch.tensor(rows), summary
            if self._task is Task.TOKENS:
                fits = loss.is_binary or read.outputs.shape[1] <= MAX_TAGS
                share = TOKEN_LIMIT * len(rows) / max(self._among * read.outputs.numel(), 1)
        elif self._task is Task.REGRESSION:
            fits &= width <= MAX_TARGETS
        if fits or self._for_metric:
            owners = torch.tensor(rows[:groups]).repeat_interleave(len(read.outputs) // groups)
            kept = Predictions(self._task, *read, owners, self._units)
            if share < 1 and not self._for_metric:
                kept, self._is_sampled = _sampled(kept, share), True
            self._kept[batch] = kept
            self._count(kept.outputs.numel())

    def discard(self, batch: int) -> None:
        """Forget a batch, whose examples will come again one by one."""
        self._summaries.pop(batch, None)
        if batch in self._kept:
            self._numbers -= self._kept.pop(batch).outputs.numel()

    def columns(self) -> dict[str, Any]:
        """The fields of the table."""
        kept = [batch.cpu() if self._moved else batch for batch in self._kept.values()]
        return joined_predictions(kept, self._size) | {
            "class_loss": self._class_loss and self._class_loss.cpu(),
            "summary": joined_summaries(list(self._summaries.values()), self._size),
            "is_sampled": self._is_sampled,
        }

    def _count(self, numbers: int) -> None:
        self._numbers += numbers
        if self._numbers * self._among > OUTPUT_LIMIT * self._size:
            raise ValueError(
                f"A metric needs the outputs of all {self._among:,} scored examples at once, and "
                f"they are more than {OUTPUT_LIMIT:,} numbers. Score fewer examples, or judge by "
                f"the loss."
            )
        if self._numbers - self._moved > _ON_DEVICE:
            self._kept = {number: batch.cpu() for number, batch in self._kept.items()}
            self._moved = self._numbers


def _sampled(predictions: Predictions, share: float) -> Predictions:
    """That `share` of each example's tokens or pixels, evenly spread, on the CPU."""
    whole = predictions.unrolled()
    assert whole.places is not None
    return whole.take(whole.counted & (whole.places.double() * _GOLDEN_RATIO % 1 < share)).cpu()


def _class_loss(readout: Readout, call: LossCall | None) -> ClassLoss:
    is_binary = readout.prediction.class_axis is None
    gives = readout.prediction.scale is Scale.PROBABILITY
    if call is None or call.is_binary != is_binary or not call.is_classifying:
        takes = is_binary and gives
        return ClassLoss(is_binary, takes_probabilities=takes, gives_probabilities=gives)

    def by_class(name: str) -> Tensor | None:
        weight: Tensor | None = call.arguments.get(name)
        if weight is None:
            return None
        # Binary losses also take a weight for each example, which belongs to one batch.
        is_shared = weight.numel() == 1 or (weight.ndim == 1 < call.terms.ndim) or not is_binary
        return weight.detach().float() if is_shared else None

    return ClassLoss(
        is_binary,
        by_class("weight"),
        by_class("pos_weight"),
        float(call.arguments.get("label_smoothing", 0.0)),
        takes_probabilities=call.function is F.binary_cross_entropy,
        gives_probabilities=gives,
    )


def _summary(read: BatchPredictions, loss: ClassLoss, groups: int) -> Tensor:
    """For each group of predictions: its loss at each of `TEMPERATURES`, and its accuracy."""
    outputs, targets, counted = read
    rows = max((_CHUNK_ON_CPU if outputs.is_cpu else _CHUNK) // outputs.shape[1:].numel(), 1)
    chunks = [
        torch.stack(
            [
                *losses_at_temperatures(logits.float(), labels, loss),
                are_correct(logits, labels, loss),
            ]
        )
        for logits, labels in zip(outputs.split(rows), targets.split(rows), strict=True)
    ]
    return torch.stack([counted_means(row, counted, groups) for row in torch.cat(chunks, 1)], 1)
