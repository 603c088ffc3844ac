"""The audit as a study: its folds, its checks and its stored state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchstab import tags
from torchstab.answers.estimates import Estimate
from torchstab.dashboard.gallery import Gallery
from torchstab.dashboard.report import AuditFindings, Ending, Report
from torchstab.data.description import Column, DataDescription, Predict, Show
from torchstab.data.folds import FoldPlan, folds_digest
from torchstab.data.samples import Sample
from torchstab.data.splitter import Block
from torchstab.data.training import ExampleKey, TrainingData
from torchstab.errors import UnsupportedSetupError, describe, warn
from torchstab.measures import classes
from torchstab.measures.metrics import Score, metric_scores
from torchstab.measures.table import Detail, LossTable
from torchstab.shadows.original import State
from torchstab.shadows.shadow import Shadow
from torchstab.studies.audit.examples import PROBABILITY_LIMIT, tabulate
from torchstab.studies.audit.record import Record
from torchstab.studies.audit.snapshot import WHOLE_EXAMPLE_CLASSES, Snapshot
from torchstab.studies.heldout import HeldOut
from torchstab.studies.probes import require_losses
from torchstab.studies.run import Progress, Run
from torchstab.studies.study import Readings, Study

if TYPE_CHECKING:
    import pandas as pd

_TAGS = {
    "loss": tags.AUDIT_LOSS,
    "gap": tags.AUDIT_GAP,
    "accuracy": tags.AUDIT_ACCURACY,
    "metric": tags.AUDIT_METRIC,
}
_TRIAL_EXAMPLES = 256
_STARTED_LATE = (
    "the folds' shadows start from weights that have already seen every example. The estimates "
    "will be too good, and wrong labels will be missed. For a sound audit, train from the start."
)


class Audit(Study):
    """Estimates test performance and the generalization gap, and finds wrong labels.

    Each example is swapped out of exactly one shadow, which is then scored on it. The model itself
    trains on everything.

    Args:
        folds: How many shadows to train.
        metric: A torchmetrics metric, or a function of predictions and targets, to estimate too.
        groups: For each training example, its patient, document or user. A group is never split.
        gap: For overlapping windows: make the folds contiguous, and also take out, unscored, this
            many examples on each side of each.
        stratify: Balance the folds over classes. By default, where examples have class labels.
            False turns it off. A sequence gives the labels.
        deduplicate: Keep exact duplicates in one fold.
        eval_dataset: The training examples in the same order, without augmentation, to score.
        example_key: For an IterableDataset: returns the int or str that identifies an example.
        predict: Takes a model and a batch, and returns the model's outputs. Only needed where the
            summary shows that something else was taken for them.
        every_n_steps: Check every so many optimizer steps. By default at the end of each epoch.
        seed: Fixes the folds.
        stack: Train the folds as one stack where that is safe and faster. They then equal separate
            runs up to rounding, and with False bit for bit.
        show: Takes an example's index, and returns what the report shows of it: a picture, text,
            a dict of values, or a tuple of these. Needed where the data set gives only numbers.
        show_data: Whether the dashboard and the report may show examples.
    """

    prefixes = (tags.AUDIT,)

    def __init__(
        self,
        folds: int = 5,
        *,
        metric: Score | None = None,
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
        if metric is not None and not callable(metric):
            raise TypeError(f"metric must be a torchmetrics Metric or a function; got {metric!r}.")
        self._plan = FoldPlan(folds, seed)
        self.folds = self._plan.folds
        self.metric = metric
        self.stack = bool(stack)
        self._blocks: list[Block] = []
        self._heldout: HeldOut | None = None
        self._order = torch.zeros(0, dtype=torch.long)
        self._record, self._gallery = Record(), Gallery()

    def estimates(self) -> dict[str, Estimate]:
        """How the model will do on new data: "loss", "gap", and "accuracy" or "metric" if any.

        Each has a `value`, and a 95% interval from `low` to `high`.
        """
        return self.snapshot().estimates()

    def examples(self) -> pd.DataFrame:
        """A row for each training example, in the dataset's order, indexed by its key."""
        return tabulate(self.snapshot(), self._record.evidence.means(), self._record.keys)[0]

    def probabilities(self) -> NDArray[np.float32]:
        """Out-of-fold class probabilities, examples x classes, in the order of `examples`."""
        snapshot = self.snapshot()
        if snapshot.probabilities is not None:
            return snapshot.probabilities.numpy().copy()
        if snapshot.task in WHOLE_EXAMPLE_CLASSES:
            raise ValueError(f"Probabilities are kept only up to {PROBABILITY_LIMIT}.")
        raise ValueError(
            "Probabilities need a classifier of whole examples, with one of torch's "
            "cross-entropy losses. Use the heldout_loss of examples() instead."
        )

    def snapshot(self) -> Snapshot:
        """The check of the weights that the user ends with, or of the latest ones so far."""
        if (snapshot := self._record.describing(self.kept_step)) is None:
            raise RuntimeError(" ".join([f"{self.name} has no results.", *self._absence()]))
        for caveat in self._caveats(snapshot):
            warn(caveat)
        return snapshot

    @property
    def digests(self) -> tuple[str, str]:
        """Of the data and of the folds. Audits can be paired if both are equal."""
        return self._record.data_digest, self._record.folds_digest

    def heldout(self, run: Run) -> HeldOut:
        """The folds' tables, which a stopping rule may share. Key them by `Progress.batches`."""
        if self._heldout is None or self._heldout.meter is not run.meter:
            dataset = run.data.scored
            samples = [Sample(run.data, dataset, block.scored) for block in self._blocks]
            self._heldout = HeldOut(run.meter, self._blocks, samples)
        return self._heldout

    def plan(self, data: TrainingData) -> Sequence[Shadow]:
        """Divide the examples into folds."""
        self._blocks = self._plan.draw(data, self._stored_swaps(None)).blocks
        return [Shadow(block.swap, may_stack=self.stack) for block in self._blocks]

    def begin(self, run: Run, start: Progress) -> None:
        """Refuse a run that cannot be scored, and note what its results will be of."""
        self._try_scoring(run)
        has_trained = self._has_trained(run)
        was_late = self._record.started_late
        super().begin(run, start)
        self._record.started_late = was_late if any(self.hits) else has_trained
        detail = Detail.OWN_LOSSES | Detail.CLASSES
        self.heldout(run).need(detail if self.metric is None else detail | Detail.OUTPUTS)
        self._note_examples(run.data)

    def measure(self, progress: Progress, is_check: bool) -> Readings:
        """Score every example under the model and under its shadow."""
        if not (is_check and self.group.is_readable):
            return {}
        assert self._run is not None
        tables = self.heldout(self._run)
        try:
            heldout = tables.of_shadows(self.shadows, progress.batches)
            trained = tables.of_model(self._run.model, progress.batches)
            snapshot = Snapshot.of(progress.step, heldout, trained, self._order, self.metric)
        except Exception as error:  # A reading is not worth the user's run.
            cause = f"could not be scored at step {progress.step} ({describe(error)})."
            next(iter(self.group)).fail(cause)
            self.group.end()
            return {}
        self._record.latest = snapshot
        self._add_evidence(snapshot, trained)
        readings = {tags.AUDIT_TRAIN_LOSS: snapshot.trained["loss"].mean}
        for name, found in snapshot.estimates().items():
            low, high = tags.interval(_TAGS[name])
            readings |= {_TAGS[name]: found.value, low: found.low, high: found.high}
        return readings

    def note_kept(self, progress: Progress) -> None:
        """Hold on to this check, whose weights may be restored."""
        self._record.kept = self._record.latest

    def finish(self, in_step: bool) -> None:
        """Keep the pictures that the report shows, and let go of the data."""
        self._record.failure = self.group.failure
        self._record.stacked = all(shadow.was_stacked for shadow in self.group)
        assert self._run is not None
        processes = self._run.original.processes
        if processes.count > 1 and self.ending is Ending.FINISHED:
            # Each has its own BatchNorm statistics, and the first one's model is what gets saved.
            first = processes.gather(None if processes.rank else self._progress())[0]
            self._record = Record.from_state_dict(first or {})
        self._blocks, self._heldout = [], None
        super().finish(in_step)
        if self.show_data and (snapshot := self._record.describing(self.kept_step)) is not None:
            self._gallery.keep(self._findings(snapshot)[0].most_suspect().index.tolist())

    def contribute(self, report: Report) -> None:
        """Add the estimates and the table."""
        if (snapshot := self._record.describing(self.kept_step)) is not None:
            report.audit, notes = self._findings(snapshot)
            report.notes += self._caveats(snapshot) + notes

    def _note_examples(self, data: TrainingData) -> None:
        record, names = self._record, getattr(data.dataset, "classes", None)
        record.keys = list(data.candidates) if data.is_stream else sorted(data.candidates)
        record.data_digest = str(len(record.keys))
        record.folds_digest = folds_digest(self._blocks)
        record.class_names = list(map(str, names)) if isinstance(names, list | tuple) else None
        rows = (key for block in self._blocks for key in block.scored)
        row_of = {key: row for row, key in enumerate(rows)}
        self._order = torch.tensor([row_of[key] for key in record.keys])
        self._gallery = Gallery(data)

    def _try_scoring(self, run: Run) -> None:
        if run.meter.problem is not None:
            cause = run.meter.explain(run.loss_advice)
            raise UnsupportedSetupError(f"{self.name} needs a loss, and cannot take it: {cause}")
        data, dataset = run.data, run.data.scored
        few = Sample(data, dataset, data.spread(_TRIAL_EXAMPLES))
        if dataset is not data.examples:
            require_losses("eval_dataset", few, run)
        if self.metric is None:
            return
        for sample in (few, Sample(data, dataset, data.candidates)):  # A few may lack a class.
            try:
                (table,) = run.meter.tables(run.model, sample, detail=Detail.OUTPUTS)
                metric_scores(table, self.metric)
                return
            except Exception as error:
                failure = error
        raise ValueError(
            f"metric= cannot be computed ({describe(failure)}). It must give one number from the "
            f"predictions and targets that the step gives its loss function."
        ) from failure

    def _add_evidence(self, snapshot: Snapshot, trained: LossTable) -> None:
        evidence = self._record.evidence
        if not evidence.admits(snapshot.heldout["loss"].mean):
            return
        if snapshot.probabilities is not None:
            evidence.add(snapshot.probabilities, classes.probabilities(trained)[self._order])
        elif snapshot.has_own_losses:
            evidence.add(snapshot.heldout["loss"].values, snapshot.trained["loss"].values)

    def _absence(self) -> list[str]:
        if failure := self._record.failure or self.group.failure:
            return [failure]
        if self.kept_step is not None:
            return [f"It took no check of the restored weights, from step {self.kept_step}."]
        return ["They come with the first check after training has met every fold."]

    def _caveats(self, snapshot: Snapshot) -> list[str]:
        caveats = [f"In this run {_STARTED_LATE}"] if self._record.started_late else []
        broke_off = self._record.failure or self.ending in (Ending.FAILED, Ending.INTERRUPTED)
        if broke_off and self.kept_step is None:
            caveats.append(
                f"The audit describes the weights of step {snapshot.step}, its last check, and "
                f"not those that training ended with."
            )
        return caveats

    def _findings(self, snapshot: Snapshot) -> tuple[AuditFindings, list[str]]:
        table, notes = tabulate(snapshot, self._record.evidence.means(), self._record.keys)
        flagged = int(table["is_label_issue"].sum()) if "is_label_issue" in table else None
        shown = self._gallery, self._record.class_names, flagged, self._record.stacked
        return AuditFindings(snapshot.folds, snapshot.estimates(), table, *shown), notes

    def _progress(self) -> State:
        return self._record.state_dict()

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        self._record = Record.from_state_dict(progress) if progress else Record()
        self._gallery = Gallery()

    def _restart_note(self) -> str:
        return _STARTED_LATE
