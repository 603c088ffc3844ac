"""What is measured at a check: on blocks that shadows never saw, or for the crossing rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import nn

from torchstab import tags
from torchstab.answers.estimates import Scores
from torchstab.answers.task import Task
from torchstab.data.samples import Sample
from torchstab.measures import classes
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import Detail, LossTable
from torchstab.studies.heldout import HeldOut
from torchstab.studies.run import Run
from torchstab.studies.stopping.best_state import BestState, BlockPredictions
from torchstab.studies.stopping.judging import Check
from torchstab.studies.stopping.learning import has_learnt
from torchstab.studies.stopping.model_state import ModelState
from torchstab.studies.stopping.rules import NOISE_ERRORS

SENTINEL_EXAMPLES = 8
"""A fixed model is scored on this many fixed examples, to notice that the objective has changed."""
SAME_OBJECTIVE = 1e-5
DIGITS = 12
"""Scores that agree to this many digits are tied, as two accuracies often are."""
PLAIN_LOSS = "held-out loss"


class Criterion:
    """What a block is judged by. It turns a table into scores, of which lower is better.

    Without a metric that is the loss: for a classifier, after its best temperature, unless the
    metric is given as `"loss"`. The arguments are those of `Stopping`.

    Attributes:
        metric: The user's metric, if any.
        sign: What turns the judged value into a score: -1 if higher is better.
    """

    def __init__(self, metric: Score | Literal["loss"] | None, mode: str | None = None) -> None:
        if not (metric is None or callable(metric) or metric == "loss"):
            raise (ValueError if isinstance(metric, str) else TypeError)(
                f'metric must be a torchmetrics Metric, a function or "loss"; got {metric!r}.'
            )
        if mode not in (None, "min", "max") or (mode == "max" and not callable(metric)):
            raise ValueError(f'mode must be "min", or "max" with a metric=; got {mode!r}.')
        is_rising = mode == "max" if mode else getattr(metric, "higher_is_better", None)
        if is_rising is None and callable(metric):
            raise ValueError('This metric= does not say what is better. Pass mode="min" or "max".')
        self.metric = metric if callable(metric) else None
        self.sign = -1 if is_rising else 1
        self._is_default = metric is None

    def is_calibrated(self, task: Task) -> bool:
        """Whether it is the loss after the best temperature."""
        return self._is_default and task.is_classifier

    def name(self, task: Task) -> str:
        """The judged value, as a noun."""
        if self.metric is not None:
            return "held-out metric"
        return f"{PLAIN_LOSS} after calibration" if self.is_calibrated(task) else PLAIN_LOSS

    def apply(self, table: LossTable) -> tuple[Scores, float]:
        """The table's scores, and its best temperature."""
        temperature = classes.best_temperature(table) if table.task.is_classifier else 1.0
        if self.metric is not None:
            scores = metric_scores(table, self.metric)
        elif self.is_calibrated(table.task):
            scores = classes.tempered(table, temperature)
        else:
            scores = table.scores()
        return replace(scores, values=self.sign * scores.values), temperature

    def widest_margin(self, table: LossTable, lowest: float) -> float:
        """The most by which a score may exceed the `lowest`, and still count as its equal.

        After its best temperature, even a ruined classifier scores no worse than guessing. On a
        small block that can be within noise, so at most half of the gain over guessing is excused.
        """
        gain = classes.guessing_loss(table) - lowest if self.is_calibrated(table.task) else 0.0
        return gain / 2 if gain > 0 else math.inf


class CrossingScorer:
    """The largest change of loss on a probe, beside the loss on all the training data."""

    def __init__(self, run: Run, probe: Sample, floor: float) -> None:
        self.run, self.probe, self.floor = run, probe, floor
        self._training = Sample(run.data, run.data.scored, run.data.candidates)

    def score(self, check: Check, shadows: Sequence[nn.Module]) -> None:
        """Give `check` both terms of the paper's bound. Their sum is its score."""
        meter, model = self.run.meter, self.run.model
        own, other = (
            meter.tables(each, self.probe, detail=Detail.OWN_LOSSES)[0]
            for each in (model, *shadows)
        )
        changes = (own.values - other.values)[~(own.left_out | other.left_out)]
        # Near its floor, the training loss is too small to estimate from a part of the data.
        (training,) = meter.tables(model, self._training)
        stability, error = float(changes.abs().max()), training.mean - self.floor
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
        outputs = Detail.NONE if self.criterion.metric is None else Detail.OUTPUTS
        self.heldout.detail |= Detail.CLASSES | outputs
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
        if self.criterion.metric is not None:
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


def _rounded(score: float) -> float:
    return float(f"{score:.{DIGITS}g}")


def _spread(size: int, count: int) -> list[int]:
    places: list[int] = np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()
    return places
