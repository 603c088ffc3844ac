"""What the folds say of one set of weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from torchstab.answers.baselines import baseline_accuracy, baseline_loss
from torchstab.answers.calibration import Calibration
from torchstab.answers.estimates import Estimate, Scores
from torchstab.answers.intervals import Measurement, Widening, dominant_units, of_gap
from torchstab.answers.metrics import measure
from torchstab.answers.predictions import Predictions
from torchstab.answers.signatures import Metrics
from torchstab.answers.skill import Skill
from torchstab.answers.task import Task
from torchstab.measures import classes
from torchstab.measures.metrics import KEPT_PREDICTIONS, predictions_in, storable
from torchstab.measures.table import LossTable

_SAMPLED_NUMBERS = 2**20
_ACCURACY_TITLES = {
    Task.TOKENS: "accuracy (share of tokens or pixels)",
    Task.MULTI_LABEL: "accuracy (share of yes-or-no answers)",
}


@dataclass(frozen=True)
class Snapshot:
    """One check, with a row for each example that a fold scores, in the dataset's order.

    Attributes:
        heldout: Each example's loss under its shadow.
        trained: And under the model.
        has_own_losses: False where only the losses of whole batches are known.
        measurements: The accuracy and the user's metrics, by their keys.
        predictions: The shadows', if they are kept.
        trained_predictions: With them the model's, for a sample of the examples if they are many.
        are_sampled: Whether `predictions` are for only some of each example's tokens or pixels.
        temperature: Where a classifier's predictions are not kept: the one that calibrates it.
        is_complete: False while the model itself has been scored on the first fold alone.
        shift: How far its mean loss on all examples is from that on the first fold, in standard
            errors, as of the last complete check.
    """

    step: int
    task: Task
    fold_of: Tensor
    heldout: Scores
    trained: Scores
    has_own_losses: bool = True
    measurements: Mapping[str, Measurement] = field(default_factory=dict)
    predictions: Predictions | None = None
    trained_predictions: Predictions | None = None
    are_sampled: bool = False
    temperature: float | None = None
    is_complete: bool = True
    shift: float = 0.0

    @classmethod
    def of(
        cls,
        step: int,
        heldout: LossTable,
        trained: LossTable,
        order: Tensor,
        metrics: Metrics | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Snapshot:
        """From the shadows' table and the model's, which may end early. `order` sorts the rows."""
        # Else the shadows would vouch for a model that has gone NaN.
        missing = len(heldout) - len(trained)
        both = ~(heldout.left_out | F.pad(trained.left_out, (0, missing)) | trained.left_out.all())
        heldout = heldout.reweighted(both)
        task, unseen = heldout.task, predictions_in(heldout)
        unseen = unseen and unseen.in_order(order)
        kept, losses = storable(unseen), _in_order(heldout.scores(), order)
        own = heldout.batches is None and trained.batches is None
        found = cls(step, task, heldout.shadows[order], losses, losses, own, predictions=kept)
        if task.is_classifier:
            accuracy = accuracy_of(task, _in_order(classes.accuracy(heldout), order), math.nan)
            found = replace(found, measurements={"accuracy": accuracy})
        if kept is not None:
            found = replace(found, are_sampled=heldout.is_sampled or kept is not unseen)
        elif task.is_classifier and both.any():
            found = replace(found, temperature=classes.best_temperature(heldout))
        return found.with_trained(trained, order, metrics, class_names, unseen)

    def with_trained(
        self,
        trained: LossTable,
        order: Tensor,
        metrics: Metrics | None,
        class_names: Sequence[str] | None,
        unseen: Predictions | None = None,
    ) -> Snapshot:
        """The same check, with the model's own table `trained`.

        `unseen` are the shadows' whole predictions, where the snapshot keeps a sample or none.
        """
        unseen = unseen or (None if self.are_sampled else self.predictions)
        has_loss, missing = (self.heldout.weights > 0)[order.argsort()], len(order) - len(trained)
        trained = trained.reweighted(has_loss[: len(trained)])
        heldout, measurements = self.heldout, dict(self.measurements)
        if missing:
            values = F.pad(trained.losses, (0, missing), value=math.nan)[order]
            losses = Scores(values, F.pad(trained.weights, (0, missing))[order], heldout.units)
        else:
            losses = _in_order(trained.scores(), order)
            heldout = replace(heldout, weights=heldout.weights * (losses.weights > 0))
        seen = (unseen or self.predictions) and predictions_in(trained)
        seen = seen and seen.thinned(_SAMPLED_NUMBERS)
        if self.task.is_classifier:
            right = classes.accuracy(trained).mean
            measurements["accuracy"] = replace(measurements["accuracy"], trained=right)
        if metrics is not None and unseen is not None:
            measurements |= measure(metrics, unseen, seen, class_names, alone="metric")
        found = replace(self, heldout=heldout, trained=losses, measurements=measurements)
        seen = self.predictions and seen
        return replace(found, trained_predictions=seen, is_complete=not missing)

    def following(self, previous: Snapshot | None) -> Snapshot:
        """This check with `shift` set: from its own losses, or if incomplete from `previous`."""
        if previous is not None and not self.is_complete:
            return replace(self, shift=previous.shift)
        losses = self.trained if self.is_complete else self.heldout
        first = replace(losses, weights=losses.weights * (self.fold_of == 0)).estimate()
        return replace(
            self, shift=(losses.mean - first.value) / first.error if first.error > 0 else 0.0
        )

    @property
    def train_loss(self) -> float:
        """The model's mean loss on all the examples, which an incomplete check estimates."""
        if self.is_complete or not self.shift:
            return self.trained.mean
        return self.trained.mean + self.shift * self.trained.estimate().error

    @property
    def folds(self) -> int:
        """The number of folds."""
        return int(self.fold_of.max()) + 1

    @cached_property
    def widening(self) -> Widening:
        """What the intervals must add for the instability that this run has shown."""
        paired = replace(self.heldout, weights=self.heldout.weights * (self.trained.weights > 0))
        return Widening.of(paired, self.trained, self.folds)

    @cached_property
    def skill(self) -> Skill | None:
        """How the folds do beside a baseline, if their predictions are kept."""
        return Skill.of(self.predictions, self.trained_predictions) if self.predictions else None

    def readings(self) -> dict[str, Estimate]:
        """The estimates by their keys, without those baselines that take long to work out."""
        gap = of_gap(self.heldout, self.trained, self.widening)
        if not self.is_complete:
            move = self.heldout.mean - self.train_loss - gap.value
            gap = replace(gap, value=gap.value + move, low=gap.low + move, high=gap.high + move)
        measured = {"loss": Measurement.of_loss(self.heldout, self.trained), **self.measurements}
        found = {key: each.estimate(self.widening, self.fold_of) for key, each in measured.items()}
        return {"loss": found["loss"], "gap": gap} | found

    def estimates(self) -> dict[str, Estimate]:
        """The estimates, by their keys."""
        found = self.readings()
        if self.predictions is not None:
            loss = baseline_loss(self.predictions, self.heldout)
            found["loss"] = replace(found["loss"], baseline=loss)
            if "accuracy" in found and self.measurements["accuracy"].is_by_example:
                accuracy = baseline_accuracy(self.predictions)
                found["accuracy"] = replace(found["accuracy"], baseline=accuracy)
        return found

    def caveats(self) -> list[str]:
        """What the intervals cannot allow for, in whole sentences."""
        # A log loss grows only as fast as the logits do, so its tail is not heavy.
        is_exposed = self.task is Task.REGRESSION and self.has_own_losses
        if not (count := is_exposed and dominant_units(self.heldout)):
            return []
        units = len(self.heldout.by_unit[0])
        kind = "groups" if units < self.heldout.weights.count_nonzero() else "examples"
        return [
            f"Half of the held-out loss comes from {count} of the {units:,} {kind}. New data may "
            f"have still larger errors, so its loss may lie above the interval. If their targets "
            f"are right, an absolute error, or the targets' logarithm, gives a surer figure."
        ]

    def missing_losses(self) -> list[str]:
        """Sentences on the examples that have no loss."""
        notes = []
        if not self.has_own_losses:
            notes.append(
                "The step's loss is not a mean or a sum over examples, so the audit has estimates "
                "but no loss for each example."
            )
        if not self.is_complete:
            notes.append(
                "At this check the model itself was scored on the first fold alone, which the gap "
                "and the memorization scores rest on. A run that ends normally scores it on all of "
                "them."
            )
        if missing := int((self.heldout.weights == 0).sum()):
            notes.append(
                f"{missing:,} of {len(self.fold_of):,} examples have no finite loss under the "
                f"model or under their shadow, and are left out of the estimates."
            )
        return notes

    def whole_predictions(self, purpose: str) -> Predictions:
        """Every out-of-fold prediction, or else an error that says that `purpose` needs them."""
        if self.predictions is None or self.are_sampled:
            raise ValueError(
                f"{purpose} needs all the out-of-fold predictions, and this audit does not hold "
                f"them. {KEPT_PREDICTIONS} A metric= that is given before the fit needs none kept."
            )
        return self.predictions

    def measure(self, metrics: Metrics, names: Sequence[str] | None) -> dict[str, Measurement]:
        """More metrics, from the kept predictions."""
        heldout = self.whole_predictions("A metric after the fit")
        return measure(metrics, heldout, self.trained_predictions, names)

    def calibration(self, bias: bool = True) -> Calibration | None:
        """The calibration of these weights, unless their task has none or they are not finite."""
        if bias:
            return self._calibration
        return Calibration.of(self.task, self.predictions, self.temperature, bias=False)

    @cached_property
    def _calibration(self) -> Calibration | None:
        return Calibration.of(self.task, self.predictions, self.temperature)


def accuracy_of(task: Task, heldout: Scores, trained: float) -> Measurement:
    """The accuracy, from the share of each example's predictions that its shadow gets right."""
    title = _ACCURACY_TITLES.get(task, "accuracy")
    return replace(Measurement.of_share(heldout, trained), title=title)


def _in_order(scores: Scores, order: Tensor) -> Scores:
    return Scores(scores.values[order], scores.weights[order], scores.units[order])
