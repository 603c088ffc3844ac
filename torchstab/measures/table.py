"""The table of each example's loss and outputs, which every study reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor

from torchstab.answers.estimates import Scores
from torchstab.answers.predictions import places_in_runs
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
_GOLDEN_RATIO = (1 + 5**0.5) / 2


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
    of_probabilities: bool = False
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
        outputs: The model's own predictions, laid out as torch's losses take them. A classifier's
            are logits or log-probabilities.
        targets: The examples' own labels, likewise.
        counted: Which predictions are neither ignored nor masked. The others' labels are arbitrary.
        class_loss: The other arguments of a classifier's cross-entropy.
        output_rows: Unless `outputs` has one row for each example: the example of each row.
        output_places: Once `flattened`: the position of each row within its example.
        tempered: For tokens, and in place of too many outputs: the losses at `TEMPERATURES`.
        correct: And the share of each example's predictions that are right.
        is_sampled: Whether `outputs` holds only some of each example's tokens or pixels.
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
    class_loss: ClassLoss | None = None
    output_rows: Tensor | None = None
    output_places: Tensor | None = None
    tempered: Tensor | None = None
    correct: Tensor | None = None
    is_sampled: bool = False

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

    def flattened(self) -> LossTable:
        """The same table with one row of outputs for each token or pixel that counts."""
        if self.outputs is None or self.output_places is not None:
            return self
        rows = torch.arange(len(self)) if self.output_rows is None else self.output_rows
        columns = {name: getattr(self, name) for name in ("outputs", "targets", "counted")}
        flat: dict[str, Any] = flatten_outputs(columns | {"output_rows": rows})
        return replace(self, **flat)

    @classmethod
    def joined(cls, tables: Sequence[LossTable]) -> LossTable:
        """The tables' rows, one table after another. `shadows` says which a row came from."""
        kept = [table for table in tables if table.outputs is not None]
        if len({(t.outputs.shape[1:], t.output_places is None) for t in kept}) > 1:  # type: ignore[union-attr]
            tables = [table.flattened() for table in tables]
        sizes = torch.tensor([len(table) for table in tables])
        starts = (sizes.cumsum(0) - sizes).tolist()

        def column(name: str) -> Any:
            parts = [getattr(table, name) for table in tables]
            if name in ("batches", "output_rows") and any(part is not None for part in parts):
                parts = [
                    start + (torch.arange(len(table)) if part is None else part)
                    for table, part, start in zip(tables, parts, starts, strict=True)
                ]
            if any(part is None for part in parts):
                return None
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        names = vars(tables[0]).keys() - {"keys", "shadows", "task", "class_loss", "is_sampled"}
        return cls(
            keys=[key for table in tables for key in table.keys],
            shadows=torch.repeat_interleave(sizes),
            task=tables[0].task,
            class_loss=tables[0].class_loss,
            is_sampled=any(table.is_sampled for table in tables),
            **{name: column(name) for name in names},
        )


def flatten_outputs(columns: Mapping[str, Tensor], share: float = 1.0) -> dict[str, Tensor]:
    """A table's columns of outputs on the CPU, with a row for each prediction that counts.

    With a `share` below 1, only that share of each example's positions is taken, evenly spread.
    """
    if "output_places" in columns:
        return dict(columns)
    counted = columns["counted"].cpu()
    rows = columns["output_rows"].repeat_interleave(counted.shape[1:].numel())
    places = places_in_runs(rows)
    taken = counted.flatten() & (places.double() * _GOLDEN_RATIO % 1 < share)
    flat = {"output_rows": rows[taken], "output_places": places[taken]}
    for name in ("outputs", "targets", "counted"):
        column = columns[name]
        has_classes = column.ndim > counted.ndim
        column = column.movedim(1, -1).flatten(0, -2) if has_classes else column.flatten()
        flat[name] = column[taken].cpu()
    return flat
