"""The monitor: how far shadows have moved from the main model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, Literal

import torch
from torch.utils.data import Dataset

from torchstab import tags
from torchstab.bounds.live import LiveBound
from torchstab.dashboard.report import Example, Report, picture_in
from torchstab.data.samples import Sample
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import describe, require_count, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.distances import Divergence, MaxLossChange, divergence, late_growth
from torchstab.measures.layers import LayerGroups
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.shadow import Shadow
from torchstab.studies.probes import (
    DEFAULT_PROBE_SIZE,
    choose_probe,
    require_examples,
)
from torchstab.studies.run import Progress, Run
from torchstab.studies.study import Readings, Study
from torchstab.swaps import Key, Swap, draw_swaps

SHOWN_EXAMPLES = 6


class Monitor(Study):
    """Trains one shadow for each swap, and reads how far each is from the main model.

    Args:
        swaps: How many one-point swaps to draw, or the swaps themselves.
        replacements: A Dataset of fresh examples for drawn swaps. By default, training examples.
        probe: A Dataset of held-out examples to compare losses on. By default, up to 128
            training examples that no swap touches.
        chaos_floor: Train one more shadow, on the same data, from a start that differs by
            rounding error. A distance near its distance says nothing about the example.
        every_n_steps: Check every so many optimizer steps, and not at the end of each epoch.
        seed: Fixes the drawn swaps and the default probe.
        example_key: For an IterableDataset: returns the int or str that identifies an example.
        lipschitz: The loss's Lipschitz constant, or `"estimate"`. Adds the theory's bound.
        smoothness: The Lipschitz constant of the loss's gradient, for the bound.
        convex: Whether the loss is convex in the parameters. By default it is examined.
        show_data: False keeps examples' pictures, text and names out of dashboard and report.

    Attributes:
        most_affected: The probe examples whose loss changed most at the last check, as
            `(index, change)`. The index is into `probe`, or else into the training set.
    """

    prefixes = (tags.MONITOR, tags.LAYERS)
    most_affected: list[tuple[Key, float]]

    def __init__(
        self,
        swaps: int | Swap | Sequence[Swap] = 1,
        *,
        replacements: Dataset[Any] | None = None,
        probe: Dataset[Any] | None = None,
        chaos_floor: bool = False,
        every_n_steps: int | None = None,
        seed: int = 0,
        example_key: ExampleKey | None = None,
        lipschitz: float | Literal["estimate"] | None = None,
        smoothness: float | None = None,
        convex: bool | None = None,
        show_data: bool = True,
    ) -> None:
        super().__init__(every_n_steps, seed, example_key, show_data)
        require_examples("probe", probe)
        require_examples("replacements", replacements)
        self.replacements = replacements
        self.probe = probe
        if isinstance(swaps, Swap | Sequence):
            given = [swaps] if isinstance(swaps, Swap) else list(swaps)
            if not given or not all(isinstance(swap, Swap) for swap in given):
                raise ValueError(f"swaps must be a count, a Swap or a list of them; got {swaps!r}.")
            if replacements is not None:
                raise ValueError(
                    "replacements= serves drawn swaps. For your own, use Swap(..., source=)."
                )
            self.group = ShadowGroup(map(Shadow, given))
        else:
            swaps = require_count("swaps", swaps, 1)
        if lipschitz is None and (smoothness is not None or convex is not None):
            raise ValueError('smoothness= and convex= need lipschitz=: a number, or "estimate".')
        self._count = swaps if isinstance(swaps, int) else 0
        self.chaos_floor = chaos_floor
        self._new_bound = (
            None if lipschitz is None else partial(LiveBound, lipschitz, smoothness, convex)
        )
        self._samples: list[Sample] = []  # The probe, and the examples that are taken out.
        self._pictures: list[Example] = []
        self._loss_note: str | None = None
        self._set_progress({})

    @property
    def wants_noise_floor(self) -> bool:
        """The chaos floor holds the kernels' noise too."""
        return not self.chaos_floor

    def named_keys(self) -> list[Key]:
        """The training examples that the user's swaps name."""
        own = [] if self._count else self.swaps
        replacements = [key for swap in own if swap.source is None for key in swap.replacements]
        return [key for swap in own for key in swap.indices] + replacements

    def plan(self, data: TrainingData) -> list[Shadow]:
        """Draw the swaps, unless they were given."""
        swaps = self.swaps
        if self._count:
            swaps = draw_swaps(
                self._count, data.candidates, replacements=self.replacements, seed=self.seed
            )
        return [Shadow(swap) for swap in swaps] + [Shadow(None)] * self.chaos_floor

    def begin(self, run: Run, start: Progress) -> None:
        """Prepare the probe and the bound, and say if there will be no loss readings."""
        super().begin(run, start)
        self._layers = LayerGroups(name for name, _ in run.model.named_parameters())
        self._loss_note = None
        if run.meter.problem is None:
            taken = [key for swap in self.swaps for key in swap.indices[:DEFAULT_PROBE_SIZE]]
            taken_out = Sample(run.data, run.data.examples, list(dict.fromkeys(taken)))
            self._samples = [choose_probe(run, self.probe, self.swaps, self.seed), taken_out]
        else:
            self._give_up_losses(f"{run.meter.problem.rstrip('.')}. {run.loss_advice}")
        if self._bound is not None:
            self._begin_bound(self._bound, run)

    def before_update(self) -> None:
        """Let the bound follow the learning rates."""
        if self._bound is not None and self._run is not None:
            self._bound.step(self._run.optimization.optimizers[0])

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """Distances at every logged step; layers and losses too at a check."""
        if not (is_check or progress.is_logged):
            return {}
        apart = self._divergences(progress)
        swapped = {shadow: found for shadow, found in apart.items() if shadow.swap is not None}
        readings: Readings = {}
        for shadow in apart.keys() - swapped.keys():
            readings[tags.CHAOS_FLOOR] = apart[shadow].distance
        if not swapped:
            return readings
        readings |= self._spread("parameter_distance", [d.distance for d in swapped.values()])
        readings |= self._spread("normalized_distance", [d.normalized for d in swapped.values()])
        if len(self.swaps) > 1:
            readings["stability/swaps_met"] = len(swapped)
        if self._bound is not None:
            readings |= self._bound.readings()
        if is_check:
            layers = [found.by_layer(self._layers) for found in swapped.values()]
            for name in layers[0]:
                readings[f"stability_layers/{name}"] = fmean(own[name] for own in layers)
            tag = "stability/parameter_distance"
            slope = late_growth([*self.history.get(tag, ()), (progress.step, readings[tag])])
            if math.isfinite(slope):
                readings["stability/growth_exponent"] = slope
            try:
                readings |= self._loss_readings(list(swapped))
            except Exception as error:  # A reading is not worth the user's run.
                self._give_up_losses(f"at step {progress.step} it failed with {describe(error)}.")
        return readings

    def finish(self, in_step: bool) -> None:
        """Keep the examples that the dashboard shows, and let go of the data."""
        self._pictures = self._examples() if in_step else []
        self._samples = []
        super().finish(in_step)

    def _divergences(self, progress: Progress) -> dict[Shadow, Divergence]:
        assert self._run is not None
        main = self._run.model
        apart = {}
        for shadow in self.group:
            if shadow.is_readable:
                found = divergence(main, shadow.model)
                if math.isfinite(found.distance):
                    apart[shadow] = found
                elif is_finite(main):
                    shadow.fail(f"went NaN or infinite by step {progress.step}.")
                else:
                    shadow.fail(
                        f"cannot be compared: the main model is NaN at step {progress.step}."
                    )
        return apart

    def _loss_readings(self, shadows: list[Shadow]) -> Readings:
        if self._run is None or not self._samples:
            return {}
        meter = self._run.meter
        probe, taken_out = self._samples
        main_probe, main_taken = meter.measure(self._run.model, probe, taken_out)
        place = {key: i for i, key in enumerate(taken_out.keys)}
        largest = MaxLossChange(sync_on_compute=False)
        changes = torch.zeros_like(main_probe.values)
        swapped_example = []
        for shadow in shadows:
            assert shadow.swap is not None
            own_probe, own_taken = meter.measure(shadow.model, probe, taken_out)
            largest.update(main_probe.values, own_probe.values)
            changes = torch.maximum(changes, (own_probe.values - main_probe.values).abs())
            places = [place[key] for key in shadow.swap.indices[:DEFAULT_PROBE_SIZE]]
            swapped_example.append(float((own_taken.values - main_taken.values)[places].mean()))
        values, order = changes.topk(min(SHOWN_EXAMPLES, len(probe)))
        self.most_affected = [
            (probe.keys[i], change)
            for i, change in zip(order.tolist(), values.tolist(), strict=True)
        ]
        return self._spread("swapped_example", swapped_example) | {
            "stability/max_loss_change": float(largest.compute()),
            "stability/probe_loss": main_probe.mean,
        }

    def _spread(self, name: str, values: list[float]) -> Readings:
        tag = f"stability/{name}"
        if len(self.swaps) == 1:
            return {tag: values[0]}
        return {tag: fmean(values), f"{tag}_min": min(values), f"{tag}_max": max(values)}

    def _give_up_losses(self, cause: str) -> None:
        self._samples = []
        self._loss_note = f"There are no loss readings. The loss cannot be taken: {cause}"
        warn(f"{self.name} logs distances only. {self._loss_note}")

    def _begin_bound(self, bound: LiveBound, run: Run) -> None:
        keys = run.data.candidates
        sample = Sample(run.data, run.data.examples, run.data.spread(64))
        losses = partial(run.meter.differentiable, run.model, sample)
        summed = "the training loss is a sum over the batch" if run.meter.sums else None
        with run.original.surroundings.streams.preserved(seed=0):
            bound.begin(
                run.model,
                run.optimization.optimizers,
                examples=len(keys),
                batch_size=min(
                    run.data.batch_size * run.optimization.batches_per_update, len(keys)
                ),
                example_losses=losses if run.meter.problem is None else None,
                swapped=max(len(swap.indices) for swap in self.swaps),
                obstacle=summed or run.optimization.bound_obstacle or run.data.sampling_obstacle,
            )

    def _examples(self) -> list[Example]:
        if not self._samples:
            return self._pictures
        probe, taken_out = self._samples
        examples = [
            Example("swapped out", key, None, picture_in(taken_out.example(place)))
            for place, key in enumerate(taken_out.keys[:SHOWN_EXAMPLES])
        ]
        return examples + [
            Example("most affected", key, change, picture_in(probe.example(probe.keys.index(key))))
            for key, change in self.most_affected
        ]

    def _progress(self) -> dict[str, Any]:
        bound = None if self._bound is None else self._bound.state_dict()
        return {"most_affected": self.most_affected, "bound": bound}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self.most_affected = progress.get("most_affected", [])
        self._bound = None if self._new_bound is None else self._new_bound()
        if self._bound is not None and progress.get("bound") is not None:
            self._bound.load_state_dict(progress["bound"])

    def contribute(self, report: Report) -> None:
        report.examples = self._examples()
        report.notes += [self._loss_note] if self._loss_note else []
        report.notes += [self._bound.note] if self._bound and self.history else []
