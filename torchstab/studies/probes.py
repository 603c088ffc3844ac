"""The probe: examples on which a model's losses are compared with those of one-point shadows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchstab.dashboard.report import LossChanges
from torchstab.data.samples import Sample
from torchstab.measures.table import Detail
from torchstab.shadows.shadow import Shadow
from torchstab.studies.run import Run
from torchstab.studies.trials import require_losses
from torchstab.swaps import DataChange, Key

DEFAULT_PROBE_SIZE = 128
MOST_AFFECTED = 6


def touched_keys(swaps: Sequence[DataChange]) -> list[Key]:
    """The training examples that `swaps` take out, and those that they put in."""
    replacements = [key for swap in swaps if swap.source is None for key in swap.replacements]
    return [key for swap in swaps for key in swap.indices] + replacements


def choose_probe(run: Run, probe: Any, swaps: Sequence[DataChange], seed: int) -> Sample:
    """The user's `probe`, or else training examples that no swap touches."""
    if probe is not None:
        sample = Sample(run.data, probe, range(len(probe)))
        require_losses("probe", sample, run)
        return sample
    keys, touched = run.data.candidates, set(touched_keys(swaps))
    size = min(len(keys), DEFAULT_PROBE_SIZE + len(touched))
    drawn = np.random.default_rng([seed, 1]).choice(len(keys), size, replace=False)
    untouched = [keys[i] for i in drawn if keys[i] not in touched][:DEFAULT_PROBE_SIZE]
    if not untouched:
        raise ValueError(
            "The swaps touch every training example, which leaves the default probe empty. "
            "Pass probe=, or use fewer swaps."
        )
    return Sample(run.data, run.data.examples, untouched)


class SwapLosses:
    """Compares the model with its shadows, on the probe and on the examples that are taken out."""

    def __init__(self, run: Run, probe: Sample, swaps: Sequence[DataChange]) -> None:
        taken = [key for swap in swaps for key in swap.indices[:DEFAULT_PROBE_SIZE]]
        self._places = {key: place for place, key in enumerate(dict.fromkeys(taken))}
        self._samples = (probe, Sample(run.data, run.data.examples, list(self._places)))
        self._run = run

    def compare(self, shadows: Sequence[Shadow]) -> tuple[LossChanges, float]:
        """The changes, and the model's mean loss. A shadow with no swap gives the floor."""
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
        return changes, probe_loss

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
