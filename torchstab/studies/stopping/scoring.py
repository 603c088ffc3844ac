"""What is measured at a check: on blocks that shadows never saw, or for the crossing rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import nn

from torchstab import tags
from torchstab.answers.estimates import Scores
from torchstab.answers.task import Task
from torchstab.data.samples import Sample
from torchstab.errors import Problems, describe
from torchstab.measures import classes
from torchstab.measures.distances import MaxLossChange
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import Detail, LossTable
from torchstab.studies.heldout import HeldOut
from torchstab.studies.probes import require_losses
from torchstab.studies.run import Run
from torchstab.studies.stopping.best_state import BestState, BlockPredictions
from torchstab.studies.stopping.learning import has_learnt
from torchstab.studies.stopping.model_state import ModelState
from torchstab.studies.stopping.rules import NOISE_ERRORS, Check

SENTINEL_EXAMPLES = 8
"""A fixed model is scored on this many fixed examples, to notice that the objective has changed."""
SAME_OBJECTIVE = 1e-5
DIGITS = 12
"""Scores that agree to this many digits are tied, as two accuracies often are."""
_TRIAL_EXAMPLES = 256


@dataclass(frozen=True)
class Criterion:
    """What a block is judged by. It turns a table into scores, of which lower is better.

    Attributes:
        metric: The user's metric; `"loss"`; or None, for a classifier's loss after its best
            temperature and any other model's loss.
        sign: What turns the judged value into a score: -1 if higher is better.
    """

    PLAIN_LOSS: ClassVar[str] = "held-out loss"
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
        return f"{self.PLAIN_LOSS} after calibration" if is_calibrated else self.PLAIN_LOSS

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

    def widest_margin(self, table: LossTable, lowest: float) -> float:
        """The most by which a score may exceed the `lowest`, and still count as its equal.

        After its best temperature, even a ruined classifier scores no worse than guessing. On a
        small block that can be within noise, so at most half of the gain over guessing is excused.
        """
        is_calibrated = self.metric is None and table.task.is_classifier
        gain = classes.guessing_loss(table) - lowest if is_calibrated else 0.0
        return gain / 2 if gain > 0 else math.inf

    def require_scorable(self, name: str, run: Run) -> None:
        """Raise unless training examples give the loss, or the metric, to judge by."""
        sample = Sample(run.data, run.data.scored, run.data.spread(_TRIAL_EXAMPLES))
        with Problems() as problems:
            if run.meter.problem is not None and not self.is_metric:
                why = run.meter.explain(run.loss_advice)
                problems.refuse(f"{name} needs a loss, and cannot take it: {why}")
            with problems.collected():
                if sample.dataset is not run.data.examples:
                    require_losses("eval_dataset", sample, run)
                if callable(self.metric):
                    _try_metric(run, sample, self.metric)


@dataclass
class CrossingScorer:
    """The largest change of loss on a probe, beside the loss on all the training data."""

    run: Run
    probe: Sample
    floor: float

    def __post_init__(self) -> None:
        self._training = Sample(self.run.data, self.run.data.scored, self.run.data.candidates)

    def score(self, check: Check, shadows: Sequence[nn.Module]) -> None:
        """Give `check` both terms of the paper's bound. Their sum is its score."""
        meter, model = self.run.meter, self.run.model
        own, other = (
            meter.tables(each, self.probe, detail=Detail.OWN_LOSSES)[0]
            for each in (model, *shadows)
        )
        largest, both = MaxLossChange(sync_on_compute=False), ~(own.left_out | other.left_out)
        largest.update(own.values[both], other.values[both])
        # Near its floor, the training loss is too small to estimate from a part of the data.
        (training,) = meter.tables(model, self._training)
        stability, error = float(largest.compute()), training.mean - self.floor
        check.readings |= {tags.OPTIMIZATION_ERROR: error, tags.STABILITY: stability}
        check.score, check.has_learnt = stability + error, True
        check.left_out, check.scored = int(training.left_out.sum()), len(training)


@dataclass
class BlockScorer:
    """Each shadow's score on the block that it never saw, beside the model's loss, which did.

    Attributes:
        best: Holds the lowest check, with which each new one is paired.
        shown: The model's loss is only for display, and is taken on at most this many examples.
        has_margin: Whether a check within noise of the lowest counts as its equal.
        owns_blocks: False for an audit's folds. The audit then holds their predictions, and has
            scored the model on some of them.
    """

    run: Run
    heldout: HeldOut
    criterion: Criterion
    best: BestState
    floor: float
    shown: int
    has_margin: bool
    owns_blocks: bool

    def __post_init__(self) -> None:
        self.heldout.need(self.criterion.detail)
        blocks, data = self.heldout.blocks, self.run.data
        keys, first = [key for block in blocks for key in block.scored], blocks[0].scored
        # The run minimises the risk under its sampler's weights, so the blocks are weighed alike.
        draws = [draw for block in blocks for draw in block.weights or [1.0] * len(block.scored)]
        self._draws = torch.tensor(draws, dtype=torch.float64)
        self._places = _spread(len(keys), self.shown)
        self._shown = Sample(data, data.scored, [keys[place] for place in self._places])
        fixed = [first[place] for place in _spread(len(first), SENTINEL_EXAMPLES)]
        self._sentinel = Sample(data, data.scored, fixed)

    def score(self, check: Check, shadows: Sequence[nn.Module]) -> None:
        """Give `check` its readings, pooled over the blocks."""
        table = self.heldout.of_shadows(shadows, check.batches).reweighted(self._draws)
        self._scores, check.temperature = self.criterion.apply(table)
        check.score = _rounded(self._scores.mean)
        check.left_out, check.scored = int(table.left_out.sum()), len(table)
        check.readings[tags.SCORE] = self.criterion.sign * check.score
        if table.task.is_classifier:
            check.readings[tags.TEMPERATURE] = check.temperature
        if self.criterion.is_metric:
            check.readings[tags.HELDOUT_METRIC] = check.readings[tags.SCORE]
        has_loss, has_score = self.run.meter.problem is None, math.isfinite(check.score)
        if has_loss:
            check.readings |= self._losses(table, check)
        if not check.has_learnt:
            check.has_learnt = not has_loss or (
                has_score and has_learnt(table, self.heldout, shadows)
            )
        if self.best.scores is not None and has_score and not check.is_altered:
            self._pair_with_lowest(check, table, shadows)
        check.readings[tags.SCORE_MARGIN] = check.margin
        if self.owns_blocks:
            self.best.predictions["latest"] = BlockPredictions.of(table, check.temperature)

    def note_lowest(self, shadows: Sequence[nn.Module]) -> None:
        """Hold the check just taken, for later ones to be paired with."""
        self.best.scores, self.best.shadows = self._scores, []
        for shadow in shadows:
            with self.run.finished(shadow) as finished:
                self.best.shadows.append(ModelState.of_learnt(finished, self.run.model))
        self.best.sentinel = self._sentinel_loss(shadows)

    def _losses(self, table: LossTable, check: Check) -> dict[str, float]:
        if len(self._places) == len(table) or not self.owns_blocks:
            trained = self.heldout.of_model(self.run.model, check.batches, in_full=False)
            draws = self._draws[: len(trained)]
        else:
            (trained,) = self.run.meter.tables(self.run.model, self._shown)
            draws = self._draws[self._places]
        loss, training = table.scores().estimate(), trained.reweighted(draws).mean
        return {
            tags.OPTIMIZATION_ERROR: training - self.floor,
            tags.STABILITY: loss.value - training,
            tags.HELDOUT_LOSS: loss.value,
            tags.HELDOUT_ERROR: loss.error,
        }

    def _pair_with_lowest(
        self, check: Check, table: LossTable, shadows: Sequence[nn.Module]
    ) -> None:
        """Compare the two example by example, and both under the present objective."""
        best, sentinel = self.best, self._sentinel_loss(shadows)
        if not np.isclose(sentinel, best.sentinel, rtol=SAME_OBJECTIVE, atol=0, equal_nan=True):
            again = self.heldout.score(shadows, lambda i, copy: best.shadows[i].load_into(copy))
            best.scores = self.criterion.apply(again.reweighted(self._draws))[0]
            best.sentinel, check.objective_changed = sentinel, True
        assert best.scores is not None
        rise = self._scores.minus(best.scores)
        if self.has_margin and math.isfinite(rise.error):
            widest = self.criterion.widest_margin(table, check.score - rise.value)
            tie = NOISE_ERRORS * 10**-DIGITS * (abs(check.score) or 1)
            check.margin = max(min(NOISE_ERRORS * rise.error, widest), tie)
        # With no example in common, the objective has left the old check behind.
        is_paired = math.isfinite(rise.value)
        check.lowest_score = _rounded(check.score - rise.value) if is_paired else math.inf

    def _sentinel_loss(self, shadows: Sequence[nn.Module]) -> float:
        meter, load = self.run.meter, self.best.shadows[0].load_into
        if meter.problem is not None:
            return math.nan
        return meter.tables(shadows[0], self._sentinel, adjust=load)[0].mean


def _try_metric(run: Run, sample: Sample, metric: Score) -> None:
    try:
        metric_scores(run.meter.tables(run.model, sample, detail=Detail.OUTPUTS)[0], metric)
    except Exception as error:
        raise ValueError(
            f"metric= cannot be computed ({describe(error)}). It must give one number from "
            f"the model's predictions and the examples' targets."
        ) from error


def _rounded(score: float) -> float:
    return float(f"{score:.{DIGITS}g}")


def _spread(size: int, count: int) -> list[int]:
    places: list[int] = np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()
    return places
