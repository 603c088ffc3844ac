"""The table of each example's loss and outputs, which every study reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.swaps import Key

OUTPUT_LIMIT = 2**28
"""A table keeps outputs of at most this many numbers (1 GiB): examples times classes."""
TOKEN_LIMIT = 2**24
"""Unless a metric needs them, outputs for tokens or pixels are sampled past this many numbers."""

MAX_TAGS = 64
"""More classes for a token are a vocabulary, and its labels are text, which is never stored."""

MAX_TARGETS = 512
"""More values for one example are a picture or a signal, which is never stored."""

TEMPERATURES = tuple(2 ** (half / 2) for half in range(7, -5, -1))
"""Where outputs are not kept, losses are taken at these temperatures: 11.3 down to 0.25."""


class Detail(Flag):
    """What a table must hold besides the mean loss. Each costs time or memory."""

    NONE = 0
    OWN_LOSSES = auto()
    """Each example's own loss, if it has one, even where that takes a pass for each example."""
    CLASSES = auto()
    """Predictions and labels where they are few enough, and else a classifier's summary of them."""
    OUTPUTS = auto()
    """Outputs and targets of any task, for a metric."""


@dataclass
class ClassLoss:
    """The arguments of a classifier's cross-entropy, to take it again at another temperature."""

    is_binary: bool = False
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    label_smoothing: float = 0.0
    takes_probabilities: bool = False
    """Whether the binary loss was given probabilities, which the table holds as logits."""
    gives_probabilities: bool = False
    """Whether the model itself ends with a sigmoid or a softmax."""

    def cpu(self) -> ClassLoss:
        """The same, with its weights on the CPU."""
        weight, pos_weight = (w if w is None else w.cpu() for w in (self.weight, self.pos_weight))
        return replace(self, weight=weight, pos_weight=pos_weight)


@dataclass
class LossTable:
    """One row for each scored example. Every tensor is on the CPU.

    Attributes:
        keys: The examples.
        shadows: The number of the block that each is in, and so of the shadow that never saw it.
        units: Related examples share a number.
        losses: NaN for an example that is left out.
        weights: How much the step counts each: its tokens, times its class weight. 0 if left out.
        counts: The same without class weights.
        task: The kind of model.
        batches: Where `losses` holds only the mean of each example's batch: that batch's number.
        outputs: The model's own predictions, if they are kept. It and the next four are as in
            `Predictions`. With one prediction for each example, row i is example i's.
        targets: The examples' own labels.
        counted: Which predictions are neither ignored nor masked. The others' labels are arbitrary.
        rows: The example of each of their rows.
        places: Where each of their rows is one token or pixel: its position in its example.
        class_loss: The other arguments of a classifier's cross-entropy.
        summary: For tokens, and in place of too many outputs: each example's losses at
            `TEMPERATURES`, and last the share of its predictions that are right.
        is_sampled: Whether `outputs` holds only some of each example's tokens or pixels.
        is_skipped: Whether the step returned None for every batch, which says nothing of the model.
    """

    keys: Sequence[Key]
    shadows: Tensor
    units: Tensor
    losses: Tensor
    weights: Tensor
    counts: Tensor
    task: Task = Task.OTHER
    batches: Tensor | None = None
    outputs: Tensor | None = None
    targets: Tensor | None = None
    counted: Tensor | None = None
    rows: Tensor | None = None
    places: Tensor | None = None
    class_loss: ClassLoss | None = None
    summary: Tensor | None = None
    is_sampled: bool = False
    is_skipped: bool = False

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def left_out(self) -> Tensor:
        """Which examples have no loss: NaN, fully masked, or in a batch that the step skipped."""
        return self.weights == 0

    @property
    def mean(self) -> float:
        """The loss of all the examples, weighted as the step weighs them."""
        return self.scores().mean

    @property
    def values(self) -> Tensor:
        """Each example's loss times its class weight, which is how hard it pulls on the model."""
        return self.losses * self.weights / self.counts

    def scores(self) -> Scores:
        """The losses, for means, errors and paired differences."""
        units = self.units if self.batches is None else self.batches
        return Scores(self.losses, self.weights, units)

    def reweighted(self, factors: Tensor) -> LossTable:
        """The same table, in which each example counts `factors` times as much."""
        return replace(self, weights=self.weights * factors, counts=self.counts * factors)

    def predictions(self) -> Predictions | None:
        """The outputs and targets, if they are kept, with those of examples that are left out."""
        outputs, targets, counted, rows = self.outputs, self.targets, self.counted, self.rows
        if outputs is None or targets is None or counted is None or rows is None:
            return None
        loss = self.class_loss or ClassLoss()
        kind = loss.gives_probabilities, loss.takes_probabilities
        return Predictions(
            self.task, outputs, targets, counted, rows, self.units, self.places, *kind
        )

    @classmethod
    def joined(cls, tables: Sequence[LossTable]) -> LossTable:
        """The tables' rows, one table after another. `shadows` says which a row came from."""
        if len(tables) == 1:
            return tables[0]
        sizes = [len(table) for table in tables]
        placed = list(zip(tables, torch.arange(sum(sizes)).split(sizes), strict=True))
        fields: dict[str, Any] = {
            name: torch.cat([getattr(table, name) for table in tables])
            for name in ("units", "losses", "weights", "counts")
        }
        if any(table.batches is not None for table in tables):
            batches = [rows if t.batches is None else rows[0] + t.batches for t, rows in placed]
            fields["batches"] = torch.cat(batches)
        # A table of batches that the step skipped has no predictions, and spoils no other's.
        if all(table.outputs is not None or table.left_out.all() for table in tables):
            kept = [replace(p, rows=rows[p.rows]) for t, rows in placed if (p := t.predictions())]
            fields |= joined_predictions(kept, sum(sizes))
        summaries = [(rows, table.summary) for table, rows in placed if table.summary is not None]
        return cls(
            keys=[key for table in tables for key in table.keys],
            shadows=torch.repeat_interleave(torch.tensor(sizes)),
            task=tables[0].task,
            class_loss=next((table.class_loss for table in tables if table.class_loss), None),
            summary=joined_summaries(summaries, sum(sizes)),
            is_sampled=any(table.is_sampled for table in tables),
            is_skipped=all(table.is_skipped for table in tables),
            **fields,
        )


def joined_predictions(parts: Sequence[Predictions], size: int) -> dict[str, Any]:
    """The fields of a table of `size` examples, from the predictions for some of them each."""
    if not parts:
        return {}
    is_tokens = parts[0].task is Task.TOKENS
    is_ragged = len({(part.outputs.shape[1:], part.places is None) for part in parts}) > 1
    if is_ragged or (is_tokens and any(part.counted.ndim == 1 for part in parts)):
        parts = [part.flattened().cpu() for part in parts]
    columns = {n: torch.cat([getattr(part, n) for part in parts]).cpu() for n in parts[0].columns}
    for name in ("outputs", "targets"):  # NumPy, and so many a metric, has no bfloat16.
        if (column := columns[name]).is_floating_point():
            columns[name] = column.to(torch.promote_types(column.dtype, torch.float32))
    rows = columns["rows"]
    if not is_tokens and "places" not in columns and size > len(rows) == len(rows.unique()):
        # An example of a skipped batch gets a row that does not count.
        return {
            name: column.new_zeros(size, *column.shape[1:]).index_copy_(0, rows, column)
            for name, column in columns.items()
        } | {"rows": torch.arange(size)}
    if (rows.diff() >= 0).all():
        return columns
    order = rows.argsort(stable=True)
    return {name: column[order] for name, column in columns.items()}


def joined_summaries(parts: Sequence[tuple[Tensor, Tensor]], size: int) -> Tensor | None:
    """The `summary` of a table of `size` examples, from pairs of some examples and theirs."""
    if not parts:
        return None
    rows, values = (torch.cat(column) for column in zip(*parts, strict=True))
    values = values.cpu().float()
    return values.new_full((size, values.shape[1]), torch.nan).index_put_((rows,), values)
