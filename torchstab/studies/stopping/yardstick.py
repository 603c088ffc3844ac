"""What a block's table is judged by: its loss, its loss after calibration, or a metric."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Self

from torchstab.answers.estimates import Scores
from torchstab.measures import classes
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import Detail, LossTable, Task


@dataclass(frozen=True)
class Yardstick:
    """Turns a table into scores for which lower is better.

    Attributes:
        metric: The user's metric; `"loss"`; or None, for a classifier's loss after its best
            temperature and any other model's loss.
        sign: What turns the judged value into a score: -1 if higher is better.
    """

    metric: Score | Literal["loss"] | None = None
    sign: int = 1

    @classmethod
    def of(cls, metric: Score | Literal["loss"] | None, mode: str | None) -> Self:
        """From `Stopping`'s arguments."""
        if not (metric is None or callable(metric) or metric == "loss"):
            raise (ValueError if isinstance(metric, str) else TypeError)(
                f'metric must be a torchmetrics Metric, a function or "loss"; got {metric!r}.'
            )
        if mode not in (None, "min", "max") or (mode == "max" and not callable(metric)):
            raise ValueError(f'mode must be "min", or "max" with a metric=; got {mode!r}.')
        is_rising = mode == "max"
        if mode is None and callable(metric):
            if (says := getattr(metric, "higher_is_better", None)) is None:
                raise ValueError(
                    'This metric= does not say what is better. Pass mode="min" or "max".'
                )
            is_rising = says
        return cls(metric, -1 if is_rising else 1)

    @property
    def is_metric(self) -> bool:
        """Whether it is the user's metric."""
        return callable(self.metric)

    @property
    def detail(self) -> Detail:
        """What a table must hold."""
        return Detail.CLASSES | Detail.OUTPUTS if self.is_metric else Detail.CLASSES

    def name(self, task: Task) -> str:
        """The judged value, as a noun."""
        if self.is_metric:
            return "held-out metric"
        is_calibrated = self.metric is None and task.is_classifier
        return "held-out loss after calibration" if is_calibrated else "held-out loss"

    def apply(self, table: LossTable) -> tuple[Scores, float]:
        """The table's scores, and its best temperature."""
        temperature = classes.best_temperature(table) if table.task.is_classifier else 1.0
        if callable(self.metric):
            scores = metric_scores(table, self.metric)
        elif self.metric is None and table.task.is_classifier:
            scores = classes.tempered(table, temperature)
        else:
            scores = table.scores()
        return replace(scores, values=self.sign * scores.values), temperature
