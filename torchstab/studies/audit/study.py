"""The audit as a study: its folds, its checks and its stored state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchstab import tags
from torchstab.answers.by_class import by_class
from torchstab.answers.calibration import FILE_NAME, Calibration
from torchstab.answers.estimates import Estimate
from torchstab.answers.metrics import measure
from torchstab.answers.signatures import Metrics, members
from torchstab.answers.task import Task
from torchstab.dashboard.gallery import Gallery
from torchstab.dashboard.report import AuditFindings, Ending, Report
from torchstab.data.description import Column, DataDescription, Predict, Show
from torchstab.data.folds import FoldPlan, Folds
from torchstab.data.splitter import Split
from torchstab.data.streams import ExampleKey
from torchstab.data.training import TrainingData
from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.measures.metrics import KEPT_PREDICTIONS, predictions_in
from torchstab.measures.table import Detail
from torchstab.shadows.original import State
from torchstab.shadows.shadow import Shadow
from torchstab.studies.audit import format_2
from torchstab.studies.audit.class_names import find_class_names
from torchstab.studies.audit.flags import Flags, find_flags
from torchstab.studies.audit.record import Record
from torchstab.studies.audit.snapshot import Snapshot
from torchstab.studies.heldout import FEW_EXAMPLES, HeldOut
from torchstab.studies.run import Progress, Run, Stage
from torchstab.studies.study import Readings, Study
from torchstab.studies.trials import head_start, require_metric, require_scorable

if TYPE_CHECKING:
    import pandas as pd

_SHORT_RUN_EPOCHS = 5
_SMALL_BATCHES = (
    "This loss depends on the size of its batch, and a fold has only {} examples. Its figures are "
    "for batches of that size, and not for training's {}. Fewer folds give larger batches."
)
_STARTED_LATE = (
    "the model's weights have already trained on these examples, and no fold can unlearn its own. "
    "There are no estimates. To get them, start from weights that have not, or give every fit the "
    "same audit, and do not restore or change weights between two fits (restore_best=False)."
)


class Audit(Study):
    """Estimates test performance and the generalization gap, and finds wrong labels.

    Each fold's shadow trains without the fold's examples, and is then scored on them. The model
    itself trains on everything.

    Args:
        folds: How many shadows to train; or as for scikit-learn's `cv=`, a splitter or
            (train, test) pairs of indices.
        metric: What else to estimate at every check. See `estimates`.
        groups: For each training example, its patient, document or user. A group is never split.
        gap: For overlapping windows: make the folds contiguous, and also take out, unscored, this
            many examples on each side of each.
        stratify: Balance the folds over classes. By default, where examples have class labels.
            False turns it off. A sequence gives the labels.
        deduplicate: False turns off the search for copies, near copies and overlapping windows.
        eval_dataset: The training examples in the same order, without augmentation, to score.
        example_key: For an IterableDataset: returns the int or str that identifies an example.
        predict: Takes a model and a batch, and returns the model's outputs. Only needed where the
            summary shows that something else was taken for them.
        every_n_steps: Check every so many optimizer steps. By default at the end of each epoch.
        seed: Fixes the folds.
        stack: Let the folds share computation: the model's frozen part, and under Lightning
            one optimizer call. They then equal separate runs up to rounding, and up to the draws
            of frozen dropout. False makes them exact.
        show: Takes an example's index, and returns what the report shows of it: a picture, text,
            a dict of values, or a tuple of these. Needed where the data set gives only numbers.
        show_data: Whether the dashboard and the report may show examples.
    """

    prefixes = (tags.AUDIT,)
    restart_note = _STARTED_LATE

    def __init__(
        self,
        folds: Folds = 5,
        *,
        metric: Metrics | None = None,
        groups: Column | None = None,
        gap: int | None = None,
        stratify: bool | Column | None = None,
        deduplicate: bool | None = None,
        eval_dataset: Any = None,
        example_key: ExampleKey | None = None,
        predict: Predict | None = None,
        every_n_steps: int | None = None,
        seed: int = 0,
        stack: bool = True,
        show: Show | None = None,
        show_data: bool = True,
    ) -> None:
        description = DataDescription(
            groups, gap, stratify, deduplicate, eval_dataset, example_key, predict, show
        )
        super().__init__(every_n_steps, seed, description, show_data)
        if metric is not None:
            members(metric)
        self._plan = FoldPlan(folds, seed)
        self.folds = self._plan.folds
        self.metric = metric
        self.stack = bool(stack)
        self._split: Split | None = None
        self._heldout: HeldOut | None = None
        self._order = torch.zeros(0, dtype=torch.long)
        self._record, self._gallery = Record(), Gallery()
        self._judged: tuple[Snapshot, Flags] | None = None

    def estimates(self, metrics: Metrics | None = None) -> dict[str, Estimate]:
        """How the model will do on new data: "loss", "gap", and a classifier's "accuracy".

        Each has a `value`, a 95% interval from `low` to `high`, and the `baseline` of a model that
        gives every example the same output.

        Args:
            metrics: More to estimate: a torchmetrics metric, a `MetricCollection`, a function of
                outputs and targets, one of scikit-learn's, the `compute_metrics` of Hugging Face's
                Trainer, or a dict of these. A value for each class gets a key like "recall/benign".
        """
        snapshot = self.snapshot()
        for caveat in snapshot.caveats():
            warn(caveat)
        more = {} if metrics is None else snapshot.measure(metrics, self._record.class_names)
        return snapshot.estimates() | {k: v.estimate(snapshot.widening) for k, v in more.items()}

    def examples(self) -> pd.DataFrame:
        """A row for each training example, in the dataset's order, indexed by its key."""
        snapshot = self.snapshot()
        return self._record.tabulate(snapshot, self._flags(snapshot))

    def predictions(self) -> NDArray[np.floating]:
        """Out-of-fold outputs (logits, or values), in the order of `examples`.

        A token model's are examples x positions x classes, with NaN where nothing is scored.
        """
        found = self.snapshot().whole_predictions("predictions()").by_example()
        return self._record.for_all_examples(found)

    def probabilities(self) -> NDArray[np.floating]:
        """Out-of-fold class probabilities, examples x classes, in the order of `examples`."""
        snapshot = self.snapshot()
        if not snapshot.task.is_classifier or snapshot.task is Task.TOKENS:
            raise ValueError(
                "Probabilities need a classifier of whole examples. Use predictions(), or the "
                "heldout_loss of examples()."
            )
        found = snapshot.whole_predictions("probabilities()").probabilities()
        return self._record.for_all_examples(found)

    def calibration(self, bias: bool = True) -> Calibration:
        """Calibrated probabilities, sets, thresholds and intervals for the model's outputs.

        Args:
            bias: With False, a classifier gets a temperature alone, for a last layer with no bias.
        """
        if (found := self.snapshot().calibration(bias)) is None:
            raise ValueError(f"A calibration needs finite held-out predictions. {KEPT_PREDICTIONS}")
        self._warn_of_calibration()
        return found

    def splits(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """For each fold, the examples that its shadow trained on, and those it was scored on."""
        stored = filter(None, self._saved_group.get("swaps", ()))
        left_out = [swap.indices for swap in self.swaps] or [record[0] for record in stored]
        if not (left_out and self._record.keys):
            raise RuntimeError(f"{self.name} draws its folds when training starts.")
        keys, fold_of = np.array(self._record.keys), self._record.fold_of.numpy()
        return [
            (keys[~np.isin(keys, list(taken))], keys[fold_of == fold])
            for fold, taken in enumerate(left_out)
        ]

    def snapshot(self) -> Snapshot:
        """The check of the weights that the user ends with, or of the latest ones so far."""
        if (snapshot := self._record.describing(self.kept_step)) is None:
            raise RuntimeError(" ".join([f"{self.name} has no results.", *self._why_no_results()]))
        for caveat in self._caveats(snapshot):
            warn(caveat)
        return snapshot

    def heldout(self, run: Run) -> HeldOut:
        """The folds' tables, which a stopping rule may share. Key them by `Progress.batches`."""
        if self._heldout is None or self._heldout.meter is not run.meter:
            assert self._split is not None
            self._heldout = HeldOut(run.meter, run.data, self._split.blocks)
        return self._heldout

    def plan(self, data: TrainingData) -> Sequence[Shadow]:
        """Divide the examples into folds."""
        self._split = self._plan.draw(data, self._stored_swaps(None))
        return [Shadow(block.swap, may_stack=self.stack) for block in self._split.blocks]

    def begin(self, run: Run, start: Progress) -> None:
        """Refuse a run that cannot be scored, and note what its results will be of."""
        require_scorable(self.name, run)
        if self.metric is not None:
            try_metric = partial(require_metric, run, partial(measure, self.metric), "numbers")
            try:
                try_metric()
            except ValueError:  # A few examples may lack a class.
                try_metric(len(run.data.candidates))
        is_new = not (self._saved_group or run.original.is_resumed)
        if is_new and run.has_seen_data:
            raise UnsupportedSetupError(f"{self.name} cannot begin: {_STARTED_LATE}")
        was_late, caveats = self._record.started_late, self._record.caveats
        super().begin(run, start)
        self._record.started_late = was_late if any(self.hits) else run.has_seen_data
        if not any(self.hits):
            caveats = [] if run.has_seen_data else head_start(run)
        outputs = Detail.NONE if self.metric is None else Detail.OUTPUTS
        self.heldout(run).detail |= Detail.OWN_LOSSES | Detail.CLASSES | outputs
        assert self._split is not None
        self._order, self._gallery = self._record.note_split(self._split), Gallery(run.data)
        self._record.add_caveats(caveats)
        fewest = min(len(block.scored) for block in self._split.blocks)
        if run.meter.per_example_problem and fewest < run.data.batch_size:
            self._record.add_caveats([_SMALL_BATCHES.format(fewest, run.data.batch_size)])

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """Score every example under its shadow, and now and then under the model too."""
        record, run = self._record, self._run
        if record.started_late or not (is_check and self.group.is_readable):
            return {}
        assert run is not None
        record.add_caveats(run.caveats)
        tables, evidence = self.heldout(run), record.evidence
        epochs = progress.planned_epochs or math.inf
        is_last = progress.epoch + progress.epoch_fraction >= epochs
        try:
            heldout = tables.of_shadows(self.shadows, progress.batches)
            is_due = len(heldout) <= FEW_EXAMPLES or epochs <= _SHORT_RUN_EPOCHS
            is_evidence = evidence.admits(heldout.mean) and (is_due or evidence.is_due)
            in_full = is_evidence or is_last or progress.stage is Stage.TRAINING
            trained = tables.of_model(run.model, progress.batches, in_full)
            names = record.class_names = record.class_names or find_class_names(
                run.model, run.data.dataset, predictions_in(heldout)
            )
            snapshot = Snapshot.of(progress.step, heldout, trained, self._order, self.metric, names)
        except Exception as error:  # A reading is not worth the user's run.
            cause = f"could not be scored at step {progress.step} ({describe(error)})."
            next(iter(self.group)).fail(cause)
            self.group.end()
            return {}
        record.latest = snapshot = snapshot.following(record.latest)
        self._judged = None
        if is_evidence and math.isfinite(snapshot.heldout.mean):
            evidence.add_check(snapshot, trained, self._order)
        readings = {tags.AUDIT_TRAIN_LOSS: snapshot.train_loss}
        for key, found in snapshot.readings().items():
            if "/" not in key:  # Classes may be many, and their names no valid tags.
                low, high = tags.interval(tag := tags.AUDIT + key)
                readings |= {tag: found.value, low: found.low, high: found.high}
        return readings

    def note_kept(self, progress: Progress) -> None:
        """Hold on to this check, whose weights may be restored."""
        if all(study.held_step != progress.step for study in self.companions):
            self.complete(None)  # The trainer holds them, and cannot lend them later.
        self._record.kept = self._record.latest

    def complete(self, keeper: Study | None) -> None:
        """Score the model on every example, if the check that describes it did not."""
        record, run = self._record, self._run
        snapshot = record.describing(keeper.held_step if keeper else None)
        is_current = keeper is not None or self.group.is_readable
        if run is None or snapshot is None or snapshot.is_complete or not is_current:
            return
        restore = None if keeper is None else lambda _, copy: keeper.restore(copy)
        with suppress(Exception):  # The summary then says what is missing.
            trained = self.heldout(run).score([run.model] * snapshot.folds, restore)
            whole = snapshot.with_trained(trained, self._order, self.metric, record.class_names)
            record.latest = whole if record.latest is snapshot else record.latest
            record.kept = whole if record.kept is snapshot else record.kept

    def finish(self, in_step: bool) -> None:
        """Keep the pictures that the report shows, and let go of the data."""
        self._record.failure = self.group.failure
        self._record.stacked = all(shadow.was_stacked for shadow in self.group)
        assert self._run is not None
        self._record.add_caveats(self._run.caveats)
        processes = self._run.original.processes
        if processes.count > 1 and self.ending is Ending.FINISHED:
            # Each has its own BatchNorm statistics, and the first one's model is what gets saved.
            first = processes.gather(None if processes.rank else self._progress())[0]
            self._record, self._judged = Record.from_state_dict(first or {}), None
        self._split = self._heldout = None
        super().finish(in_step)
        self._keep_previews()

    def skip(self, data: TrainingData) -> None:
        """Let the report name and show the examples."""
        self._gallery = Gallery(data)
        self._keep_previews()

    def contribute(self, report: Report) -> None:
        """Add the estimates, the table and the calibration."""
        report.observations += self._record.observations
        report.notes += self._why_no_results() if self._record.started_late else []
        if (snapshot := self._record.describing(self.kept_step)) is None:
            return
        report.audit = self._findings(snapshot)
        report.notes += snapshot.missing_losses() + self._flags(snapshot).notes
        if (calibration := snapshot.calibration()) is not None:
            report.files[FILE_NAME] = calibration.to_json()

    def _keep_previews(self) -> None:
        if self.show_data and (snapshot := self._record.describing(self.kept_step)) is not None:
            self._gallery.keep(self._findings(snapshot).most_suspect().index.tolist())

    def _why_no_results(self) -> list[str]:
        if self._record.started_late:
            return [f"In this run {_STARTED_LATE}"]
        if failure := self._record.failure or self.group.failure:
            return [failure]
        if self.kept_step is not None:
            return [f"It took no check of the restored weights, from step {self.kept_step}."]
        return ["They come with the first check after training has met every fold."]

    def _caveats(self, snapshot: Snapshot) -> list[str]:
        caveats = list(self._record.caveats)
        broke_off = self._record.failure or self.ending in (Ending.FAILED, Ending.INTERRUPTED)
        if broke_off and self.kept_step is None:
            caveats.append(
                f"The audit describes the weights of step {snapshot.step}, its last check, and "
                f"not those that training ended with."
            )
        return caveats

    def _flags(self, snapshot: Snapshot) -> Flags:
        if self._judged is None or self._judged[0] is not snapshot:
            may_name = all(study.show_data for study in self.companions)
            names = self._record.class_names if may_name else None
            self._judged = snapshot, find_flags(snapshot, self._record.evidence.means(), names)
        return self._judged[1]

    def _findings(self, snapshot: Snapshot) -> AuditFindings:
        record, flags = self._record, self._flags(snapshot)
        classes = snapshot.predictions if snapshot.task.is_classifier else None
        return AuditFindings(
            snapshot.folds,
            snapshot.estimates(),
            record.tabulate(snapshot, flags),
            self._gallery,
            record.class_names,
            int(flags.is_wrong.sum()) if flags.are_judged and flags.is_wrong is not None else None,
            record.stacked,
            {key: each.title for key, each in snapshot.measurements.items() if each.title},
            snapshot.task,
            snapshot.skill,
            by_class(classes, snapshot.widening, record.class_names) if classes else None,
            self._caveats(snapshot) + snapshot.caveats(),
            record.conflicts,
        )

    def _progress(self) -> State:
        return self._record.state_dict()

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self._record = Record.from_state_dict(progress)
        self._gallery = Gallery()
        self._judged = None

    def _migrated(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return format_2.migrated(state["progress"])
