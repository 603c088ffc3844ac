"""What the monitor's swaps have done to the losses of single examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchstab.dashboard.report import LossChanges
from torchstab.data.samples import Sample
from torchstab.measures.table import Detail
from torchstab.shadows.shadow import Shadow
from torchstab.studies.probes import DEFAULT_PROBE_SIZE
from torchstab.studies.run import Run
from torchstab.swaps import DataChange

MOST_AFFECTED = 6


@dataclass(frozen=True)
class LossComparison:
    """One check's result. `probe_loss` is the model's mean."""

    changes: LossChanges
    probe_loss: float

    @property
    def largest(self) -> float:
        """The largest change on the probe, over all shadows."""
        return self.changes.affected[0][1]


class SwapLosses:
    """Compares the model with its shadows, on the probe and on the examples that are taken out."""

    def __init__(self, run: Run, probe: Sample, swaps: Sequence[DataChange]) -> None:
        taken = [key for swap in swaps for key in swap.indices[:DEFAULT_PROBE_SIZE]]
        self._places = {key: place for place, key in enumerate(dict.fromkeys(taken))}
        self._samples = (probe, Sample(run.data, run.data.examples, list(self._places)))
        self._run = run

    def compare(self, shadows: Sequence[Shadow]) -> LossComparison:
        """Score the model and `shadows`. The one with no swap, if any, gives the floor."""
        probe_loss, probe, taken = self._losses(self._run.model)
        changes, largest = LossChanges(), torch.zeros_like(probe)
        for shadow in shadows:
            _, own_probe, own_taken = self._losses(shadow.model)
            moved = own_probe - probe
            # An example that the step leaves out has no loss to change.
            sizes = moved.abs().where(~(probe.isnan() & own_probe.isnan()), 0)
            sizes = sizes.nan_to_num(math.inf, math.inf)
            if shadow.swap is None:
                changes.floor = float(sizes.max())
                continue
            largest = torch.maximum(largest, sizes)
            keys = shadow.swap.indices[:DEFAULT_PROBE_SIZE]
            rise = (own_taken - taken)[[self._places[key] for key in keys]].nanmean()
            changes.swapped.append((keys[0], float(rise), _chance_change(moved, len(keys))))
        values, order = largest.topk(min(MOST_AFFECTED, len(largest)))
        probe_keys = [self._samples[0].keys[place] for place in order.tolist()]
        changes.affected = list(zip(probe_keys, values.tolist(), strict=True))
        return LossComparison(changes, probe_loss)

    def _losses(self, model: nn.Module) -> tuple[float, Tensor, Tensor]:
        probe, taken = self._run.meter.tables(model, *self._samples, detail=Detail.OWN_LOSSES)
        return probe.mean, probe.values, taken.values


def _chance_change(moved: Tensor, count: int) -> float:
    """How far the mean loss of `count` examples may move with no swap of their own.

    One example stands out if it moves more than any untouched one. A mean of several varies less
    about the shift that all examples share.
    """
    shift = float(moved.nanmean()) if count > 1 else 0.0
    return abs(shift) + float((moved - shift).abs().nan_to_num(0).max()) / math.sqrt(count)
