"""What each stopping rule measures at a check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from torchstab.data.blocks import Block
from torchstab.data.samples import Sample
from torchstab.measures.distances import MaxLossChange, MeanWithError
from torchstab.measures.losses import Losses, LossMeter

Score = Metric | Callable[[Tensor, Tensor], Any]

OPTIMIZATION_ERROR = "early_stopping/optimization_error"
STABILITY = "early_stopping/stability"
DISTANCE = "early_stopping/parameter_distance"
HELDOUT_LOSS = "early_stopping/heldout_loss"
HELDOUT_ERROR = "early_stopping/heldout_loss_stderr"
HELDOUT_METRIC = "early_stopping/heldout_metric"


class CrossingCriterion:
    """The largest change of loss on a probe, beside the loss on all the training data."""

    def __init__(self, meter: LossMeter, probe: Sample, training: Sample, floor: float) -> None:
        self._meter = meter
        self._probe = probe
        self._training = training
        self._floor = floor

    def measure(self, main: nn.Module, shadows: Sequence[nn.Module]) -> dict[str, float]:
        """Take one check's readings."""
        largest = MaxLossChange(sync_on_compute=False)
        largest.update(*(self._meter.measure(m, self._probe)[0].values for m in (main, *shadows)))
        # Near its floor, the training loss is too small to estimate from a part of the data.
        (training,) = self._meter.measure(main, self._training, each=False)
        return {
            OPTIMIZATION_ERROR: training.mean - self._floor,
            STABILITY: float(largest.compute()),
        }


class BlockCriterion:
    """Each shadow's loss on the block that it never saw, beside the main model's, which did."""

    def __init__(
        self,
        meter: LossMeter,
        blocks: Sequence[Block],
        samples: Sequence[Sample],
        floor: float,
        metric: Score | None,
    ) -> None:
        self._meter = meter
        self._units = [torch.tensor(block.units) for block in blocks]
        self._samples = samples
        self._floor = floor
        self._metric = metric

    def measure(self, main: nn.Module, shadows: Sequence[nn.Module]) -> dict[str, float]:
        """Take one check's readings, pooled over the blocks."""
        pairs = list(zip(shadows, self._samples, strict=True))
        if self._meter.problem is not None:
            outputs = [batch for pair in pairs for batch in self._meter.outputs(*pair)]
            return {HELDOUT_METRIC: self._score(outputs)}
        scored = self._metric is not None
        heldout = [self._meter.measure(*pair, each=False, outputs=scored)[0] for pair in pairs]
        loss, error = self._pool(heldout)
        training, _ = self._pool(self._meter.measure(main, *self._samples, each=False))
        readings = {
            OPTIMIZATION_ERROR: training - self._floor,
            STABILITY: loss - training,
            HELDOUT_LOSS: loss,
            HELDOUT_ERROR: error,
        }
        if scored and all(losses.values.isfinite().all() for losses in heldout):
            readings[HELDOUT_METRIC] = self._score([b for own in heldout for b in own.outputs])
        return readings

    def _pool(self, blocks: Sequence[Losses]) -> tuple[float, float]:
        pooled = MeanWithError(sync_on_compute=False)
        for losses, units in zip(blocks, self._units, strict=True):
            units = (units if losses.batches is None else losses.batches).unique(
                return_inverse=True
            )[1]
            pooled.update(units.bincount(losses.values), units.bincount(losses.weights))
        mean, error = pooled.compute()
        return float(mean), float(error)

    def _score(self, outputs: Sequence[tuple[Tensor, Tensor]]) -> float:
        assert self._metric is not None
        if not isinstance(self._metric, Metric):
            predictions, targets = (torch.cat(part) for part in zip(*outputs, strict=True))
            return float(self._metric(predictions, targets))
        metric = self._metric.clone().cpu()
        metric.reset()
        metric.sync_on_compute = metric._to_sync = False  # Every process scores the whole block.
        for batch in outputs:
            metric.update(*batch)
        return float(metric.compute())
