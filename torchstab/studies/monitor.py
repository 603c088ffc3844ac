"""The monitor: how far shadows have moved from the model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean
from typing import Any, Literal

from torch.utils.data import Dataset

from torchstab import tags
from torchstab.bounds.live import LiveBound
from torchstab.dashboard.gallery import Gallery
from torchstab.dashboard.report import LossChanges, MonitorFindings, Report
from torchstab.data.description import DataDescription, Show, require_examples
from torchstab.data.samples import Sample
from torchstab.data.streams import ExampleKey
from torchstab.data.training import TrainingData
from torchstab.errors import describe, require_count, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.distances import Divergence, divergence, late_growth
from torchstab.measures.layers import LayerGroups
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.shadow import Shadow
from torchstab.studies.probes import MOST_AFFECTED, SwapLosses, choose_probe, touched_keys
from torchstab.studies.run import Progress, Run
from torchstab.studies.study import Readings, Study
from torchstab.swaps import DataChange, Key, Swap, draw_swaps


class Monitor(Study):
    """Trains one shadow for each swap, and reads how far each is from the model.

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
        show: Takes an example's index, and returns what the report shows of it: a picture, text,
            a dict of values, or a tuple of these. Needed where the data set gives only numbers.
        show_data: False keeps examples' pictures, text and names out of dashboard and report.
    """

    prefixes = (tags.MONITOR, tags.LAYERS)
    restart_note = (
        "the shadows start from the model's present weights. Readings show only what the "
        "swaps change from here on, and understate the whole run's."
    )
    _changes: dict[int, LossChanges]
    """By step: those of the last check, and of the one whose weights another study holds."""
    _held_check: int | None
    _loss_note: str | None
    _bound: LiveBound | None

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
        show: Show | None = None,
        show_data: bool = True,
    ) -> None:
        description = DataDescription(example_key=example_key, show=show)
        super().__init__(every_n_steps, seed, description, show_data)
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
        self.chaos_floor = bool(chaos_floor)
        self._new_bound = (
            None if lipschitz is None else partial(LiveBound, lipschitz, smoothness, convex)
        )
        self._losses: SwapLosses | None = None
        self._gallery = self._probe_gallery = Gallery()
        self._set_progress({})

    @property
    def most_affected(self) -> list[tuple[Key, float]]:
        """The probe examples whose loss changed most, as `(index, change)`, noise or not.

        They are those of the kept weights after a stop, and else of the last check. The index is
        into `probe`, or else into the training set.
        """
        step = max(self._changes, default=0) if self.kept_step is None else self.kept_step
        return self._changes.get(step, LossChanges()).affected

    @property
    def wants_noise_floor(self) -> bool:
        """Not beside the chaos floor, which includes the kernels' noise."""
        return not self.chaos_floor

    def named_keys(self) -> list[Key]:
        """The training examples that the user's swaps name."""
        return [] if self._count else touched_keys(self.swaps)

    def plan(self, data: TrainingData) -> list[Shadow]:
        """Draw the swaps, unless they were given."""
        swaps: Sequence[DataChange] = self.swaps
        if self._count:
            swaps = draw_swaps(
                self._count, data.candidates, replacements=self.replacements, seed=self.seed
            )
        return [Shadow(swap) for swap in swaps] + [Shadow(None)] * self.chaos_floor

    def begin(self, run: Run, start: Progress) -> None:
        """Prepare the probe and the bound, and say if there will be no loss readings."""
        super().begin(run, start)
        self._layers = LayerGroups(name for name, _ in run.model.named_parameters())
        self._open_galleries(run.data)
        self._loss_note = None
        if run.meter.per_example_problem is None:
            probe = choose_probe(run, self.probe, self.swaps, self.seed)
            self._losses = SwapLosses(run, probe, self.swaps)
        else:
            self._give_up_losses(run.meter.explain(run.loss_advice))
        if self._bound is not None:
            self._begin_bound(self._bound, run)

    def before_update(self) -> None:
        """Let the bound follow the learning rates."""
        if self._bound is not None and self._run is not None:
            self._bound.step(self._run.optimization.optimizers[0])

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """Distances at every logged step; layers and losses too at a check."""
        apart = self._divergences(progress)
        swapped = {shadow: found for shadow, found in apart.items() if shadow.swap is not None}
        readings: Readings = {}
        for shadow in apart.keys() - swapped.keys():
            readings[tags.CHAOS_FLOOR] = apart[shadow].distance
        if not swapped:
            return readings
        readings |= self._spread(tags.DISTANCE, [d.distance for d in swapped.values()])
        readings |= self._spread(tags.NORMALIZED_DISTANCE, [d.normalized for d in swapped.values()])
        if len(self.swaps) > 1:
            readings[tags.SWAPS_MET] = len(swapped)
        if self._bound is not None:
            readings |= self._bound.readings()
        if is_check:
            layers = [found.by_layer(self._layers) for found in swapped.values()]
            for name in layers[0]:
                readings[tags.LAYERS + name] = fmean(own[name] for own in layers)
            latest = (progress.step, readings[tags.DISTANCE])
            earlier = [p for p in self.history.get(tags.DISTANCE, ()) if p[0] < progress.step]
            if math.isfinite(slope := late_growth([*earlier, latest])):
                readings[tags.GROWTH_EXPONENT] = slope
            readings |= self._loss_readings(list(apart), progress.step)
        return readings

    def note_kept(self, progress: Progress) -> None:
        """Hold on to this check's examples."""
        self._held_check = progress.step

    def finish(self, in_step: bool) -> None:
        """Keep the examples that the dashboard may show, and let go of the data."""
        self._close_galleries()
        self._losses = None
        super().finish(in_step)

    def skip(self, data: TrainingData) -> None:
        """Let the report name and show the examples."""
        self._open_galleries(data)
        self._close_galleries()

    def contribute(self, report: Report) -> None:
        """Add what the swaps did to single examples."""
        report.monitor = MonitorFindings(
            swaps=len(self.swaps or self._stored_swaps(None)),
            changes=self._changes,
            is_lost=all(shadow.failure for shadow in self.group if shadow.swap is not None)
            and bool(self.swaps),
            is_probe_held_out=self.probe is not None,
            gallery=self._gallery,
            probe_gallery=self._probe_gallery,
        )
        report.notes += [self._loss_note] if self._loss_note else []
        report.notes += [self._bound.note] if self._bound and self.history else []

    def _open_galleries(self, data: TrainingData) -> None:
        self._gallery, self._probe_gallery = Gallery(data), Gallery(data, probe=self.probe)

    def _close_galleries(self) -> None:
        shows = all(study.show_data for study in self.companions)
        checks = list(self._changes.values()) if shows else []
        self._gallery.keep(swap[0] for check in checks for swap in check.shown(MOST_AFFECTED))
        self._probe_gallery.keep(
            key for check in checks if check.floor is not None for key, _ in check.affected
        )
        self._gallery.release()
        self._probe_gallery.release()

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
                    shadow.fail(f"cannot be compared: the model is NaN at step {progress.step}.")
        return apart

    def _loss_readings(self, shadows: list[Shadow], step: int) -> Readings:
        if self._losses is None:
            return {}
        try:
            changes, probe_loss = self._losses.compare(shadows)
        except Exception as error:  # A reading is not worth the user's run.
            self._give_up_losses(f"at step {step} it failed with {describe(error)}.")
            return {}
        if math.isnan(probe_loss):  # No example has a loss, so a change of 0 would mislead.
            return {tags.MAX_LOSS_CHANGE: math.nan, tags.PROBE_LOSS: math.nan}
        held = {at: own for at, own in self._changes.items() if at == self._held_check}
        self._changes = held | {step: changes}
        rises = self._spread(tags.SWAPPED_EXAMPLE, [rise for _, rise, _ in changes.swapped])
        return rises | {tags.MAX_LOSS_CHANGE: changes.affected[0][1], tags.PROBE_LOSS: probe_loss}

    def _spread(self, tag: str, values: list[float]) -> Readings:
        if len(self.swaps) == 1:
            return {tag: values[0]}
        least, greatest = tags.extremes(tag)
        return {tag: fmean(values), least: min(values), greatest: max(values)}

    def _give_up_losses(self, cause: str) -> None:
        self._losses = None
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
                example_losses=losses if run.meter.per_example_problem is None else None,
                swapped=max(len(swap.indices) for swap in self.swaps),
                obstacle=summed or run.optimization.bound_obstacle or run.data.sampling_obstacle,
            )

    def _progress(self) -> dict[str, Any]:
        return {
            "changes": {step: asdict(changes) for step, changes in self._changes.items()},
            "held_check": self._held_check,
            "loss_note": self._loss_note,
            "bound": None if self._bound is None else self._bound.state_dict(),
        }

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        stored = progress.get("changes", {})
        self._changes = {step: LossChanges(**fields) for step, fields in stored.items()}
        self._held_check = progress.get("held_check")
        self._loss_note = progress.get("loss_note")
        self._bound = None if self._new_bound is None else self._new_bound()
        if self._bound is not None and progress.get("bound") is not None:
            self._bound.load_state_dict(progress["bound"])

    def _migrated(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        old: Mapping[str, Any] = state["progress"]
        if state["format_version"] == 2:
            return old
        checks = state["history"].get(tags.MAX_LOSS_CHANGE, [])
        changes = {step: {"affected": old["most_affected"]} for step, _ in checks[-1:]}
        return {"changes": changes, "bound": old["bound"]}
