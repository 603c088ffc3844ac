"""Collecting a pass's outputs and targets, or what stands for them where they are too many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchstab.measures.classes import are_correct, counted_means, losses_at_temperatures
from torchstab.measures.loss_capture import BINARY, LossCall
from torchstab.measures.method import LossMethod, Outputs
from torchstab.measures.table import (
    OUTPUT_LIMIT,
    TEMPERATURES,
    ClassLoss,
    Detail,
    Task,
    flatten_outputs,
)

_ON_DEVICE = 2**24
"""Outputs move to the CPU, which waits for the device, once there are this many numbers."""
_CHUNK_ON_CPU, _CHUNK = 2**18, 2**25


class OutputCollector:
    """Gathers the columns of a `LossTable` that come from outputs.

    Args:
        method: How the loss is taken.
        detail: What is wanted.
        size: The examples of this pass.
        among: The examples of the whole table, which share `OUTPUT_LIMIT`.
    """

    def __init__(self, method: LossMethod, detail: Detail, size: int, among: int) -> None:
        self._method, self._detail, self._size, self._among = method, detail, size, among
        self._class_loss: ClassLoss | None = None
        self._kept: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._summaries: dict[int, tuple[Sequence[int], Tensor]] = {}
        self._on_device: list[list[Tensor]] = []
        self._numbers = self._moved = 0

    def add_call(
        self, batch: int, places: Sequence[int], call: LossCall, size: int, is_split: bool
    ) -> None:
        """Take outputs and targets from a batch's main call. See `add`."""
        task = self._method.task
        outputs, targets = call.arguments["input"].detach(), call.arguments["target"].detach()
        if self._method.outputs is Outputs.REVERSED_ARGUMENTS:
            outputs, targets = targets, outputs
        counted = call.counted
        if counted.ndim == 0:  # A squeezed batch of one.
            outputs, targets, counted = outputs[None], targets[None], counted[None]
        if not task.is_classifier:
            self.add(batch, places, [outputs, targets], size, is_split)
            return
        loss = self._class_loss = self._class_loss or _class_loss(call)
        if loss.of_probabilities:
            outputs = outputs.float().logit(1e-7)
        fits = task is not Task.TOKENS and outputs.shape[1:].numel() * self._among <= OUTPUT_LIMIT
        if Detail.CLASSES in self._detail and not fits:
            summary = _summary(
                outputs, targets, counted, _class_loss(call), size if is_split else 1
            )
            self._summaries[batch] = places, summary.expand(size, -1)[: len(places)]
        if fits or Detail.OUTPUTS in self._detail:
            self.add(batch, places, [outputs, targets, counted], size, is_split)

    def add(
        self, batch: int, places: Sequence[int], columns: list[Tensor], size: int, is_split: bool
    ) -> None:
        """Keep a batch's outputs and targets.

        Args:
            batch: Its number.
            places: Its examples.
            columns: Outputs and targets, and for a classifier which of them count.
            size: Its length, with any examples that only fill it up after `places`.
            is_split: Whether the rows come in an equal run for each example.
        """
        columns = [column[: -(-len(column) * len(places) // size)] for column in columns]
        groups = len(places) if is_split else 1
        rows = torch.from_numpy(np.array(places[:groups], np.int64)).repeat_interleave(
            len(columns[0]) // groups
        )
        if self._method.task is Task.TOKENS and columns[2].ndim == 1:
            rows, columns = rows[columns[2].cpu()], [column[columns[2]] for column in columns]
        self._kept[batch] = rows, columns
        self._on_device.append(columns)
        self._numbers += columns[0].numel()
        if self._numbers * self._among > OUTPUT_LIMIT * self._size:
            raise ValueError(
                f"A metric needs the outputs of all {self._among:,} scored examples at once, and "
                f"they are more than {OUTPUT_LIMIT:,} numbers. Score fewer examples, or judge by "
                f"the loss."
            )
        if self._numbers - self._moved > _ON_DEVICE:
            self._move()

    def discard(self, batch: int) -> None:
        """Forget a batch, whose examples will come again one by one."""
        self._summaries.pop(batch, None)
        if batch in self._kept:
            self._numbers -= self._kept.pop(batch)[1][0].numel()

    def columns(self) -> dict[str, Any]:
        """The fields of the table."""
        fields: dict[str, Any] = {}
        if (loss := self._class_loss) is not None:
            weights = {name: w.cpu() for name, w in vars(loss).items() if isinstance(w, Tensor)}
            fields["class_loss"] = replace(loss, **weights)  # type: ignore[arg-type]
        if self._summaries:
            places, parts = zip(*self._summaries.values(), strict=True)
            summary = torch.full((self._size, len(TEMPERATURES) + 1), torch.nan)
            summary[[place for run in places for place in run]] = torch.cat(parts).cpu().float()
            fields |= {"tempered": summary[:, :-1], "correct": summary[:, -1]}
        return fields | (self._kept_columns() if self._kept else {})

    def _kept_columns(self) -> dict[str, Tensor]:
        batches = list(self._kept.values())
        if len({columns[0].shape[1:] for _, columns in batches}) > 1:
            batches = [flatten_outputs(*batch) for batch in batches]
        if self._moved:
            batches = [(rows, [column.cpu() for column in columns]) for rows, columns in batches]
        rows = torch.cat([rows for rows, _ in batches])
        columns = [torch.cat(part).cpu() for part in zip(*(c for _, c in batches), strict=True)]
        if columns[0].is_floating_point():
            columns[0] = columns[0].to(torch.promote_types(columns[0].dtype, torch.float32))
        names = ("outputs", "targets", "counted")
        if self._method.task is Task.TOKENS or rows.bincount().max() > 1:
            order = rows.argsort(stable=True)
            named = zip(("output_rows", *names), (rows, *columns), strict=False)
            return {name: column[order] for name, column in named}
        return {
            name: column.new_zeros(self._size, *column.shape[1:]).index_copy_(0, rows, column)
            for name, column in zip(names, columns, strict=False)
        }

    def _move(self) -> None:
        for columns in self._on_device:
            columns[:] = [column.cpu() for column in columns]
        self._on_device, self._moved = [], self._numbers


def _class_loss(call: LossCall) -> ClassLoss:
    arguments, is_binary = call.arguments, call.function in BINARY

    def by_class(name: str) -> Tensor | None:
        weight: Tensor | None = arguments.get(name)
        if weight is None:
            return None
        # Binary losses also take a weight for each example, which belongs to one batch.
        is_shared = weight.numel() == 1 or (weight.ndim == 1 < call.terms.ndim) or not is_binary
        return weight.detach().float() if is_shared else None

    return ClassLoss(
        is_binary,
        by_class("weight"),
        by_class("pos_weight"),
        float(arguments.get("label_smoothing", 0.0)),
        int(arguments.get("ignore_index", -100)),
        call.function is F.binary_cross_entropy,
    )


def _summary(
    outputs: Tensor, targets: Tensor, counted: Tensor, loss: ClassLoss, groups: int
) -> Tensor:
    """For each group of predictions: its loss at each of `TEMPERATURES`, and its accuracy."""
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
