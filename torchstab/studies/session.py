"""The studies of one run. A trainer's adapter talks to this, and to no study."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torchstab import tags
from torchstab.dashboard.board import Board
from torchstab.dashboard.report import Ending
from torchstab.data.description import DataDescription
from torchstab.data.loaders import dataset_of, require_tappable
from torchstab.data.samplers import index_sampler
from torchstab.data.samples import Sample
from torchstab.data.tap import Tap
from torchstab.data.training import TrainingData
from torchstab.errors import Problems, describe, warn
from torchstab.isolation.weights import is_finite
from torchstab.measures.losses import LossMeter
from torchstab.shadows.group import ShadowGroup
from torchstab.shadows.lockstep import Lockstep
from torchstab.shadows.original import Original
from torchstab.shadows.provenance import has_trained_on
from torchstab.studies.final_weights import FinalWeights
from torchstab.studies.run import Optimization, Output, Progress, Run, Scoring, Stage
from torchstab.studies.study import Study


class Session:
    """Plans the studies' swaps on one tapped loader, takes their readings, and ends them.

    A trainer calls `tap` and `start`; at each optimizer step `before_update` and `read`, around
    the work that it gives to `lockstep`; and at the end `end_training` and `close`.
    """

    def __init__(
        self,
        studies: Sequence[Study],
        original: Original,
        optimization: Optimization,
        scoring: Scoring,
        output: Output,
    ) -> None:
        self.studies = studies
        self.lockstep = Lockstep(original, studies[0].name)
        self.final_weights = FinalWeights(self.lockstep, scoring)
        self._original = original
        self._optimization = optimization
        self._scoring = scoring
        self._output = output
        self._data: TrainingData | None = None
        self._run: Run | None = None
        self._board: Board | None = None
        self._counted_batches = self._checked_step = 0
        self._last_step: int | None = None
        for study in studies:
            study.companions = studies

    def tap(self, loader: Iterable[Any], batches: int | None = None, ahead: int = 8) -> Tap:
        """Tap a training loader. The first one is where the studies choose their swaps.

        Args:
            loader: The loader, before it is iterated.
            batches: How many batches an epoch takes, if not all.
            ahead: How many batches the trainer may fetch before it asks for their variants.
        """
        description = DataDescription.merged([study.description for study in self.studies])
        require_tappable(loader, self.studies[0].name, description.example_key is not None)
        if self._data is None:
            self._data = self._plan(loader, description, batches)
        self.lockstep.dataset = dataset_of(loader)
        return Tap(loader, self.lockstep.swaps, self._data, ahead, self.lockstep.sizing.demand)

    def start(self, progress: Progress) -> None:
        """Prepare the studies and wake the first shadows, before any step."""
        data, original = self._data, self._original
        assert data is not None
        # A hook may iterate the loader, or move a curriculum on, and each shadow will do so again.
        loader = data.loader
        original.surroundings.include_data(
            loader.dataset, loader.collate_fn, loader.generator, index_sampler(loader)
        )
        meter = LossMeter(self.final_weights.scorer, original.processes)
        meter.calibrate(original.model, Sample(data, data.examples, data.spread(64)))
        advice, stop = self._scoring.loss_advice, self._output.request_stop
        has_seen_data = original.is_resumed or has_trained_on(original.model, data)
        start = any(original.processes.gather(has_seen_data)), self.lockstep.leaks.caveats
        finished = self.final_weights.finished
        run = Run(original, self._optimization, data, meter, advice, finished, stop, *start)
        self._run = run
        with Problems() as problems:
            for study in self.studies:
                with problems.collected():
                    study.begin(run, progress)
        self._counted_batches, self._last_reads = progress.batches, (progress, progress)
        self._checked_step = progress.step
        self.lockstep.start(any(study.wants_noise_floor for study in self.studies))
        if progress.batches == 0:
            initial_loss = self._training_loss()
            for study in self.studies:
                study.initial_loss = initial_loss
        self.prepare_board()
        if self._board is not None:
            first_step = progress.step + 1 if original.is_resumed else None
            self._board.open(self.studies[0].report, first_step)

    def skip(self, studies: Sequence[Study]) -> None:
        """The run was resumed with no step left, and `studies` hold its results."""
        self.restore(studies)
        if self._data is not None:
            for study in studies:
                study.skip(self._data)

    def prepare_board(self) -> None:
        """Let the dashboard see the hyperparameters that the trainer logs before `start`."""
        if self._board is None and self._original.processes.rank == 0:
            self._board = Board(self._output.destination, self._optimization.optimizers)

    def before_update(self, ends_epoch: bool) -> None:
        """A batch with an optimizer step comes next. If a check follows, a control repeats it."""
        self.lockstep.checks_next_batch = ends_epoch or self.is_due(
            _after_next_step(*self._last_reads)
        )
        for study in self.studies:
            study.before_update()

    def is_due(self, progress: Progress) -> bool:
        """Whether any study has a check at `progress`."""
        return any(study.is_check(progress) for study in self.studies)

    def read(self, progress: Progress) -> None:
        """Take whatever readings are due. The model and shadows must have done the same steps."""
        if progress.batches != self._last_reads[1].batches:
            self._last_reads = self._last_reads[1], progress
        self._take_readings(progress, [study for study in self.studies if study.is_check(progress)])

    def refresh(self, tag: str, progress: Progress) -> bool:
        """Something is about to act on `tag`, so check now if that is how to get it.

        Returns:
            Whether the latest reading of `tag` is now of the model as it stands.
        """
        studies = [study for study in self.studies if tag.startswith(study.prefixes)]
        if checked := [study for study in studies if study.can_check(progress)]:
            self._take_readings(progress, checked)
        histories = (study.history.get(tag) for study in studies)
        return any(points and points[-1][0] == progress.step for points in histories)

    def note_best(self, progress: Progress) -> None:
        """The trainer holds the present weights, to load them at the end unless a study does."""
        if all(study.held_step is None for study in self.studies):
            self._note_kept(progress)

    def end_training(self, progress: Progress, best_step: int | None = None) -> bool:
        """Take the last check and hand over the kept model. Return whether a study restored one.

        Args:
            progress: Where training ended.
            best_step: The step of the last `note_best`, if the trainer will load its weights.
        """
        assert progress.stage is Stage.TRAINING
        self.read(progress)
        self.lockstep.agree()
        self._last_step = progress.step
        for study in self.studies:
            study.group.note_last_step()
            study.kept_step = best_step
        if self.restore(self.studies):
            return True
        for study in self.studies:
            study.complete(None)
        return False

    def restore(self, studies: Sequence[Study]) -> bool:
        """Make the model that one of `studies` has kept the run's result, if any has."""
        model = self._original.model
        keeper = next((study for study in studies if study.should_restore(model)), None)
        if keeper is None or keeper.held_step is None:
            return False
        for study in studies:
            study.complete(keeper)
        for study in studies:
            study.kept_step = keeper.held_step
        restore = partial(self.final_weights.restore, keeper)
        keeper.kept_path = self._output.hand_over(restore, keeper.held_step)
        return True

    def close(self, error: BaseException | None = None, in_step: bool = True) -> None:
        """End the studies and write the report.

        Args:
            error: What broke training off. The kept model is then restored here.
            in_step: Whether the shadows had done all that the model had.
        """
        # A study that never began may still hold the results of an earlier run.
        running = [study for study in self.studies if study.is_running]
        if running:
            self.lockstep.leaks.record(self.lockstep.shadows)
        final_loss = self._training_loss() if running and error is None else None
        for study in running:
            study.ending, study.final_loss = _ending(error), final_loss
            study.error = describe(error) if error and study.ending is Ending.FAILED else None
            study.finish(in_step and not self.lockstep.has_trouble)
        self.lockstep.close()
        if running:
            self._original.surroundings.close()
        for shadow in self.lockstep.shadows:
            shadow.move_to_cpu()
        if self._last_step is None:
            self.restore(running)
        for shadow in self.lockstep.shadows if error is None and running else ():
            if shadow.swap is not None and not shadow.hits and shadow.failure is None:
                warn(f"Training never met {shadow.swap}, so it has no readings.")
        if self._board is not None:
            kept = next((study.kept_path for study in running if study.kept_path), None)
            self._board.close(self.studies[0].report, self._last_step, kept)

    def forget(self) -> None:
        """After `close`: the steps of this run have been undone, and it will start again."""
        self.lockstep.leaks.trained.forget()
        for study in self.studies:
            study.forget_shadows()

    def _plan(
        self, loader: Iterable[Any], description: DataDescription, batches: int | None
    ) -> TrainingData:
        named = [key for study in self.studies for key in study.named_keys()]
        gather = self._original.processes.gather
        data = TrainingData(
            loader,
            description.example_key,
            description=description,
            named=named,
            batches=batches,
            gather=gather,
        )
        data.require_several()
        data.require_distinct()
        with Problems() as problems:
            for study in self.studies:
                with problems.collected():
                    study.group = ShadowGroup(study.plan(data))
                    for swap in study.swaps:
                        with problems.collected():
                            data.validate(swap)
        self.lockstep.enlist((shadow for study in self.studies for shadow in study.group), data)
        return data

    def _take_readings(self, progress: Progress, checked: Sequence[Study]) -> None:
        if checked:
            self.lockstep.before_check()
        if checked or progress.is_logged or self.lockstep.is_on_trial:
            self.lockstep.agree()
            self._withdraw_unchecked(progress, is_checked=bool(checked))
            noise = self.lockstep.noise_floor()
            for study in self.studies:
                if study in checked or progress.is_logged:
                    self._read(study, progress, study in checked, noise)
        if any(study.held_step == progress.step for study in checked):
            self._note_kept(progress)
        if progress.batches != self._counted_batches:
            self._counted_batches = progress.batches
            self.lockstep.count_step()
        if checked and self._board is not None:
            logged = [tag for study in self.studies for tag in study.history]
            self._board.refresh(self.studies[0].report, progress.step, logged)

    def _withdraw_unchecked(self, progress: Progress, is_checked: bool) -> None:
        """If shadows stopped following the model, drop the readings since the last good check."""
        if not self.lockstep.has_lost_track:
            self._checked_step = progress.step if is_checked else self._checked_step
            return
        for study in self.studies:
            for points in study.history.values():
                points[:] = [point for point in points if point[0] <= self._checked_step]
            study.history = {tag: points for tag, points in study.history.items() if points}

    def _read(self, study: Study, progress: Progress, is_check: bool, noise: float = 0.0) -> None:
        readings = study.measure(progress, is_check)
        if noise and study.wants_noise_floor:
            readings[tags.NOISE_FLOOR] = noise
        readings = self._original.processes.gather(readings)[0]
        study.record(readings, progress, is_check)
        if readings:
            self._output.publish(readings, progress.step)

    def _note_kept(self, progress: Progress) -> None:
        """Have every study check the present weights, since the user may end with them."""
        for study in self.studies:
            if not study.can_stop:
                if study.can_check(progress):
                    self._read(study, progress, is_check=True)
                study.note_kept(progress)

    def _training_loss(self) -> float | None:
        """The model's loss on a few examples, which tells a stable run from one that failed."""
        assert self._run is not None
        data, meter, model = self._run.data, self._run.meter, self._run.model
        if not is_finite(model):
            return math.nan
        with suppress(Exception):  # The studies say why a loss cannot be taken.
            [table] = meter.tables(model, Sample(data, data.examples, data.spread(64)))
            return None if table.is_skipped else table.mean
        return None


def _after_next_step(before: Progress, last: Progress) -> Progress:
    """Where training will stand after one more step like the last."""
    position = last.epoch + last.epoch_fraction
    position += position - before.epoch - before.epoch_fraction
    return replace(
        last,
        batches=last.batches + 1,
        updates=last.updates + max(last.updates - before.updates, 1),
        epoch_fraction=position - last.epoch,
        stage=Stage.STEP,
    )


def _ending(error: BaseException | None) -> Ending:
    if error is None:
        return Ending.FINISHED
    return Ending.FAILED if isinstance(error, Exception) else Ending.INTERRUPTED
