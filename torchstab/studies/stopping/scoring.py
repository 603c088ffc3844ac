"""What is measured at a check: on blocks that shadows never saw, or for the crossing rule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import nn

from torchstab import tags
from torchstab.answers.estimates import Scores
from torchstab.data.samples import Sample
from torchstab.measures.distances import MaxLossChange
from torchstab.measures.table import Detail, LossTable
from torchstab.studies.heldout import HeldOut
from torchstab.studies.run import Progress, Run
from torchstab.studies.stopping.calibrating import BlockPredictions
from torchstab.studies.stopping.judging import Check
from torchstab.studies.stopping.learning import has_learnt
from torchstab.studies.stopping.rules import NOISE_ERRORS, Evidence
from torchstab.studies.stopping.snapshot import Snapshot
from torchstab.studies.stopping.yardstick import Yardstick

SENTINEL_EXAMPLES = 8
"""A fixed model is scored on this many fixed examples, to notice that the objective has changed."""
SAME_OBJECTIVE = 1e-5
DIGITS = 12
"""Scores that agree to this many digits are tied, as two accuracies often are."""


@dataclass
class Lowest:
    """The check with the lowest score, in enough detail to score it again.

    Attributes:
        shadows: What each shadow had learnt by then.
        sentinel: The loss of the first of them on a few fixed examples.
    """

    scores: Scores
    shadows: list[Snapshot]
    sentinel: float = math.nan

    def load(self, number: int, model: nn.Module) -> None:
        """Take a throw-away copy of a shadow back to that check, under the present settings."""
        self.shadows[number].load_into(model)

    def state_dict(self, model: nn.Module | None) -> dict[str, Any]:
        """Plain values and tensors, less the frozen weights that `model` has too."""
        shadows = [snapshot.state_dict(model) for snapshot in self.shadows]
        return {"scores": self.scores.state_dict(), "shadows": shadows, "sentinel": self.sentinel}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """The check that gave `state`."""
        shadows = [Snapshot.from_state_dict(shadow) for shadow in state["shadows"]]
        return cls(Scores.from_state_dict(state["scores"]), shadows, state["sentinel"])


class Scorer(Protocol):
    """Takes the readings that a rule judges."""

    predictions: BlockPredictions | None
    """Those of the check just taken, if it scored a block."""

    def check(
        self, shadows: Sequence[nn.Module], progress: Progress, lowest: Lowest | None, learnt: bool
    ) -> Check:
        """Score the shadows, against the `lowest` check so far. `learnt` is what is known."""

    def as_lowest(self, shadows: Sequence[nn.Module]) -> Lowest | None:
        """The check just taken, for later ones to be compared with."""


class CrossingScorer:
    """The largest change of loss on a probe, beside the loss on all the training data."""

    def __init__(self, run: Run, probe: Sample, training: Sample, floor: float) -> None:
        self._run = run
        self._probe = probe
        self._training = training
        self.predictions: BlockPredictions | None = None
        self._floor = floor

    def check(
        self, shadows: Sequence[nn.Module], progress: Progress, lowest: Lowest | None, learnt: bool
    ) -> Check:
        """Take both terms of the paper's bound. Their sum is the score."""
        meter, model = self._run.meter, self._run.model
        own, other = (
            meter.tables(each, self._probe, detail=Detail.OWN_LOSSES)[0]
            for each in (model, *shadows)
        )
        largest, both = MaxLossChange(sync_on_compute=False), ~(own.left_out | other.left_out)
        largest.update(own.values[both], other.values[both])
        # Near its floor, the training loss is too small to estimate from a part of the data.
        (training,) = meter.tables(model, self._training)
        stability, error = float(largest.compute()), training.mean - self._floor
        return Check(
            {tags.OPTIMIZATION_ERROR: error, tags.STABILITY: stability},
            Evidence(stability + error, stability=stability, optimization_error=error),
            left_out=int(training.left_out.sum()),
            scored=len(training),
        )

    def as_lowest(self, shadows: Sequence[nn.Module]) -> None:
        """This rule compares no check with another."""


class BlockScorer:
    """Each shadow's score on the block that it never saw, beside the model's loss, which did.

    Args:
        shown: The model's loss is only for display, and is taken on at most this many examples.
        has_margin: Whether a check within noise of the lowest counts as its equal.
    """

    def __init__(
        self,
        run: Run,
        heldout: HeldOut,
        yardstick: Yardstick,
        floor: float,
        shown: int | None,
        has_margin: bool,
    ) -> None:
        self._run = run
        self._heldout = heldout
        self._yardstick = yardstick
        self._floor = floor
        self._errors = NOISE_ERRORS if has_margin else 0.0
        self._scores: Scores | None = None
        self.predictions: BlockPredictions | None = None
        heldout.need(yardstick.detail)
        blocks, dataset = heldout.blocks, heldout.samples[0].dataset
        keys = [key for block in blocks for key in block.scored]
        # The run minimises the risk under its sampler's weights, so the blocks are weighed alike.
        draws = [draw for block in blocks for draw in block.weights or [1.0] * len(block.scored)]
        self._draws = torch.tensor(draws, dtype=torch.float64)
        self._places = _spread(len(keys), shown or len(keys))
        self._shown = Sample(run.data, dataset, [keys[place] for place in self._places])
        first = blocks[0].scored
        fixed = [first[place] for place in _spread(len(first), SENTINEL_EXAMPLES)]
        self._sentinel = Sample(run.data, dataset, fixed)

    def check(
        self, shadows: Sequence[nn.Module], progress: Progress, lowest: Lowest | None, learnt: bool
    ) -> Check:
        """Take one check's readings, pooled over the blocks."""
        table = self._heldout.of_shadows(shadows, progress.batches).reweighted(self._draws)
        self._scores, temperature = self._yardstick.apply(table)
        self.predictions = BlockPredictions.of(table, temperature)
        score, sign = _rounded(self._scores.mean), self._yardstick.sign
        check = Check({tags.SCORE: sign * score}, Evidence(score), temperature)
        check.left_out, check.scored = int(table.left_out.sum()), len(table)
        if table.task.is_classifier:
            check.readings[tags.TEMPERATURE] = temperature
        if self._yardstick.is_metric:
            check.readings[tags.HELDOUT_METRIC] = sign * score
        if self._run.meter.problem is None:
            check.readings |= self._losses(table, progress)
            if self._errors and not self._yardstick.is_metric:
                check.evidence = Evidence(score, stability=check.readings[tags.STABILITY])
            check.has_learnt = learnt or (
                math.isfinite(score) and has_learnt(table, self._heldout, shadows)
            )
        if lowest is not None and math.isfinite(score):
            check.objective_changed = self._bring_up_to_date(lowest, shadows)
            rise = self._scores.minus(lowest.scores)
            noise = max(rise.error, 10**-DIGITS * (abs(score) or 1))
            margin = self._errors * noise if math.isfinite(rise.error) else 0.0
            # With no example in common, the objective has left the old check behind.
            before = _rounded(score - rise.value) if math.isfinite(rise.value) else math.inf
            check.evidence = replace(check.evidence, lowest=before, margin=margin)
        check.readings[tags.SCORE_MARGIN] = check.evidence.margin
        return check

    def as_lowest(self, shadows: Sequence[nn.Module]) -> Lowest:
        """The check just taken, with the shadows as they are."""
        assert self._scores is not None
        lowest = Lowest(self._scores, [])
        for shadow in shadows:
            with self._run.finished(shadow) as finished:
                lowest.shadows.append(Snapshot.of_learnt(finished, self._run.model))
        lowest.sentinel = self._sentinel_loss(lowest, shadows)
        return lowest

    def _losses(self, table: LossTable, progress: Progress) -> dict[str, float]:
        if len(self._places) == len(table):
            trained = self._heldout.of_model(self._run.model, progress.batches)
        else:
            (trained,) = self._run.meter.tables(self._run.model, self._shown)
        loss, training = (
            table.scores().estimate(),
            trained.reweighted(self._draws[self._places]).mean,
        )
        return {
            tags.OPTIMIZATION_ERROR: training - self._floor,
            tags.STABILITY: loss.value - training,
            tags.HELDOUT_LOSS: loss.value,
            tags.HELDOUT_ERROR: loss.error,
        }

    def _bring_up_to_date(self, lowest: Lowest, shadows: Sequence[nn.Module]) -> bool:
        """If the objective has changed, score `lowest` under the present one and return True."""
        now = self._sentinel_loss(lowest, shadows)
        if np.isclose(now, lowest.sentinel, rtol=SAME_OBJECTIVE, atol=0, equal_nan=True):
            return False
        table = self._heldout.score(shadows, lowest.load).reweighted(self._draws)
        lowest.scores, lowest.sentinel = self._yardstick.apply(table)[0], now
        return True

    def _sentinel_loss(self, lowest: Lowest, shadows: Sequence[nn.Module]) -> float:
        meter = self._run.meter
        if meter.problem is not None:
            return math.nan
        return meter.tables(shadows[0], self._sentinel, adjust=lowest.shadows[0].load_into)[0].mean


def _rounded(score: float) -> float:
    return float(f"{score:.{DIGITS}g}")


def _spread(size: int, count: int) -> list[int]:
    places: list[int] = np.linspace(0, size - 1, min(size, count)).round().astype(int).tolist()
    return places
