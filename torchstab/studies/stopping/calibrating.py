"""Keeping what a stopping rule's blocks predicted, to calibrate the weights that the user gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torchstab.answers.calibration import Calibration
from torchstab.answers.predictions import Predictions
from torchstab.answers.task import Task
from torchstab.measures.metrics import predictions_in, storable
from torchstab.measures.table import LossTable


@dataclass(frozen=True)
class BlockPredictions:
    """What the shadows of one check said of the examples that they never saw.

    Attributes:
        predictions: None if they are too many to keep.
        temperature: A classifier's, which then stands for them.
    """

    task: Task
    predictions: Predictions | None
    temperature: float | None

    @classmethod
    def of(cls, table: LossTable, temperature: float) -> Self:
        """From a check's table and its best temperature."""
        own = temperature if table.task.is_classifier else None
        return cls(table.task, storable(predictions_in(table)), own)

    def calibration(self, bias: bool = True) -> Calibration | None:
        """The calibration of that check's weights, if their task has one."""
        return Calibration.of(self.task, self.predictions, self.temperature, bias)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for a checkpoint."""
        predictions = self.predictions and self.predictions.state_dict()
        return vars(self) | {"task": self.task.value, "predictions": predictions}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """What gave `state`."""
        predictions = state["predictions"] and Predictions.from_state_dict(state["predictions"])
        return cls(Task(state["task"]), predictions, state["temperature"])
