"""What the folds say of one set of weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchstab.answers.estimates import Estimate, Scores
from torchstab.measures import classes
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import LossTable, Task
from torchstab.studies.audit import intervals

WHOLE_EXAMPLE_CLASSES = (Task.MULTI_CLASS, Task.BINARY, Task.MULTI_LABEL)


@dataclass(frozen=True)
class Snapshot:
    """One check, with a row for each example, in the dataset's order.

    Attributes:
        heldout: The shadows' scores by name: "loss", and "accuracy" or "metric" if there is one.
        trained: The model's.
        has_own_losses: False where only the losses of whole batches are known.
        probabilities: The shadows', if they are kept.
        labels: With them, each example's class or its row of 0s and 1s; -1 where it is ignored.
    """

    step: int
    task: Task
    fold_of: Tensor
    heldout: Mapping[str, Scores]
    trained: Mapping[str, Scores]
    has_own_losses: bool = True
    probabilities: Tensor | None = None
    labels: Tensor | None = None

    @classmethod
    def of(
        cls, step: int, heldout: LossTable, trained: LossTable, order: Tensor, metric: Score | None
    ) -> Snapshot:
        """From the shadows' table and the model's. `order` sorts their rows."""
        # Else the shadows would vouch for a model that has gone NaN.
        both = ~(heldout.left_out | trained.left_out)
        scores = [_scores(table, both, order, metric) for table in (heldout, trained)]
        own = heldout.batches is None and trained.batches is None
        found = cls(step, heldout.task, heldout.shadows[order], scores[0], scores[1], own)
        if heldout.task not in WHOLE_EXAMPLE_CLASSES or heldout.outputs is None:
            return found
        labels = classes.labels(heldout)
        assert heldout.counted is not None
        labels = labels.where(heldout.counted.reshape(labels.shape), -1)
        labels = labels.to(torch.int8) if heldout.task is Task.MULTI_LABEL else labels
        probabilities = classes.probabilities(heldout).float()
        return replace(found, probabilities=probabilities[order], labels=labels[order])

    @property
    def folds(self) -> int:
        """How many there are."""
        return int(self.fold_of.max()) + 1

    def scores(self, name: str) -> Scores:
        """The scores whose mean is the estimate of that name."""
        if name != "gap":
            return self.heldout[name]
        loss = self.heldout["loss"]
        return replace(loss, values=loss.values - self.trained["loss"].values)

    def estimates(self) -> dict[str, Estimate]:
        """The estimates, by name."""
        makers = {
            "loss": (intervals.of_loss, "loss"),
            "gap": (intervals.of_gap, "loss"),
            "accuracy": (intervals.of_share, "accuracy"),
            "metric": (intervals.of_model, "metric"),
        }
        return {
            name: make(self.heldout[source], self.trained[source], self.folds)
            for name, (make, source) in makers.items()
            if source in self.heldout
        }

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        return vars(self) | {
            "task": self.task.value,
            "heldout": {name: scores.state_dict() for name, scores in self.heldout.items()},
            "trained": {name: scores.state_dict() for name, scores in self.trained.items()},
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Snapshot:
        """The snapshot that gave `state`, whose tensors must be on the CPU."""
        sides = {
            side: {name: Scores.from_state_dict(scores) for name, scores in state[side].items()}
            for side in ("heldout", "trained")
        }
        fields: dict[str, Any] = {**state, **sides, "task": Task(state["task"])}
        return cls(**fields)


def _scores(
    table: LossTable, counted: Tensor, order: Tensor, metric: Score | None
) -> dict[str, Scores]:
    each = {"loss": table.scores()}
    if table.task.is_classifier:
        each["accuracy"] = classes.accuracy(table)
    scores = {
        name: Scores(found.values[order], (found.weights * counted)[order], found.units[order])
        for name, found in each.items()
    }
    if metric is not None:
        scores["metric"] = metric_scores(table.reweighted(counted), metric)
    return scores
