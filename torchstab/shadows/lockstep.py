"""The shadows of one run: who is awake, who gets which batch, and when readings are taken."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from torchstab.dashboard.board import Board
from torchstab.data.fetching import Attributes
from torchstab.data.samplers import index_sampler
from torchstab.data.samples import Sample
from torchstab.data.swapped import private_loader
from torchstab.data.tap import Tap, require_tappable
from torchstab.data.training import TrainingData
from torchstab.data.variants import Variant
from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.isolation.weights import can_be_nudged, nudge, share_frozen
from torchstab.measures.losses import LossMeter
from torchstab.shadows.agreement import Agreement
from torchstab.shadows.host import Host, Moment
from torchstab.shadows.shadow import Shadow, Twin
from torchstab.studies.study import Run, Study

TRIAL_STEPS = 3
"""For this many steps a twin trains on the unswapped data, to show that a copy agrees."""


class Lockstep:
    """Runs any number of studies on one tapped loader. The host does the training itself."""

    def __init__(self, studies: Sequence[Study], host: Host) -> None:
        self.studies = studies
        self.host = host
        self.data: TrainingData | None = None
        self.shadows: list[Shadow] = []
        self._name = type(studies[0]).__name__
        self._agreement = Agreement()
        self.board = Board()
        self._steps = 0
        self._twin = Twin()
        self._trouble: str | None = None
        for study in studies:
            study.companions = studies

    @property
    def awake(self) -> list[Shadow]:
        """The shadows that have to be trained."""
        return [shadow for shadow in self.shadows if shadow.replica is not None]

    @property
    def has_trouble(self) -> bool:
        """Whether a fault was reported that has not ended the shadows yet."""
        return self._trouble is not None

    def tap(self, loader: DataLoader[Any], batches: int | None = None) -> Tap:
        """Tap a training loader. The first one is where the studies choose their swaps."""
        keys = {study.example_key for study in self.studies} - {None}
        if len(keys) > 1:
            raise ValueError("Pass the same function as example_key= everywhere, or only once.")
        example_key = next(iter(keys), None)
        require_tappable(loader, self._name, example_key is not None)
        if self.data is None:
            named = [key for study in self.studies for key in study.named_keys()]
            self.data = TrainingData(
                loader, example_key, named=named, batches=batches, gather=self.host.gather
            )
            self.data.require_distinct()
            for study in self.studies:
                study.plan(self.data)
                for swap in study.swaps:
                    self.data.validate(swap)
            lanes = [shadow for study in self.studies for shadow in study.lanes]
            # The tap numbers its variants by swap, so the shadows without one come last.
            self.shadows = sorted([*lanes, self._twin], key=lambda shadow: shadow.swap is None)
        self._dataset = loader.dataset
        return Tap(loader, [s.swap for s in self.shadows if s.swap is not None], self.data)

    def start(self, moment: Moment) -> None:
        """Prepare the studies and wake the first shadows, before any step."""
        assert self.data is not None
        # A hook may iterate the loader, or set a dataset's level, and each shadow will do so again.
        loader = self.data.loader
        self.host.streams.include(loader.dataset, loader.generator, index_sampler(loader))
        self.host.streams.add(Attributes(loader.dataset, skip=(nn.Module,)))
        meter = LossMeter(self.host.scorer, self.host.streams)
        meter.calibrate(self.host.model, Sample(self.data, self.data.examples, self.data.spread(8)))
        for study in self.studies:
            study.begin(Run(self.host, self.data, meter), moment)
        for shadow in self.shadows:
            if shadow.swap is None or shadow.ended or shadow.replica is not None:
                continue
            if not self.host.can_fork_late or shadow.swap.is_null:
                shadow.replica = self.host.fork()
        if any(shadow.swap is not None and shadow.swap.is_null for shadow in self.awake):
            self._twin.end()
        else:
            self._twin.replica = self.host.fork()

    def deal(self, variants: Mapping[int, Sequence[Variant]]) -> None:
        """Count a batch's hits, and wake the shadows that it parts from the main model."""
        own = {
            position: (sum(v.hits for v in found), next((v.fault for v in found if v.fault), None))
            for position, found in variants.items()
        }
        for met in self._agree(own):
            for position, (hits, fault) in met.items():
                shadow = self.shadows[position]
                shadow.hits += hits * (not shadow.ended)
                if fault is not None:
                    shadow.fail(f"got a replacement that cannot be read or collated ({fault}).")
        for shadow in self.shadows:
            if shadow.replica is None and not shadow.ended:
                self._wake_if_needed(shadow)
        if self._steps >= TRIAL_STEPS and len(self.awake) > 1:
            self._twin.end()  # It stayed to measure noise, but must not add to the cost.

    def loader_for(self, shadow: Shadow, loader: DataLoader[Any]) -> DataLoader[Any]:
        """What `shadow`'s own code gets when it iterates `loader`."""
        assert self.data is not None
        swap = shadow.swap if loader.dataset is self._dataset else None
        return private_loader(loader, swap, self.data)

    def before_update(self) -> None:
        """The main model's optimizer is about to step."""
        for study in self.studies:
            study.before_update()

    def is_due(self, moment: Moment) -> bool:
        """Whether any study has a check at `moment`."""
        return any(study.is_check(moment) for study in self.studies)

    def read(self, moment: Moment) -> None:
        """Take whatever readings are due. Main model and shadows must have done the same steps."""
        checks = [study.is_check(moment) for study in self.studies]
        on_trial = self._steps < TRIAL_STEPS
        if on_trial or moment.log or any(checks):
            self._agree(None)
            noise = self._check_agreement(moment.step)
            for study, is_check in zip(self.studies, checks, strict=True):
                readings = study.measure(moment, is_check)
                if noise and study is self.studies[0] and (moment.log or is_check):
                    readings["stability/noise_floor"] = noise
                readings = self.host.gather(readings)[0]
                self.host.publish(readings, moment.step)
                study.record(readings, moment, is_check)
        self._steps += 1
        if self._steps == TRIAL_STEPS:
            self._end_trial()
        if any(checks):
            self.board.refresh(self.studies[0].report, moment.step)

    def share_memory(self) -> None:
        """Share frozen weights again: saving a checkpoint unshares them."""
        for shadow in self.awake:
            share_frozen(self.host.model, shadow.model)

    def refork(self) -> None:
        """The main model was changed from outside before the first batch: copy it again."""
        for shadow in self.awake:
            assert shadow.replica is not None
            past = shadow.replica.state_dict() if shadow.is_readable else None
            shadow.sleep()
            shadow.replica = self.host.fork()
            if past is not None:
                shadow.replica.load_state_dict(past)

    def report_trouble(self, cause: str) -> None:
        """This process found that shadows no longer train as the main model does."""
        self._trouble = self._trouble or cause

    @contextmanager
    def guard(self, shadow: Shadow) -> Iterator[None]:
        """Turn a shadow's exception into a refusal at the start, and into a warning later."""
        try:
            yield
        except Exception as error:
            if self.host.processes > 1:  # The other processes wait for this one's gradients.
                error.add_note(f"{shadow} raised this.")
                raise
            if not shadow.is_readable and self._steps < TRIAL_STEPS:
                raise UnsupportedSetupError(
                    f"{self._name} cannot train a copy of this model: on the same data it raised "
                    f"{describe(error)}. Keep what training needs on the model itself."
                ) from error
            shadow.fail(f"raised {describe(error).rstrip('.')}.")

    def finish(self, moment: Moment | None, in_step: bool = True, conclude: bool = True) -> None:
        """End the studies. `moment` is None if training broke off."""
        self._twin.end()
        if moment is not None:
            for shadow in self.shadows:
                if shadow.swap is not None and not shadow.hits and not shadow.ended:
                    warn(f"Training never met {shadow.swap}, so it has no readings.")
        # A study that never began may still hold the results of an earlier run.
        running = [study for study in self.studies if study.is_running]
        for study in running:
            study.finish(in_step and not self.has_trouble)
        for study in running:
            if conclude:
                study.conclude(self.host.model)
        self.board.close(self.studies[0].report, None if moment is None else moment.step)

    def _agree(self, value: Any) -> list[Any]:
        """Gather `value` from all processes, and act as one on any trouble that they found."""
        values, troubles = zip(*self.host.gather((value, self._trouble)), strict=True)
        self._trouble = None
        if cause := next(filter(None, troubles), None):
            self.abandon(cause)
        return list(values)

    def abandon(self, cause: str) -> None:
        """No shadow can be trusted: refuse a run that has just begun, and else let it go on."""
        if self._steps < TRIAL_STEPS:
            raise UnsupportedSetupError(f"{self._name} cannot measure this run truly. {cause}")
        for shadow in self.shadows:
            shadow.fail(f"can no longer follow the main model. {cause}")

    def _check_agreement(self, step: int) -> float:
        twins = [
            shadow.model
            for shadow in self.awake
            if shadow is self._twin or (shadow.swap and (not shadow.hits or shadow.swap.is_null))
        ]
        noise, cause = self._agreement.check(self.host.model, twins[0]) if twins else (0.0, None)
        if cause is not None:
            self.abandon(f"After {step + 1} step(s), {cause}")
        return noise

    def _end_trial(self) -> None:
        if not self._agreement.is_noisy:
            self._twin.end()
        if any(shadow.replica is None and not shadow.ended for shadow in self.shadows):
            self.host.fork().release()  # If the run can no longer be copied, refuse it now.

    def _wake_if_needed(self, shadow: Shadow) -> None:
        with self.guard(shadow):
            if shadow.hits:
                shadow.replica = self.host.fork()
            elif shadow.swap is None and can_be_nudged(self.host.model):
                shadow.replica = self.host.fork()
                nudge(shadow.model, seed=0)
