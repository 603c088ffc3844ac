"""Collecting a pass's predictions into a table's columns, or a summary where they are too many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.task import Task
from torchstab.measures.classes import are_correct, counted_means, losses_at_temperatures
from torchstab.measures.loss_capture import LossCall
from torchstab.measures.readout import BatchPredictions, Readout, Scale
from torchstab.measures.table import (
    MAX_TAGS,
    MAX_TARGETS,
    OUTPUT_LIMIT,
    TEMPERATURES,
    TOKEN_LIMIT,
    ClassLoss,
    Detail,
    flatten_outputs,
)

_ON_DEVICE = 2**24
"""Outputs move to the CPU, which waits for the device, once there are this many numbers."""
_CHUNK_ON_CPU, _CHUNK = 2**18, 2**25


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
        self._for_metric, self._size, self._among = Detail.OUTPUTS in detail, size, among
        self._class_loss: ClassLoss | None = None
        self._kept: dict[int, dict[str, Tensor]] = {}
        self._summaries: dict[int, tuple[Sequence[int], Tensor]] = {}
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
                self._summaries[batch] = rows, _summary(read, loss, groups).expand(len(rows), -1)
            if self._task is Task.TOKENS:
                fits = loss.is_binary or read.outputs.shape[1] <= MAX_TAGS
                share = TOKEN_LIMIT * len(rows) / max(self._among * read.outputs.numel(), 1)
        elif self._task is Task.REGRESSION:
            fits &= width <= MAX_TARGETS
        if fits or self._for_metric:
            owners = torch.tensor(rows[:groups]).repeat_interleave(len(read.outputs) // groups)
            columns = {"output_rows": owners, **read._asdict()}
            if share < 1 and not self._for_metric:
                columns, self._is_sampled = flatten_outputs(columns, share), True
            self._kept[batch] = columns
            self._count(columns["outputs"].numel())

    def discard(self, batch: int) -> None:
        """Forget a batch, whose examples will come again one by one."""
        self._summaries.pop(batch, None)
        if batch in self._kept:
            self._numbers -= self._kept.pop(batch)["outputs"].numel()

    def columns(self) -> dict[str, Any]:
        """The fields of the table."""
        fields: dict[str, Any] = {"class_loss": self._class_loss and self._class_loss.cpu()}
        if self._summaries:
            rows, parts = zip(*self._summaries.values(), strict=True)
            summary = torch.full((self._size, len(TEMPERATURES) + 1), torch.nan)
            summary[[row for run in rows for row in run]] = torch.cat(parts).cpu().float()
            fields |= {"tempered": summary[:, :-1], "correct": summary[:, -1]}
            fields["is_sampled"] = self._is_sampled
        return fields | (self._joined(list(self._kept.values())) if self._kept else {})

    def _count(self, numbers: int) -> None:
        self._numbers += numbers
        if self._numbers * self._among > OUTPUT_LIMIT * self._size:
            raise ValueError(
                f"A metric needs the outputs of all {self._among:,} scored examples at once, and "
                f"they are more than {OUTPUT_LIMIT:,} numbers. Score fewer examples, or judge by "
                f"the loss."
            )
        if self._numbers - self._moved > _ON_DEVICE:
            self._kept = {number: _on_cpu(batch) for number, batch in self._kept.items()}
            self._moved = self._numbers

    def _joined(self, batches: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        batches = list(map(_on_cpu, batches)) if self._moved else batches
        is_ragged = len({batch["outputs"].shape[1:] for batch in batches}) > 1
        is_flat = self._task is Task.TOKENS and any(each["counted"].ndim == 1 for each in batches)
        if is_ragged or is_flat:
            batches = list(map(flatten_outputs, batches))
        columns = {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}
        for name in ("outputs", "targets"):  # NumPy, and so many a metric, has no bfloat16.
            if (column := columns[name]).is_floating_point():
                columns[name] = column.to(torch.promote_types(column.dtype, torch.float32))
        rows = columns["output_rows"]
        if is_ragged or self._task is Task.TOKENS or len(rows.unique()) < len(rows):
            order = rows.argsort(stable=True)
            return {name: column[order] for name, column in columns.items()}
        del columns["output_rows"]
        return {
            name: column.new_zeros(self._size, *column.shape[1:]).index_copy_(0, rows, column)
            for name, column in columns.items()
        }


def _on_cpu(columns: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: column.cpu() for name, column in columns.items()}


def _class_loss(readout: Readout, call: LossCall | None) -> ClassLoss:
    is_binary = readout.prediction.class_axis is None
    given = readout.prediction.scale is Scale.PROBABILITY
    if call is None or call.is_binary != is_binary or not call.is_classifying:
        return ClassLoss(is_binary, of_probabilities=is_binary and given, gives_probabilities=given)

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
        of_probabilities=call.function is F.binary_cross_entropy,
        gives_probabilities=given,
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
