"""A model's outputs for examples whose targets are known: what every answer is worked out from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchstab.answers.task import Task


@dataclass(frozen=True)
class Predictions:
    """Outputs and targets on the CPU, shaped as torch's loss functions take them.

    Attributes:
        outputs: A classifier's logits, with any classes on axis 1, or a regression's values.
        targets: Classes, shares of classes, or values.
        counted: False for each prediction that is ignored or masked.
        rows: For each row of these, the number of its example.
        units: For each example, a number that related examples share.
        places: Where each row is one token or pixel: its position in its example.
        of_probabilities: Whether the model gives probabilities, which `outputs` holds as logits.
        loss_takes_probabilities: Whether its binary loss is given probabilities, as metrics are.
    """

    task: Task
    outputs: Tensor
    targets: Tensor
    counted: Tensor
    rows: Tensor
    units: Tensor
    places: Tensor | None = None
    of_probabilities: bool = False
    loss_takes_probabilities: bool = False

    @classmethod
    def of(
        cls, task: Task, outputs: Tensor, targets: Tensor, units: Tensor | None = None
    ) -> Predictions:
        """With a row for each example. A classifier's negative targets are ignored."""
        rows = torch.arange(len(outputs))
        counted = targets >= 0 if task.is_classifier else targets.isfinite()
        return cls(task, outputs, targets, counted, rows, rows if units is None else units)

    @property
    def is_sigmoid(self) -> bool:
        """Whether each of a classifier's logits answers a yes-or-no question of its own."""
        return self.counted.shape == self.outputs.shape

    @property
    def classes(self) -> int:
        """How many answers each of a classifier's predictions chooses from."""
        return 2 if self.is_sigmoid else self.outputs.shape[1]

    @property
    def labels(self) -> Tensor:
        """Each prediction's right class (the likeliest, for a soft label), or -1 if not counted."""
        found = self.targets
        if self.is_sigmoid:
            found = found > 0.5
        elif found.shape == self.outputs.shape:
            found = found.argmax(1)
        return found.long().where(self.counted, -1)

    @property
    def predicted(self) -> Tensor:
        """The class that each prediction chooses, or -1 where its logits are NaN."""
        if self.is_sigmoid:
            return (self.outputs > 0).long().where(~self.outputs.isnan(), -1)
        best = self.outputs.max(1)
        return best.indices.where(~best.values.isnan(), -1)

    @property
    def row_units(self) -> Tensor:
        """The unit of each row."""
        return self.units[self.rows]

    @property
    def columns(self) -> dict[str, Any]:
        """The tensors that have an entry for each row, by the names of their fields."""
        names = "outputs", "targets", "counted", "rows", "places"
        return {name: column for name in names if (column := getattr(self, name)) is not None}

    def flat(self) -> Predictions:
        """A token model's predictions `flattened`, and any other model's as they are."""
        return self.flattened() if self.task is Task.TOKENS else self

    def flattened(self) -> Predictions:
        """With a row for each token, pixel or value that counts."""
        whole = self.unrolled()
        counted = whole.counted.cpu()
        return self if whole is self and counted.all() else whole.take(counted)

    def unrolled(self) -> Predictions:
        """With a row for each token, pixel or value, whether it counts or not."""
        if self.places is not None:
            return self
        counted = self.counted.flatten().cpu()
        rows = self.rows.repeat_interleave(self.counted.shape[1:].numel())
        outputs, targets = (
            each.movedim(1, -1).flatten(0, -2) if each.ndim > self.counted.ndim else each.flatten()
            for each in (self.outputs, self.targets)
        )
        whole = replace(self, outputs=outputs, targets=targets, counted=counted, rows=rows)
        return replace(whole, places=places_in_runs(rows))

    def questions(self) -> tuple[Tensor, Tensor]:
        """A classifier's logits as rows x questions x classes, and its labels as rows x questions.

        A multi-label model answers a question of two classes for each label. Any other answers one
        question in each row of `flat`.
        """
        flat = self.flat()
        logits = two_classes(flat.outputs) if flat.is_sigmoid else flat.outputs
        labels = flat.labels.unsqueeze(-1).flatten(1)
        return logits.reshape(*labels.shape, self.classes), labels

    def probabilities(self) -> Tensor:
        """For each row of `flat`: each class's probability, or each label's if it has several."""
        if self.task is Task.MULTI_LABEL:
            return self.outputs.sigmoid().flatten(1)
        return self.questions()[0][:, 0].softmax(1)

    def by_example(self) -> Tensor:
        """The outputs as the model gives them. A sequence's are padded with NaN."""
        is_sequence = self.task is Task.TOKENS and self.counted.ndim < 3
        is_ragged = is_sequence or len(self.rows) != len(self.units)
        own = self.flat() if is_ragged else self
        outputs = own.outputs
        if self.of_probabilities:
            outputs = outputs.sigmoid() if self.is_sigmoid else outputs.softmax(1)
        return own.padded(outputs, math.nan) if is_ragged else outputs

    def padded(self, values: Tensor, fill: float) -> Tensor:
        """Examples x positions, from `values` that have a row for each token."""
        places = places_in_runs(self.rows) if self.places is None else self.places
        shape = len(self.units), int(places.max()) + 1 if len(places) else 0, *values.shape[1:]
        return values.new_full(shape, fill).index_put_((self.rows, places), values)

    def take(self, chosen: Tensor | slice) -> Predictions:
        """The predictions in the `chosen` rows."""
        return replace(self, **{name: column[chosen] for name, column in self.columns.items()})

    def cpu(self) -> Predictions:
        """The same predictions, moved from the device that they were made or loaded on."""
        columns = {name: column.cpu() for name, column in self.columns.items()}
        return replace(self, **columns, units=self.units.cpu())

    def in_order(self, order: Tensor) -> Predictions:
        """With the examples numbered anew, so that example `order[i]` becomes example i."""
        renumbered = replace(self, rows=order.argsort()[self.rows], units=self.units[order])
        return renumbered.take(renumbered.rows.argsort(stable=True))

    def thinned(self, numbers: int) -> Predictions:
        """A fixed random sample of the rows, whose outputs are at most so many numbers."""
        if self.outputs.numel() <= numbers:
            return self
        return self.take(fixed_sample(len(self.rows), numbers // self.outputs[0].numel()))

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return vars(self) | {"task": self.task.value}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Predictions:
        """The predictions that gave `state`."""
        return cls(**{**state, "task": Task(state["task"])}).cpu()


def class_name(number: int, names: Sequence[str] | None) -> str:
    """A class's name if it has one, or else its number."""
    return names[number] if names is not None and number < len(names) else str(number)


def of_label(values: Tensor, labels: Tensor) -> Tensor:
    """From a value for each class, on the last axis, that of each label. NaN for a negative one."""
    return values.gather(-1, labels.clamp(min=0)[..., None])[..., 0].where(labels >= 0, math.nan)


def two_classes(logits: Tensor) -> Tensor:
    """Add a last axis whose softmax gives the chances of no and yes, as a sigmoid would."""
    return torch.stack([-logits, logits], -1).clamp(max=0)


def fixed_sample(count: int, size: int) -> Tensor:
    """At most `size` of the numbers below `count`, in order, and the same every time."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(count, generator=generator)[: max(size, 1)].sort().values


def places_in_runs(rows: Tensor) -> Tensor:
    """Each value's position in its run of equal values."""
    sizes: Tensor = rows.unique_consecutive(return_counts=True)[1]
    return torch.arange(len(rows)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
